// The chat page: which conversation is open, and the course of one message from Send to the end of its reply.
import { Composer } from "./composer.js";
import { Connection, notify } from "./connection.js";
import { Conversation, asRequest, emptyReply } from "./conversation.js";
import { button, byId, count, isSend, setText } from "./dom.js";
import { migrate } from "./migrate.js";
import { offerModes, requestFor, restoreOptions } from "./options.js";
import { isEmpty } from "./reply.js";
import * as server from "./server.js";
import { Sidebar } from "./sidebar.js";
import { tab } from "./settings.js";
import * as store from "./store.js";
import { ThreadView } from "./thread.js";

const SAVE_MS = 400; // between saves of a reply that streams
const ROOM = 0.75; // of the context: what a shortened conversation may fill
const REPLACED = "replaced"; // why a reply was stopped
const ANNOUNCEMENTS = {
  stopped: "The reply was stopped.",
  length: "The reply was cut at the token limit.",
  failed: "The reply failed.",
};

const opened = new Map(); // conversations, by id
const running = new Map(); // by conversation: { controller, ended } for its reply in progress
let current = new Conversation();
let waiting = null; // what the user asked for, while the server asks for its key

const composer = new Composer(
  () => (current.messages.size ? current.id : ""),
  () => connection.model?.images,
);
const sidebar = new Sidebar(
  () => current,
  () => [...opened.values()],
  remove,
);
const thread = new ThreadView({ choose, edit, answer: regenerate });
const migrated = migrate().catch(() => null); // what it could not move stays for the next try
restoreOptions();
const connection = new Connection(() => {
  if (connection.model) offerModes(connection.model);
  draw();
});
let opening = saveLeftovers()
  .then(() => migrated)
  .then((id) => open(id ?? location.hash.slice(1), true));

function draw() {
  thread.show(current, connection.model?.model);
  setText(byId("send"), running.has(current) ? "Stop" : "Send");
  document.title = current.title ? `${current.title} · Clover` : "Clover";
}

/** A reload cuts short the browser's writes, so the page leaves them to its successor in the tab. */
async function saveLeftovers() {
  const unsaved = () => [...opened.values()].map((conversation) => conversation.unsaved).filter(Boolean);
  const left = tab.get("unsaved") ?? [];
  await Promise.allSettled(left.map((change) => store.write(...change)));
  tab.set("unsaved", []);
  addEventListener("pagehide", () => tab.set("unsaved", unsaved()));
}

/** With no such conversation, a new one. On the page's `first`, what has been typed already stays. */
async function open(id, first = false) {
  const conversation = opened.get(id) ?? (id && (await Conversation.load(id)));
  current = conversation || new Conversation();
  opened.set(current.id, current);
  if (!first) waiting = null;
  if (!first && !connection.locked) notify("");
  changed();
  thread.follow();
  await composer.open(first ? byId("message").value : "");
}

/** Shows a conversation that has been opened, begun or emptied. The address names it, so that a reload finds it. */
function changed() {
  history.replaceState(null, "", current.messages.size ? `#${current.id}` : location.pathname);
  sidebar.draw();
  draw();
}

function switchTo(id) {
  opening = opening.then(() => open(id));
}

function newChat() {
  if (current.messages.size) {
    history.pushState(null, "", location.pathname);
    switchTo("");
  }
  sidebar.close();
  byId("message").focus();
}

async function remove() {
  const conversation = current;
  await stop(conversation);
  try {
    await store.remove(conversation.id);
  } catch {
    if (conversation.stored) return notify("The browser could not delete this chat. Reload the page, and try again.");
  }
  forget(conversation);
}

function forget(conversation) {
  running.get(conversation)?.controller.abort(REPLACED);
  opened.delete(conversation.id);
  if (conversation === current) newChat();
}

/** Every request goes through here, so each takes the key that is in the box. */
async function unlocked(action) {
  waiting = action;
  await opening;
  if (!(await connection.unlock()) || waiting !== action) return;
  waiting = null;
  action?.();
}

async function stop(conversation) {
  running.get(conversation)?.controller.abort(REPLACED);
  await running.get(conversation)?.ended;
}

function send() {
  unlocked(async () => {
    await composer.reading;
    if (running.has(current) || composer.empty) return;
    const question = current.add({ role: "user", ...composer.take() }, current.thread.at(-1)?.id ?? null);
    current.save(question);
    navigator.storage?.persist?.(); // or the browser may clear its storage when the disk is short
    answer(current, question, true);
  });
}

function choose(message) {
  current.update({ leaf: message.id });
  draw();
}

/** `close` shuts the edit box, once its text is safe in a new version. */
function edit(message, text, close) {
  const [conversation, asked] = [current, message.role === "user"];
  const add = async () => {
    await stop(conversation);
    const reply = { ...emptyReply(null), model: message.model, reasoning: message.reasoning, ending: "edited" };
    const version = conversation.add({ ...(asked ? message : reply), text }, message.parent);
    conversation.save(version);
    close();
    asked ? answer(conversation, version) : draw();
  };
  asked ? unlocked(add) : add();
}

/** `message` is a reply, or a question that has none. */
function regenerate(message, conversation = current) {
  unlocked(async () => {
    await stop(conversation);
    const question = message.role === "user" ? message : conversation.messages.get(message.parent);
    if (!running.has(conversation)) answer(conversation, question);
  });
}

/** Adds a reply to a question. `fresh`: the question has just come from the composer, and may go back there. */
function answer(conversation, question, fresh = false) {
  const controller = new AbortController();
  const ended = stream(conversation, question, fresh, controller.signal);
  running.set(conversation, { controller, ended });
  notify("");
  setText(byId("announce"), "");
  changed();
  thread.follow();
}

async function stream(conversation, question, fresh, signal) {
  const body = requestFor(asRequest(conversation.remembered(question)), connection.model);
  const before = conversation.leaf;
  const reply = conversation.add(emptyReply(body.decode), question.id);
  const view = thread.viewOf(reply).reply;
  let [fault, saving, due] = [null, null, 0];
  const save = () => {
    [saving, due] = [null, Date.now() + SAVE_MS];
    conversation.save(reply);
  };
  view.begin();
  try {
    for await (const chunk of server.chat(body, signal)) {
      view.add(chunk);
      if (isEmpty(reply)) continue;
      conversation.touch(reply);
      saving ??= setTimeout(save, Math.max(due - Date.now(), 0));
    }
  } catch (error) {
    if (!signal.aborted) fault = error;
  }
  clearTimeout(saving);
  view.end(fault ? "failed" : "stopped");
  running.delete(conversation);

  let again = () => regenerate(question, conversation);
  if (!isEmpty(reply) || !(fault || signal.aborted)) save();
  else {
    // Nothing was answered, so all goes back as it was, with the message ready to be sent again.
    conversation.remove(reply, before);
    if (fresh && conversation === current && signal.reason !== REPLACED) {
      conversation.remove(question, question.parent);
      composer.giveBack(question);
      again = send;
    }
  }
  if (conversation !== current) return;
  changed();
  setText(byId("announce"), ANNOUNCEMENTS[reply.ending] ?? "Clover has answered.");
  if (fault?.code === "context_length_exceeded" || fillsContext(reply)) offerRoom(conversation, question, again);
  else if (fault) connection.explain(fault);
  if (fault?.status === 401) waiting = again;
}

function fillsContext({ ending, timings }) {
  return ending === "length" && timings.cache_n + timings.prompt_n + timings.predicted_n >= connection.model?.context;
}

/** Says whether the message or the conversation is too long, and offers to shorten the conversation. */
async function offerRoom(conversation, question, again) {
  const context = connection.model?.context ?? 0;
  const size = (messages) =>
    server.countTokens(requestFor(asRequest([...messages, question])).messages).catch(() => Infinity);
  const earlier = conversation.remembered(conversation.messages.get(question.parent));
  const fitsAlone = earlier.length && (await size([])) < context;
  if (conversation !== current) return;
  if (!fitsAlone) {
    const limit = `the model's context of ${count(context)} tokens`;
    return notify(
      `This message is too long: with its reply, it must fit ${limit}. Shorten it, or serve with a larger --context.`,
    );
  }
  const shorten = async () => {
    byId("message").focus();
    notify("");
    let cut = 0;
    do {
      cut += Math.ceil((earlier.length - cut) / 2);
      while (earlier[cut]?.role === "assistant") cut++;
    } while (cut < earlier.length && (await size(earlier.slice(cut))) > ROOM * context);
    conversation.update({ dropped: earlier[cut - 1].id });
    if (conversation === current) again();
  };
  notify(
    "The conversation has filled the model's context. Start a new chat, or: ",
    button("Forget the older messages, and go on", shorten),
  );
}

store.onChange(async ({ chat, ids }, elsewhere) => {
  const conversation = opened.get(chat);
  sidebar.draw();
  if (elsewhere && conversation && !(await conversation.refresh(ids))) forget(conversation);
  else if (conversation === current && (elsewhere || !ids.length)) draw();
});

// The button changes its meaning after a click, so the second of a double-click must not count.
byId("send").addEventListener("click", (event) => {
  if (event.detail < 2) running.has(current) ? running.get(current).controller.abort() : send();
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  unlocked(waiting);
});

byId("new").addEventListener("click", newChat);
addEventListener("hashchange", () => switchTo(location.hash.slice(1)));

byId("message").addEventListener("input", () => connection.locked && (waiting = null)); // it is not what was sent
byId("message").addEventListener("keydown", (event) => {
  if (!isSend(event)) return;
  event.preventDefault();
  send();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector(":popover-open")) running.get(current)?.controller.abort();
});
