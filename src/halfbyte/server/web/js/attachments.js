// Reads the text files that people attach, and shows them.

import { element, iconButton } from "./dom.js";
import { size } from "./format.js";

export const MAX_ATTACHED_BYTES = 8 * 2 ** 20; // many times what a context holds

/** The text of a file in UTF-8, or in UTF-16 with a byte order mark, with "\n" ending its lines. */
export async function readText(file, limit) {
  if (file.size > limit)
    throw new Error(`${file.name} is ${size(file.size)}, and the limit is ${size(limit)}.`);
  const decoded = await new Promise((resolve, reject) => {
    const reader = new FileReader(); // unlike file.text(), it honours a byte order mark
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Is it a folder, or has it moved?`));
    reader.readAsText(file);
  });
  const text = decoded.replace(/\r\n?/g, "\n");
  if (!text) throw new Error(`${file.name} is empty.`);
  if (text.startsWith("%PDF-")) throw new Error(`${file.name} is a PDF. Only text files can be read.`);
  if (text.includes("\0")) {
    throw new Error(`${file.name} is binary, or not in UTF-8. Only text files can be read.`);
  }
  const unreadable = text.indexOf("\ufffd");
  if (unreadable >= 0) {
    const line = text.slice(0, unreadable).split("\n").length;
    throw new Error(`${file.name} has an unreadable character on line ${line}. Save it as UTF-8.`);
  }
  return text;
}

/** A file's name, which unfolds to its text. With `remove`, it has a button that calls it. */
export function fileChip({ name, text }, remove) {
  const summary = element(
    "summary",
    {},
    element("span", {}, name),
    element("small", {}, size(new Blob([text]).size)),
  );
  const details = element("details", {}, summary);
  details.addEventListener("toggle", () => details.append(element("pre", {}, text)), { once: true });
  return element(
    "div",
    { className: "file" },
    details,
    remove && iconButton("close", `Remove ${name}`, remove),
  );
}
