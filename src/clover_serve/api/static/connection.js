// What the page knows of the server: its state and its model, which it keeps asking for, and the API key.
import { byId, element } from "./dom.js";
import * as server from "./server.js";

const POLL_MS = 1000;
const MODES = {
  auto: "Drafts ahead while that pays",
  causal: "One token a pass",
  dflash: "The drafter guesses ahead in every cycle",
  mtp: "The model's multi-token head guesses ahead",
  spec: "Clover guesses ahead with its own preview pass",
  diffusion: "Fills in a block of tokens at a time",
};
const STATES = {
  gone: "The server cannot be reached. Check that it is running.",
  loading: "The model is loading…",
  asleep: "The model is asleep. The next message wakes it.",
  failed: "The engine has stopped. Restart the server.",
};

export class Connection {
  context = Infinity;
  thinking = true; // whether the server's default is to think
  #state = "gone";
  #described = "";
  #firstPoll;
  #notify;
  #onModel;

  /** `onModel` is given /health's report whenever that describes another model. */
  constructor({ key = "", mode }, notify, onModel) {
    Object.assign(this, { key, mode });
    [this.#notify, this.#onModel] = [notify, onModel];
    byId("mode").addEventListener("change", ({ target }) => (this.mode = target.value));
    this.#firstPoll = this.#poll();
  }

  /** Whether a message may go: no key is being asked for, or the one in the box is right. */
  async unlock() {
    await this.#firstPoll; // which brings the modes
    if (byId("unlock").hidden) return true;
    const typed = byId("key").value.trim();
    if (/[^ -~]/.test(typed)) return void this.#notify("An API key has only ASCII letters, digits and punctuation.");
    this.key = typed;
    return this.#checkKey();
  }

  /** Says why a request failed. The line of the server's state speaks for one that got no answer. */
  explain(error) {
    if (!(error instanceof server.Refusal)) return this.#show("gone");
    if (error.status !== 401) return this.#notify(error.message);
    this.#notify(this.key ? "That key is wrong. Enter the server's API key." : "This server needs its API key.");
    byId("unlock").hidden = false;
    byId("key").select();
    byId("key").focus();
  }

  async #checkKey() {
    const error = await server.checkKey(this.key).then(() => null, (error) => error);
    if (error && error.status !== 503) return void this.explain(error); // 503: the key passed, and the model is loading
    if (!byId("unlock").hidden) {
      this.#notify("");
      byId("unlock").hidden = true;
      byId("message").focus();
    }
    return true;
  }

  async #poll() {
    const health = await server.health().catch(() => ({ status: "gone" }));
    const back = this.#state === "gone" && health.status !== "gone";
    this.#show(health.state ?? health.status);
    if (health.modes) this.#describe(health);
    if (back) await this.#checkKey();
    setTimeout(() => this.#poll(), POLL_MS);
  }

  #show(state) {
    this.#state = state;
    // Written again, the same words would be read out again.
    if (byId("state").textContent !== (STATES[state] ?? "")) byId("state").textContent = STATES[state] ?? "";
  }

  #describe(health) {
    const { model, context, modes, decode, images } = health;
    this.thinking = health.thinking;
    const described = JSON.stringify([model, context, modes, decode, images]);
    if (described === this.#described) return;
    [this.#described, this.context] = [described, context];
    byId("model").textContent = `${model} · ${context.toLocaleString("en")} tokens of context`;
    byId("mode").replaceChildren(...modes.map((mode) => element("option", { title: MODES[mode] ?? "" }, [mode])));
    byId("mode").value = modes.includes(this.mode) ? this.mode : decode;
    this.#onModel(health);
  }
}
