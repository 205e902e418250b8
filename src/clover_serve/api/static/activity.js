// The activity page: what /stats says, as tiles, plots and a row for each recent request.
import { Connection } from "./connection.js";
import { byId, count, element } from "./dom.js";
import * as server from "./server.js";

const POLL_MS = 1000;
const NONE = "–";
const OUTCOMES = { stop: "done", tool_calls: "tool call", length: "cut at the limit" };
const PLOTS = { decode: "Total decoding, tok/s", prefill: "Total prefill, tok/s", requests: "Requests in flight" };

const fixed = (number, digits) => number?.toFixed(digits) ?? NONE;
const bytes = (size) => (size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${count(size / 1e6)} MB`);
const percent = (part, whole) => `${Math.floor((100 * part) / (whole || 1))}%`;
const lasting = (seconds) =>
  seconds < 60 ? `${seconds.toFixed(1)} s` : `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
const begun = (request) => request.cached_tokens + request.computed_tokens > 0;

const COLUMNS = [
  ["Started", "", ({ started }) => new Date(started * 1000).toLocaleTimeString()],
  ["Route", "", ({ route }) => route],
  ["State", "", state],
  ["Prompt", "right", (request) => count(request.prompt_tokens)],
  ["Cached", "right", cachedShare],
  ["Miss began at", "", miss],
  ["First token", "right", ({ first_token_seconds: seconds }) => (seconds === null ? NONE : lasting(seconds))],
  ["Reply", "right", (request) => count(request.reply_tokens)],
  ["tok/s", "right", (request) => fixed(request.decode_rate, 1)],
  ["Tokens a cycle", "right", (request) => fixed(request.tokens_per_cycle, 2)],
];

function state(request) {
  if (request.outcome !== "running") return OUTCOMES[request.outcome] ?? request.outcome;
  if (request.first_token_seconds !== null) return "decoding";
  return begun(request)
    ? `prefill ${percent(request.cached_tokens + request.computed_tokens, request.prompt_tokens)}`
    : "waiting";
}

function cachedShare(request) {
  if (!begun(request)) return NONE;
  const [share, bar] = [percent(request.cached_tokens, request.prompt_tokens), element("span", { className: "share" })];
  bar.style.setProperty("--share", share);
  return element("span", {}, [share, bar]);
}

function miss(request) {
  if (!begun(request) || request.cached_tokens === request.prompt_tokens) return NONE;
  if (!request.cached_tokens) return "the start";
  const { turn, turns, role } = request.miss ?? {};
  const place = !turn
    ? ""
    : turn === turns
      ? ", the reply's turn"
      : `, turn ${turn} of ${turns - 1}${role ? ` (${role})` : ""}`;
  return `token ${count(request.cached_tokens)}${place}`;
}

function tiles({ running, queued, recent, memory, unload_seconds: unload }, asleep) {
  const { cached_tokens: cached, prompt_tokens: prompts, prefill_rate: prefill } = recent;
  const unloading =
    unload === null ? [asleep ? "unloaded" : "never"] : [lasting(unload).replace(/\.\d/, ""), "after the last request"];
  return [
    ["Requests", `${running} running`, `${queued} queued`],
    ["Cached", prompts ? percent(cached, prompts) : NONE, `of ${count(prompts)} tokens`],
    ["Decoding, tok/s", fixed(recent.decode_rate, 1), `${fixed(recent.tokens_per_cycle, 2)} tokens a cycle`],
    ["Prefill, tok/s", prefill ? count(prefill) : NONE, "without the cache"],
    ["Memory", bytes(memory.current_bytes), `${bytes(memory.state_bytes)} for chats`],
    ["Unloads in", unloading[0], unload === null || running ? unloading[1] : "if no request comes"],
  ].map(([name, ...values]) =>
    element("div", {}, [element("dt", {}, [name]), ...values.map((value) => element("dd", {}, [value]))]),
  );
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function plot(title, values, stepSeconds) {
  const [peak, width] = [Math.max(...values), values.length - 1];
  const points = values.map((value, at) => `${at},${1 - value / (peak || 1)}`).join(" ");
  const area = shape("polygon", { points: `0,1 ${points} ${width},1` });
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    area,
    shape("polyline", { points }),
  );
  const caption = [element("b", {}, [title]), `peak ${peak < 10 ? Number(peak.toPrecision(2)) : count(peak)}`];
  const axis = [element("span", {}, [`${(values.length * stepSeconds) / 60} min ago`]), "now"];
  return element("figure", {}, [element("figcaption", {}, caption), svg, element("div", { className: "axis" }, axis)]);
}

function draw(stats) {
  const row = (request) =>
    element(
      "tr",
      { className: request.outcome },
      COLUMNS.map(([, className, cell]) => element("td", { className }, [cell(request)])),
    );
  byId("tiles").replaceChildren(...tiles(stats, connection.model?.state === "asleep"));
  byId("plots").replaceChildren(
    ...Object.entries(PLOTS).map(([name, title]) => plot(title, stats.history[name], stats.step_seconds)),
  );
  byId("rows").replaceChildren(...stats.requests.map(row));
  [byId("report").hidden, byId("none").hidden] = [false, stats.requests.length > 0];
}

async function poll() {
  // Drawing would take away what the reader is selecting.
  if (!connection.locked && !document.hidden && getSelection().isCollapsed) {
    const stats = await server.stats().catch(() => null); // the connection says why
    byId("report").classList.toggle("stale", !stats);
    if (stats) draw(stats);
  }
  setTimeout(poll, POLL_MS);
}

const connection = new Connection();
byId("columns").append(...COLUMNS.map(([name, className]) => element("th", { className, scope: "col" }, [name])));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  connection.unlock();
});
await connection.unlock();
poll();
