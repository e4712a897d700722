// The two side columns. On a wide window they sit beside the chat, and on a narrow one they cover it.

import { $ } from "./dom.js";
import { settings, update } from "./settings.js";

// css/layout.css has the same widths.
const ROOM = { sidebar: matchMedia("(min-width: 800px)"), panel: matchMedia("(min-width: 1100px)") };

export function setOpen(name, open) {
  $(name).hidden = !open;
  $(`${name}-toggle`).ariaExpanded = String(open);
  $("shade").hidden = !covering().length;
}

const covering = () => Object.keys(ROOM).filter((name) => !ROOM[name].matches && !$(name).hidden);

/** Closes whatever covers the chat, and returns whether anything did. */
export function uncover() {
  const names = covering();
  for (const name of names) setOpen(name, false);
  return names.length > 0;
}

for (const [name, room] of Object.entries(ROOM)) {
  room.onchange = () => setOpen(name, room.matches && settings[name] !== "closed");
  room.onchange();
  $(`${name}-toggle`).onclick = () => {
    const open = $(name).hidden;
    setOpen(name, open);
    if (room.matches) update({ [name]: open ? "" : "closed" });
  };
}
$("shade").onclick = uncover;
$("conversations").onclick = (event) => {
  if (event.target.closest("a")) uncover();
};
