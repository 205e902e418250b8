// The chat page: the conversation, the composer and the connection.
import { byId, element } from "./dom.js";
import { Attachments, content, thumbnails } from "./pictures.js";
import { Reply } from "./reply.js";
import { load, save } from "./saved.js";
import * as server from "./server.js";

const MODES = {
  auto: "Drafts ahead while that pays",
  causal: "One token a pass",
  dflash: "The drafter guesses ahead in every cycle",
  spec: "Clover guesses ahead with its own preview pass",
  diffusion: "Fills in a block of tokens at a time",
};
const FIELDS = ["message", "system", "temperature"];
const UNREACHABLE = "The server cannot be reached. Check that it is running.";

const saved = load();
const message = byId("message");
let key = saved.key ?? "";
let turns = []; // { text, images, reply, node }
let running = null; // the AbortController of the reply in progress

const notify = (text) => (byId("notice").textContent = text);
const attached = new Attachments(notify);

function addTurn(text, images, reply) {
  const asked = element("article", { className: "user", ariaLabel: "You" }, [thumbnails(images), text]);
  const turn = { text, images, reply, node: element("div", {}, [asked, reply.node]) };
  turns.push(turn);
  byId("turns").append(turn.node);
  reply.draw();
  turn.node.scrollIntoView(false);
  return turn;
}

function requestFor(text, images) {
  const [system, temperature] = [byId("system").value, byId("temperature").valueAsNumber];
  return {
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...turns.flatMap((turn) => [{ role: "user", content: content(turn.text, turn.images) }, turn.reply.message]),
      { role: "user", content: content(text, images) },
    ],
    decode: byId("mode").value || null,
    temperature: Number.isNaN(temperature) ? null : temperature,
    reasoning_effort: byId("think").checked ? null : "none",
  };
}

/** Draws at most once a frame, and follows the text unless the reader has scrolled away from its end. */
function painter(reply) {
  let frame = null;
  const paint = () => {
    frame = null;
    const scroller = byId("scroller");
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    reply.draw();
    if (following) scroller.scrollTop = scroller.scrollHeight;
  };
  return () => (frame ??= requestAnimationFrame(paint));
}

async function send(text) {
  const images = attached.take();
  const body = requestFor(text, images);
  const reply = new Reply();
  const turn = addTurn(text, images, reply);
  const paint = painter(reply);
  const { signal } = (running = new AbortController());
  byId("send").textContent = "Stop";
  byId("announce").textContent = "";
  notify("");
  write("");
  try {
    for await (const chunk of server.chat(body, key, signal)) {
      reply.add(chunk);
      paint();
    }
  } catch (error) {
    if (!signal.aborted) explain(error);
    reply.ending ??= signal.aborted ? "stopped" : "failed";
    if (reply.empty && turns.at(-1) === turn) {
      // Nothing was answered, so the message goes back to be sent again.
      turns.pop().node.remove();
      write([text, message.value].filter(Boolean).join("\n"));
      attached.show([...images, ...attached.images]);
    }
  }
  running = null;
  paint();
  byId("send").textContent = "Send";
  byId("announce").textContent = reply.empty ? "" : "Clover has answered.";
}

function write(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function explain(error) {
  if (error.status !== 401) return notify(error instanceof server.Refusal ? error.message : UNREACHABLE);
  notify(key ? "That key is wrong. Enter the server's API key." : "This server needs its API key.");
  byId("unlock").hidden = false;
  byId("key").select();
  byId("key").focus();
}

async function connect() {
  const health = await server.health().catch(() => null);
  if (health?.status !== "ok") {
    const waiting = { loading: "The model is loading…", failed: "The engine has stopped. Restart the server." };
    notify(waiting[health?.status] ?? UNREACHABLE);
    return setTimeout(connect, 1000);
  }
  notify("");
  byId("model").textContent = `${health.model} · ${health.context.toLocaleString("en")} tokens of context`;
  attached.allow(health.images);
  const options = health.modes.map((mode) => element("option", { title: MODES[mode] ?? "" }, [mode]));
  byId("mode").replaceChildren(...options);
  byId("mode").value = health.modes.includes(saved.mode) ? saved.mode : health.decode;
  await server.checkKey(key).catch(explain);
}

byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  if (/[^ -~]/.test(typed)) return notify("An API key has only ASCII letters, digits and punctuation.");
  key = typed;
  try {
    await server.checkKey(key);
  } catch (error) {
    return explain(error);
  }
  notify("");
  byId("unlock").hidden = true;
  message.focus();
});

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  await attached.reading;
  if (!running && (message.value.trim() || attached.images.length)) send(message.value);
});

byId("new").addEventListener("click", () => {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  message.focus();
});

message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  // An input method's Enter picks a word. Safari marks it only by this key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no Shift+Enter for a new line
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("settings").matches(":popover-open")) running?.abort();
});

document.addEventListener("visibilitychange", () => {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  const state = { key, mode: byId("mode").value, fields };
  const whole = turns.map(({ text, images, reply }) => ({ text, images, reply }));
  if (save({ ...state, turns: whole, attached: attached.images })) return;
  // The tab's storage holds a few megabytes, so the words are kept without the images.
  const words = ({ text, images, reply }) => ({ text: "[image omitted]\n".repeat(images.length) + text, reply });
  save({ ...state, turns: turns.map(words) });
});

for (const id of FIELDS) byId(id).value ||= saved.fields?.[id] ?? "";
for (const { text, images = [], reply } of saved.turns ?? []) addTurn(text, images, Reply.restore(reply));
attached.show(saved.attached ?? []);
fitMessage();
connect();
