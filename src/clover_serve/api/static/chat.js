// The chat page: the composer, and the course of one message from Send to the end of its reply.
import { Connection } from "./connection.js";
import { Conversation } from "./conversation.js";
import { button, byId } from "./dom.js";
import { Attachments } from "./images.js";
import { Reply } from "./reply.js";
import { load, save } from "./saved.js";
import * as server from "./server.js";

const TEXTS = ["message", "system", "temperature"];
const SWITCHES = ["think", "tint"];

const saved = load();
const message = byId("message");
const notify = (text, ...actions) => byId("notice").replaceChildren(text, ...actions);
const attached = new Attachments(notify);
const connection = new Connection(saved, notify, (health) => attached.allow(health.images));
const conversation = new Conversation((turn, text) => running || ask(text, turn.images, turn));
let running = null; // the AbortController of the reply in progress

function requestFor(messages) {
  const [system, temperature] = [byId("system").value, byId("temperature").valueAsNumber];
  const thinking = connection.thinking ? null : "high"; // null keeps the server's own effort
  return {
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages],
    decode: byId("mode").value || null,
    temperature: Number.isNaN(temperature) ? null : temperature,
    reasoning_effort: byId("think").checked ? thinking : "none",
  };
}

/** Sends what is in the composer. */
async function send() {
  await attached.reading;
  if (!(await connection.unlock()) || running || !(message.value.trim() || attached.images.length)) return;
  ask(message.value, attached.take());
  write("");
}

/** Streams the reply to a message. `replaced` is the last turn, if this one regenerates or edits it. */
async function ask(text, images, replaced) {
  if (replaced) conversation.remove(replaced);
  const reply = new Reply(byId("mode").value);
  const turn = conversation.add({ text, images, reply });
  const signal = setRunning(new AbortController()).signal;
  notify("");
  let fault = null;
  try {
    for await (const chunk of server.chat(requestFor(conversation.messages), connection.key, signal)) reply.add(chunk);
  } catch (error) {
    if (!signal.aborted) fault = error;
    reply.end(fault ? "failed" : "stopped");
  }
  setRunning(null);
  byId("announce").textContent = reply.announcement;

  let [last, again] = [turn, () => ask(text, images, turn)];
  if (reply.empty && reply.interrupted && conversation.remove(turn)) {
    // Nothing was answered, so all goes back as it was, with the message ready to be sent again.
    if (replaced) conversation.add(replaced);
    if (text !== replaced?.text) write([text, message.value].filter(Boolean).join("\n"));
    if (!replaced) attached.show([...images, ...attached.images]);
    [last, again] = [replaced, replaced ? () => ask(text, images, replaced) : send];
  }
  if (fault?.code === "context_length_exceeded" || reply.fills(connection.context)) offerRoom(again, last);
  else if (fault) connection.explain(fault);
}

function offerRoom(again, turn) {
  if (!conversation.remembered.some((other) => other !== turn)) {
    return notify("This message and its reply do not fit the context. Shorten it, or serve with a larger --context.");
  }
  const forget = button("Forget the older half, and go on", () => {
    conversation.forgetOlderHalf(turn);
    again();
  });
  notify("The conversation has filled the model's context. Start a new chat, or: ", forget);
}

function setRunning(controller) {
  byId("send").textContent = controller ? "Stop" : "Send";
  byId("announce").textContent = "";
  return (running = controller);
}

function write(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

// The button changes its meaning after a click, so the second of a double-click must not count.
byId("send").addEventListener("click", (event) => event.detail > 1 || (running ? running.abort() : send()));

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});

byId("new").addEventListener("click", () => {
  running?.abort();
  conversation.clear();
  notify("");
  message.focus();
});

message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  // An input method's Enter picks a word. Safari marks it only by this key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no Shift+Enter for a new line
  event.preventDefault();
  send();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("settings").matches(":popover-open")) running?.abort();
});

document.addEventListener("visibilitychange", () => {
  const fields = [...TEXTS.map((id) => [id, byId(id).value]), ...SWITCHES.map((id) => [id, byId(id).checked])];
  const settings = { key: connection.key, mode: connection.mode, fields: Object.fromEntries(fields) };
  save(settings, { ...conversation.toJSON(), attached: attached.images });
});

for (const id of TEXTS) byId(id).value ||= saved.fields?.[id] ?? "";
for (const id of SWITCHES) byId(id).checked = saved.fields?.[id] ?? true;
conversation.restore(saved);
attached.show(saved.attached ?? []);
if (saved.lost) notify(`The ${saved.lost} did not fit this tab's storage, and went with the reload.`);
fitMessage();
