// Keeps conversations in IndexedDB. Each message is a record of its own, so saving a growing answer
// rewrites nothing else, and two tabs that add to one conversation cannot erase each other's work.

export const VERSION = 1;

const tabs = new BroadcastChannel("halfbyte");
let opening;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("halfbyte", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages"); // keyed by [conversation's id, message's id]
  };
  const database = await result(request);
  database.onversionchange = () => database.close(); // lets a newer page in another tab upgrade it
  return database;
}

async function transact(mode, work) {
  try {
    const transaction = (await (opening ??= open())).transaction(["conversations", "messages"], mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const working = work(transaction.objectStore("conversations"), transaction.objectStore("messages"));
    return (await Promise.all([working, committed]))[0];
  } catch (error) {
    const cause = error.name === "VersionError" ? "a newer halfbyte wrote it" : error.message || error.name;
    throw new Error(`The browser's storage cannot be used: ${cause}. Export this conversation to keep it.`);
  }
}

async function change(id, work) {
  await transact("readwrite", work);
  tabs.postMessage(id);
}

const within = (id) => IDBKeyRange.bound([id], [id, []]);

/** Calls `listener` with the id of each conversation that another tab changes. */
export function watch(listener) {
  tabs.onmessage = (event) => listener(event.data);
}

/** The conversations that mention `words`, newest first, without their messages. */
export function list(words = "") {
  const mentions = (text) => text.toLowerCase().includes(words.toLowerCase());
  return transact("readonly", async (conversations, messages) => {
    const found = [];
    for (const head of await result(conversations.getAll())) {
      const texts = mentions(head.title) ? null : await result(messages.getAll(within(head.id)));
      if (!texts || texts.some(({ content }) => mentions(content))) found.push(head);
    }
    return found.sort((a, b) => b.updated - a.updated);
  });
}

export function load(id) {
  return transact("readonly", async (conversations, messages) => {
    const [head, all] = await Promise.all([conversations.get(id), messages.getAll(within(id))].map(result));
    return head && { ...head, messages: all.sort((a, b) => a.created - b.created) };
  });
}

/** Writes the conversation's own fields, and those of its messages that are not stored yet. */
export function save({ id, title, updated, leaf, messages: all }) {
  return change(id, async (conversations, messages) => {
    conversations.put({ id, title, updated, leaf });
    const stored = new Set((await result(messages.getAllKeys(within(id)))).map((key) => key[1]));
    for (const message of all) if (!stored.has(message.id)) messages.put(message, [id, message.id]);
  });
}

/** Writes an answer as far as it has come, unless its conversation has been deleted meanwhile. */
export function saveAnswer({ id }, message) {
  return change(id, async (conversations, messages) => {
    if (await result(conversations.getKey(id))) messages.put(message, [id, message.id]);
  });
}

export function remove(id) {
  return change(id, (conversations, messages) => {
    conversations.delete(id);
    messages.delete(within(id));
  });
}
