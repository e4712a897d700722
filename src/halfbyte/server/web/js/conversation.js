// A conversation is a tree of messages: editing or regenerating adds a sibling and loses nothing.
// `leaf` names the end of the branch on show. docs/chat-page.md describes the fields.

// crypto.randomUUID is withheld from plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const newConversation = () => ({ id: newId(), title: "", updated: 0, leaf: null, messages: [] });

/** Adds a message under the one whose id is `parent`, and shows its branch. */
export function addMessage(conversation, parent, fields) {
  // Times rise strictly, so that their order puts each parent before its children.
  const created = Math.max(Date.now(), (conversation.messages.at(-1)?.created ?? 0) + 1);
  const message = { id: newId(), parent, created, ...fields };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  conversation.updated = created;
  conversation.title ||= titleOf(message);
  return message;
}

function titleOf({ content, attachments }) {
  const words = (content.trim() || attachments[0].name).slice(0, 400).replace(/\s+/g, " ");
  return [...words].slice(0, 80).join("");
}

/** The messages on show, first to last. */
export function branch({ messages, leaf }) {
  const path = [];
  for (const message of messages.toReversed()) {
    if (message.id === (path.length ? path.at(-1).parent : leaf)) path.push(message);
  }
  return path.reverse();
}

export const versions = ({ messages }, message) => messages.filter(({ parent }) => parent === message.parent);

/** Shows the branch through `message` that was added to last. */
export function showVersion(conversation, message) {
  const below = new Set([message.id]);
  for (const { id, parent } of conversation.messages) if (below.has(parent)) below.add(id);
  conversation.leaf = [...below].at(-1);
}

/** A message as the model reads it: its files, then its words. */
export function fullText({ content, attachments = [] }) {
  const files = attachments.map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...files, content].filter(Boolean).join("\n\n");
}
