// The conversations that the browser keeps, in IndexedDB.
//
// Each message is a record of its own, which only the tab that made it writes. So two tabs that add to one
// conversation make two versions of it, and neither overwrites the other.

const NAME = "clover-serve";
const FORMAT = 2;
const PARTS = ["messages", "files", "drafts"]; // of a conversation. Each record names it in `chat`

const otherTabs = new BroadcastChannel(NAME);
const listeners = [];
let opened = null;

/** `listener({ chat, ids }, elsewhere)` hears of every change, in this tab or another, and the messages it touched. */
export const onChange = (listener) => listeners.push(listener);
otherTabs.onmessage = ({ data }) => listeners.forEach((listener) => listener(data, true));

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open(NAME, FORMAT);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    for (const name of PARTS) request.result.createObjectStore(name, { keyPath: "id" }).createIndex("chat", "chat");
  };
  const database = await result(request);
  database.onversionchange = () => database.close(); // so that a newer page in another tab can upgrade it
  return database;
}

async function transact(mode, work) {
  try {
    const names = ["chats", ...PARTS];
    const transaction = (await (opened ??= open())).transaction(names, mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)]));
    return (await Promise.all([work(stores), ended]))[0];
  } catch (error) {
    opened = null; // Safari drops the connection of a tab that has slept
    throw error;
  }
}

async function change(chat, ids, work) {
  await transact("readwrite", work);
  otherTabs.postMessage({ chat, ids });
  for (const listener of listeners) listener({ chat, ids }, false);
}

/** The conversations' summaries. With `words`, those of them that hold every word, in any version. */
export const list = (words) =>
  transact("readonly", async ({ chats, messages }) => {
    const all = await result(chats.getAll());
    if (!words.length) return all;
    const texts = new Map(all.map(({ id, title }) => [id, title]));
    for (const { chat, text } of await result(messages.getAll())) texts.set(chat, `${texts.get(chat)}\n${text}`);
    return all.filter(({ id }) => words.every((word) => texts.get(id).toLowerCase().includes(word)));
  });

/** A conversation's summary, and its messages: all, or those of `ids`. Null if there is none. */
export const read = (chat, ids) =>
  transact("readonly", async ({ chats, messages, files }) => {
    const summary = await result(chats.get(chat));
    if (!summary) return null;
    const withFiles = async (id) => {
      const [message, attached] = await Promise.all([result(messages.get(id)), result(files.get(id))]);
      return message && { ...message, files: attached?.files ?? [] };
    };
    const found = await Promise.all((ids ?? (await result(messages.index("chat").getAllKeys(chat)))).map(withFiles));
    return { summary, messages: found.filter(Boolean) };
  });

/** Changes only the fields given. A conversation that another tab has deleted stays so, unless `create` is set. */
export const write = (chat, fields, written, removed, create) =>
  change(chat, [...written.map(({ id }) => id), ...removed], async ({ chats, messages, files }) => {
    const summary = await result(chats.get(chat));
    if (!summary && !create) return;
    chats.put({ ...summary, ...fields, id: chat });
    for (const { files: attached, ...message } of written) {
      messages.put({ ...message, chat });
      if (attached.length) files.put({ id: message.id, chat, files: attached });
    }
    for (const id of removed) for (const part of [messages, files]) part.delete(id);
  });

export const remove = (chat) =>
  change(chat, [], async (stores) => {
    stores.chats.delete(chat);
    for (const name of PARTS) {
      for (const id of await result(stores[name].index("chat").getAllKeys(chat))) stores[name].delete(id);
    }
  });

/** `part` is "text" or "files". They are apart, so that typing does not write the images again. */
export const readDraft = (chat, part) =>
  transact("readonly", async ({ drafts }) => (await result(drafts.get(`${chat} ${part}`)))?.value);

export const writeDraft = (chat, part, value) =>
  transact("readwrite", ({ drafts }) => {
    const id = `${chat} ${part}`;
    return value.length ? drafts.put({ id, chat, value }) : drafts.delete(id);
  });
