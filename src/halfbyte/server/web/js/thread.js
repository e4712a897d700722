// The column of messages. It follows a growing answer until the reader scrolls away.

import { branch, versions } from "./conversation.js";
import { $ } from "./dom.js";
import { AnswerView, QuestionView } from "./message.js";

const NEAR_END = 48; // pixels
const scroller = $("scroller");
const views = []; // {id, view} for each message on show
let following = true;
let lastTop = 0;

/** `growing` is the message being answered, if any, and `waiting` says what it is waiting for. */
export function showThread(conversation, growing, waiting, actions) {
  const messages = branch(conversation);
  let same = 0;
  while (same < messages.length && messages[same].id === views[same]?.id) same++;
  for (const { view } of views.splice(same)) view.node.remove();
  for (const message of messages.slice(same)) {
    const view = new (message.role === "user" ? QuestionView : AnswerView)(message, actions);
    views.push({ id: message.id, view });
    $("thread").append(view.node);
  }
  messages.forEach((message, index) => {
    const state = { message, waiting, live: message === growing, busy: Boolean(growing) };
    views[index].view.update({ ...state, versions: versions(conversation, message) });
  });
  $("welcome").hidden = messages.length > 0;
}

export function editLastQuestion() {
  views.findLast(({ view }) => view instanceof QuestionView)?.view.edit();
}

export function follow() {
  following = true;
  settle();
}

function settle() {
  if (following) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  $("latest").hidden = distanceToEnd() < NEAR_END;
}

const distanceToEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

scroller.onscroll = () => {
  // Text that shrinks also scrolls up, but stays at the end.
  if (scroller.scrollTop < lastTop) following = distanceToEnd() < 2;
  if (scroller.scrollTop > lastTop) following = distanceToEnd() < NEAR_END;
  lastTop = scroller.scrollTop;
  $("latest").hidden = following || distanceToEnd() < NEAR_END;
};
// What the reader unfolds should stay under the pointer.
$("thread").onclick = (event) => {
  if (event.target.closest("details:not([open]) > summary")) following = false;
};
$("latest").onclick = follow;
const resizing = new ResizeObserver(settle);
resizing.observe($("thread"));
resizing.observe(scroller);
