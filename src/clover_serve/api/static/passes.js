// Block diffusion at a speed that the eye can follow: each pass's block, as it comes and again on request.
import { button, element } from "./dom.js";

const PASS_MS = 150;
const MOST_BEHIND = 20; // passes, while the reply streams

export class PassesView {
  passes = []; // each is a block: a token's text, or null where it is still masked
  #at = -1;
  #timer = null;
  #cells = element("div", { className: "block", ariaHidden: "true" });
  #slider = element("input", { type: "range", min: 0, ariaLabel: "Pass" });
  #count = element("span");
  #replay = button("Replay", () => this.#play(0));
  node = element("div", { className: "passes", hidden: true }, [
    this.#cells,
    element("p", { className: "stats" }, [this.#replay, this.#slider, this.#count]),
  ]);

  constructor() {
    this.#slider.addEventListener("input", () => {
      this.#stop();
      this.#show(this.#slider.valueAsNumber);
    });
  }

  add(block) {
    this.passes.push(block);
    if (this.passes.length - this.#at > MOST_BEHIND) this.#at = this.passes.length - MOST_BEHIND;
    if (this.#timer === null) this.#play(this.#at + 1);
  }

  restore(passes) {
    this.passes = passes;
    if (passes.length) this.#show(passes.length - 1);
  }

  toJSON() {
    return this.passes;
  }

  #play(at) {
    this.#stop();
    if (at >= this.passes.length) return;
    this.#show(at);
    this.#timer = setTimeout(() => this.#play(this.#at + 1), PASS_MS);
  }

  #stop() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }

  #show(at) {
    const before = this.passes[at - 1]?.includes(null) ? this.passes[at - 1] : []; // a full one was another block
    this.#cells.replaceChildren(...this.passes[at].map((text, column) => cell(text, before[column])));
    Object.assign(this.#slider, { max: this.passes.length - 1, value: at });
    this.#count.textContent = `pass ${at + 1} of ${this.passes.length}`;
    [this.#at, this.node.hidden] = [at, false];
  }
}

function cell(text, before) {
  if (text === null) return element("span", { className: "masked" });
  return element("span", { className: typeof before === "string" ? "" : "fresh" }, [text.replaceAll("\n", "↵")]);
}
