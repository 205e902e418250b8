// What a page knows of the server: its state and its model, which it keeps asking for, and the API key.
import { byId, count, setText } from "./dom.js";
import * as server from "./server.js";
import { tab } from "./settings.js";

const POLL_MS = 1000;
const STATES = {
  gone: "The server cannot be reached. Check that it is running.",
  stopping: "The server is stopping.",
  loading: "The model is loading…",
  asleep: "The model is asleep. The next message wakes it.",
  failed: "The engine has stopped. Restart the server.",
};

const described = ({ model, modes, decode }) => JSON.stringify([model, modes, decode]);

let outage = false; // whether the notice is of the server's own fault, and so goes when the server is back

export function notify(text, ...actions) {
  outage = false;
  byId("notice").replaceChildren(text, ...actions);
}

export class Connection {
  model = null; // the latest report from /health that described a model
  #health = { status: "gone" };
  #firstPoll;
  #onReady;

  /** `onReady` is called when the server is back, has another model, or has taken a key. */
  constructor(onReady = () => {}) {
    this.#onReady = onReady;
    this.#firstPoll = this.#poll(true);
  }

  get locked() {
    return !byId("unlock").hidden;
  }

  /** Whether a request may go: no key is being asked for, or the one in the box is right. */
  async unlock() {
    await this.#firstPoll; // which brings the modes
    if (!this.locked) return true;
    const typed = byId("key").value.trim();
    if (/[^ -~]/.test(typed)) return void notify("An API key has only ASCII letters, digits and punctuation.");
    const error = await this.#try(typed);
    if (error?.status === 401) this.#askForKey(true, typed && "That key is wrong. Enter the server's API key.");
    else if (error) await this.explain(error);
    return !error;
  }

  /** Says why a request failed. */
  async explain(error) {
    if (error.status === 401) return this.#askForKey(true);
    if (error.status < 500) return notify(error.message);
    await this.#look();
    if (this.#health.status === "loading") notify("The model is not ready yet. Try again when it has loaded.");
    else notify(error instanceof server.Refusal ? error.message : "The connection to the server was lost.");
    outage = true;
  }

  /** A box that appears by itself must not take the focus, or it would take what is being typed. */
  #askForKey(focus, why) {
    const fresh = tab.get("key")
      ? "The server has a new API key. Enter it to go on."
      : "This server needs its API key.";
    notify(why || fresh);
    byId("unlock").hidden = false;
    if (!focus) return;
    byId("key").focus();
    byId("key").select();
  }

  /** Keeps the key if it is right. Returns the error if not. */
  async #try(key) {
    const error = await server.checkKey(key).then(
      () => null,
      (error) => error,
    );
    if (error && error.status !== 503) return error; // 503: the key passed, and the model is loading
    tab.set("key", key);
    if (this.locked) {
      if (byId("unlock").contains(document.activeElement)) document.querySelector("[autofocus]")?.focus();
      [byId("unlock").hidden, byId("key").value] = [true, ""];
      notify("");
      this.#onReady();
    }
    return null;
  }

  async #poll(first) {
    try {
      await this.#look(first);
    } finally {
      setTimeout(() => this.#poll(), POLL_MS);
    }
  }

  async #look(first = false) {
    const health = await server.health().catch(() => ({ status: "gone" }));
    const before = this.#health;
    const restarted = health.status !== "gone" && health.started !== before.started;
    this.#health = health;
    setText(byId("state"), STATES[health.state ?? health.status] ?? "");
    if (health.modes) {
      this.model = health;
      setText(byId("model"), `${health.model} · ${count(health.context)} tokens of context`);
    }
    if (health.status === "ok" && (restarted || before.status !== "ok" || described(before) !== described(health))) {
      if (outage) notify("");
      this.#onReady();
    }
    if (restarted && (await this.#try(tab.get("key")))?.status === 401) {
      this.#askForKey(first && !document.activeElement.value);
    }
  }
}
