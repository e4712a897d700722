// The page's state, and what each action does to it.

import { Answer } from "./answer.js";
import { focusComposer, showBusy, startComposer } from "./composer.js";
import { addMessage, branch, newConversation, showVersion } from "./conversation.js";
import { $, notify, paced } from "./dom.js";
import { setOpen, uncover } from "./drawers.js";
import { count, tokens } from "./format.js";
import { chosenModel, props, refreshModels, refreshProps, startModels } from "./models.js";
import { showContext, showSpeed } from "./panel.js";
import { settings } from "./settings.js";
import { showSidebar, startSidebar } from "./sidebar.js";
import * as store from "./store.js";
import { follow, showThread } from "./thread.js";
import { exportJson, exportMarkdown } from "./transfer.js";

const TICK_MS = 1000;
const answers = new Map(); // by conversation id; one goes on while another conversation is shown
let current = newConversation();
let latest = null; // the last Answer, whose speeds the panel traces

const repaint = paced(paint);

function paint() {
  const live = answers.get(current.id);
  const last = branch(current).findLast(({ usage }) => usage);
  showThread(current, live?.message, live && waitingFor(live), { ask, answer, showVersion: choose });
  showBusy(Boolean(live));
  showSpeed(last?.usage ?? {}, last && last.id === latest?.message.id ? latest.speeds : [], Boolean(live));
  showContext(last?.usage ?? {}, props().default_generation_settings?.n_ctx);
  $("export").disabled = !current.leaf;
  document.title = current.title || "halfbyte";
}

function waitingFor({ reading }) {
  const { status, loading } = props();
  if (reading?.processed < reading?.total) {
    return `Reading the prompt: ${count(reading.processed)} of ${tokens(reading.total)}`;
  }
  if (reading || !["loading", "unloaded"].includes(status)) return "Waiting for the model…";
  return loading?.total
    ? `${loading.task}: ${count((100 * loading.done) / loading.total)}%`
    : "Loading the model…";
}

/** Adds a question under `parent` and starts its answer. Returns whether it could. */
function ask(content, attachments, parent = current.leaf) {
  if (answers.has(current.id) || !(content.trim() || attachments.length)) return false;
  const question = addMessage(current, parent, { role: "user", content, attachments });
  history.replaceState(null, "", `#${current.id}`);
  answer(question.id);
  return true;
}

async function answer(parent) {
  const conversation = current;
  const live = (latest = new Answer(conversation, parent, chosenModel()));
  answers.set(conversation.id, live);
  store.save(conversation).then(showSidebar);
  paint();
  follow();
  focusComposer();
  $("announcer").textContent = "";
  await live.run(
    props().reasoning === false ? "" : settings.effort,
    () => conversation === current && repaint(),
  );
  answers.delete(conversation.id);
  paint();
  $("announcer").textContent = live.message.error ?? "The answer has ended.";
  refreshProps();
  await store.saveAnswer(conversation, live.message);
}

function choose(message) {
  showVersion(current, message);
  paint();
  return store.save(current);
}

/** The copy in memory where there is one, since it may be ahead of the stored one. */
const find = async (id) => (id === current.id ? current : (answers.get(id)?.conversation ?? store.load(id)));

/** Shows the conversation that the address names, as it is now stored. */
async function reload() {
  const { hash } = location;
  const id = hash.slice(1);
  const stored = id && !answers.has(id) && (await store.load(id));
  if (hash !== location.hash) return;
  current = answers.get(id)?.conversation ?? (stored || newConversation());
  paint();
  showSidebar();
}

async function navigate() {
  await reload();
  follow();
  focusComposer();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  uncover();
  return navigate();
}

async function rename(id, title) {
  await store.save(Object.assign(await find(id), { title }));
  paint();
  await showSidebar();
}

async function remove(id) {
  const conversation = await find(id);
  answers.get(id)?.stop();
  await store.remove(id);
  const undo = () => store.save(conversation).then(showSidebar);
  notify(`Deleted “${conversation.title}”.`, { label: "Undo", run: undo });
  await (id === current.id ? startNew() : showSidebar());
}

function stop() {
  answers.get(current.id)?.stop();
}

function onKey(event) {
  if (event.isComposing || document.querySelector("dialog[open], :popover-open")) return;
  const key = event.key?.toLowerCase();
  const command = event.ctrlKey || event.metaKey;
  if (key === "escape" && !event.target.matches("input, .editor *")) {
    if (!uncover()) stop();
  } else if (command && key === "k") {
    event.preventDefault();
    setOpen("sidebar", true);
    $("search").focus();
  } else if (command && event.shiftKey && key === "o") {
    event.preventDefault();
    startNew();
  }
}

function tick() {
  for (const { conversation, message } of answers.values()) store.saveAnswer(conversation, message);
  if (!document.hidden && (answers.size || props().status === "loading")) refreshProps();
}

// Whatever fails with nobody waiting for it, such as a save, is shown rather than lost in the console.
addEventListener("unhandledrejection", ({ reason }) => notify(reason.message));
addEventListener("keydown", onKey);
addEventListener("hashchange", navigate);
addEventListener("beforeunload", (event) => {
  if (answers.size) event.preventDefault();
});
// The server may have been restarted with other models meanwhile. If it is down, sending will say so.
addEventListener("focus", () => chosenModel() && refreshModels().catch(() => {}));
$("new").onclick = startNew;
$("stop").onclick = () => {
  stop();
  focusComposer();
};
$("export-json").onclick = () => exportJson(current.title, [current]);
$("export-markdown").onclick = () => exportMarkdown(current);
$("export-menu").onclick = () => $("export-menu").hidePopover();
store.watch((id) => (id === current.id ? reload() : showSidebar()));
setInterval(tick, TICK_MS);
startComposer(ask);
startSidebar({ rename, remove, reload });
startModels(repaint);
navigate();
refreshModels().catch(function offerRetry(error) {
  notify(error.message, { label: "Try again", run: () => refreshModels().catch(offerRetry) });
});
