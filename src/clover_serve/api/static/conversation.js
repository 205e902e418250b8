// A conversation: a tree of messages, in which an edit or another answer is a sibling of the earlier version.
//
// A message is { id, parent, created, role, text, files }. A reply also has the fields of `emptyReply`.
import { content } from "./attachments.js";
import { notify } from "./connection.js";
import * as store from "./store.js";

const TITLE_LENGTH = 80;
const UNSAVED = "The browser could not save this chat: its storage is full or switched off. Export it to keep it.";

// crypto.randomUUID is missing from a page that came over plain HTTP from another machine.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("");

/** Each of the marks is "1" for a character of an accepted draft, and "0" for any other. */
export const emptyReply = (mode) => ({
  role: "assistant",
  mode,
  model: null,
  text: "",
  marks: "",
  reasoning: "",
  reasoningMarks: "",
  passes: [],
  timings: null,
  ending: null,
});

export class Conversation {
  messages = new Map();
  stored = false;
  #unsaved = new Set(); // ids of messages that were added, changed or removed
  #writing = new Set(); // lists of those that the browser is still writing

  /** `leaf` chooses the versions on show. `dropped` is the last message that the model is no longer sent. */
  constructor({ id = newId(), title = "", leaf = null, dropped = null, updated = 0 } = {}) {
    Object.assign(this, { id, title, leaf, dropped, updated });
  }

  static async load(id) {
    const found = await store.read(id).catch(() => null);
    if (!found) return null;
    const conversation = Object.assign(new Conversation(found.summary), { stored: true });
    for (const message of found.messages) conversation.messages.set(message.id, message);
    return conversation;
  }

  /** The messages on show: down to `leaf`, and from there the latest version of each. */
  get thread() {
    const thread = this.upTo(this.messages.get(this.leaf));
    for (let next; (next = this.#after(thread.at(-1)?.id ?? null).at(-1));) thread.push(next);
    return thread;
  }

  upTo(last) {
    const thread = [];
    for (let message = last; message; message = this.messages.get(message.parent)) thread.push(message);
    return thread.reverse();
  }

  /** Of the messages up to `last`, those that the model is sent. */
  remembered(last) {
    const thread = this.upTo(last);
    return thread.slice(thread.findIndex(({ id }) => id === this.dropped) + 1);
  }

  /** A message and its other versions, oldest first. */
  versions(message) {
    return this.#after(message.parent);
  }

  /** Shows the new message, and does not save it. */
  add(fields, parent) {
    const created = Math.max(Date.now(), this.updated + 1); // so that versions keep their order if the clock is set back
    const message = { files: [], ...fields, id: newId(), parent, created };
    this.messages.set(message.id, message);
    [this.leaf, this.updated] = [message.id, created];
    this.title ||= [...(message.text.trim() || message.files[0]?.name || "Chat").split("\n")[0]]
      .slice(0, TITLE_LENGTH)
      .join("");
    return message;
  }

  /** Takes back a message that came to nothing. If it was on show, `leaf` is shown instead. */
  remove(message, leaf) {
    this.messages.delete(message.id);
    if (this.leaf === message.id) this.leaf = leaf;
    if (this.messages.size) return this.save(message);
    Object.assign(this, { title: "", stored: false });
    return store.remove(this.id).catch(() => {});
  }

  /** Sets and saves some of title, leaf and dropped. */
  update(fields) {
    Object.assign(this, fields);
    return this.#write(fields);
  }

  /** The arguments of `store.write` for what the browser does not have yet, or null. */
  get unsaved() {
    const ids = [...new Set([...this.#unsaved, ...[...this.#writing].flat()])];
    return ids.length && this.messages.size ? this.#change({ leaf: this.leaf, updated: this.updated }, ids) : null;
  }

  /** Marks a message for the next save. */
  touch({ id }) {
    this.#unsaved.add(id);
  }

  /** Returns whether the browser has it now. What could not be saved is tried again with the next message. */
  save(...messages) {
    for (const message of messages) this.touch(message);
    return this.#write({ leaf: this.leaf, updated: this.updated });
  }

  /** Takes in what another tab did to these messages. Returns false if it has deleted the conversation. */
  async refresh(ids) {
    const found = await store.read(this.id, ids);
    if (!found) return false;
    const { title, dropped, updated } = found.summary;
    Object.assign(this, { title, dropped, updated });
    for (const id of ids) {
      const message = found.messages.find((each) => each.id === id);
      if (message) this.messages.set(id, Object.assign(this.messages.get(id) ?? {}, message));
      else this.messages.delete(id);
    }
    return true;
  }

  #after(parent) {
    return [...this.messages.values()].filter((each) => each.parent === parent).sort((a, b) => a.created - b.created);
  }

  /** The arguments of `store.write` for these messages. */
  #change(fields, ids) {
    const { id, title, leaf, dropped, updated, stored } = this;
    const written = ids.map((id) => this.messages.get(id)).filter(Boolean);
    const removed = ids.filter((id) => !this.messages.has(id));
    return [id, stored ? fields : { title, leaf, dropped, updated }, written, removed, !stored];
  }

  async #write(fields) {
    const ids = [...this.#unsaved];
    this.#unsaved.clear();
    this.#writing.add(ids);
    try {
      await store.write(...this.#change(fields, ids));
      this.stored = this.messages.size > 0;
      return true;
    } catch {
      for (const id of ids) this.#unsaved.add(id);
      notify(UNSAVED);
      return false;
    } finally {
      this.#writing.delete(ids);
    }
  }
}

/** Messages as Chat Completions takes them. */
export const asRequest = (messages) =>
  messages.map(({ role, text, files, reasoning }) =>
    role === "user" ? { role, content: content(text, files) } : { role, content: text, reasoning_content: reasoning },
  );
