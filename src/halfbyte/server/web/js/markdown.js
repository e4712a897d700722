// Shows a model's Markdown while it grows.
//
// Splitting a text into blocks is cheap. Parsing their insides, sanitising, highlighting and layout
// are not. So each update splits the whole text, and builds only from the first token that changed:
// the last paragraph, list item, table cell or run of code lines.

import { copyButton, element } from "./dom.js";
import { maths, typeset } from "./maths.js";

const RUN_OF_LINES = /(?:[^\n]*\n){1,40}|[^\n]+/g;
const MAX_HIGHLIGHTED = 100_000; // characters; a longer block stays plain
// Tables have no other way to break a line. Any other HTML is shown as text.
const PLAIN_TAG = /^<(br ?\/?|\/?(sub|sup|kbd))>$/i;
const ALLOWED = {
  ALLOWED_TAGS: ["a", "br", "code", "em", "kbd", "s", "span", "strong", "sub", "sup"],
  ALLOWED_ATTR: ["class", "href"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: true,
};

const blocks = markdownit().use(maths).disable(["inline", "linkify", "text_join"]);
const inlines = markdownit({ html: true, breaks: true, linkify: true }).use(maths);
const { escapeHtml } = inlines.utils;
inlines.linkify.set({ fuzzyLink: false }); // main.py is a file, not a host
inlines.renderer.rules.html_inline = (tokens, index) => {
  const tag = tokens[index].content;
  return PLAIN_TAG.test(tag) ? tag : escapeHtml(tag);
};
// Fetching an image would tell its host whatever the model put in the address, so it becomes a link.
inlines.renderer.rules.image = (tokens, index) => {
  const image = tokens[index];
  return `<a href="${escapeHtml(image.attrGet("src"))}">${escapeHtml(image.content || "image")}</a>`;
};

export class Markdown {
  node = element("div", { className: "markdown" });
  #shown = []; // {key, node} for each token
  #text = "";
  #growing = false;

  update(text, growing = false) {
    if (text === this.#text && growing === this.#growing) return;
    this.#text = text;
    this.#growing = growing;
    const links = {};
    const tokens = openCode(blocks.parse(text, links), growing);
    // A link's definition may come after its use.
    const definitions = growing ? "" : JSON.stringify(links);
    const keys = tokens.map((token) => keyOf(token, definitions));
    let same = 0;
    while (same < keys.length && keys[same] === this.#shown[same]?.key) same++;
    for (const { node } of this.#shown.splice(same)) node?.remove();

    const open = [this.node];
    tokens.forEach((token, index) => {
      if (index >= same) {
        const node = token.nesting < 0 ? null : build(token, links);
        if (node) open.at(-1).append(node);
        this.#shown.push({ key: keys[index], node });
      }
      if (token.nesting > 0) open.push(this.#shown[index].node);
      if (token.nesting < 0) open.pop();
    });
  }
}

function keyOf({ type, tag, info, hidden, attrs, content }, definitions) {
  const linked = type === "inline" && definitions !== "{}" && content.includes("]");
  return `${type} ${tag} ${info} ${hidden} ${attrs} ${linked ? definitions : ""} ${content}`;
}

/** Turns each block of code into nested tokens. One that still grows is cut into runs of lines. */
function openCode(tokens, growing) {
  const last = tokens.findLast((token) => token.nesting === 0);
  return tokens.flatMap((token) => {
    if (token.tag !== "code") return token;
    const info = token.info.trim().split(/\s/)[0];
    const runs = growing && token === last ? (token.content.match(RUN_OF_LINES) ?? []) : [token.content];
    return [
      { type: "listing", info, nesting: 1 },
      { tag: "pre", nesting: 1 },
      ...runs.map((content) => ({ type: "lines", info, content, nesting: 0 })),
      { nesting: -1 },
      { nesting: -1 },
    ];
  });
}

function build(token, links) {
  if (token.type === "inline") return buildInline(token.content, links);
  if (token.type === "listing") return buildListing(token.info);
  if (token.type === "lines") return buildLines(token.content, token.info);
  if (token.type === "maths") {
    const node = element("div", { className: "maths display" }, token.content);
    typeset(node);
    return node;
  }
  const node = element(token.hidden ? "div" : token.tag);
  if (["p", "ul", "ol", "blockquote"].includes(token.tag)) node.dir = "auto";
  for (const [name, value] of token.attrs ?? []) {
    if (name === "start") node.start = value;
    if (name === "style") node.style.textAlign = value.replace("text-align:", "");
  }
  return node;
}

function sanitised(html) {
  // Most table cells and list items are bare words, and the sanitiser makes a document for each call.
  return /[<&]/.test(html) ? DOMPurify.sanitize(html, ALLOWED) : html;
}

function buildInline(source, links) {
  const node = element("span", {}, sanitised(inlines.renderInline(source, links)));
  for (const link of node.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const formula of node.querySelectorAll(".maths")) typeset(formula);
  return node;
}

function buildListing(language) {
  const copy = copyButton("Copy code", () => listing.querySelector("pre").textContent.replace(/\n$/, ""));
  const listing = element("figure", {}, element("figcaption", {}, element("span", {}, language), copy));
  return listing;
}

function buildLines(code, language) {
  if (!hljs.getLanguage(language) || code.length > MAX_HIGHLIGHTED) return element("code", {}, code);
  return element("code", {}, sanitised(hljs.highlight(code, { language, ignoreIllegals: true }).value));
}
