// Block diffusion at a speed that the eye can follow: each pass's block, as it comes and again on request.
import { button, element } from "./dom.js";

const PASS_MS = 220;
const HURRIED_MS = 50;
const MOST_BEHIND = 12; // passes. Beyond that a streaming reply is played faster, and whole blocks are skipped

export class PassesView {
  #passes = []; // each is a block: a token's text, or null where it is still masked
  #at = -1;
  #timer = null;
  #live = false;
  #onStep;
  #cells = element("div", { className: "block", ariaHidden: "true" });
  #slider = element("input", { type: "range", min: 0, ariaLabel: "Pass" });
  #count = element("span");
  node = element("div", { className: "passes", hidden: true }, [
    this.#cells,
    element("p", { className: "stats" }, [button("Replay", () => this.#play(0, false)), this.#slider, this.#count]),
  ]);

  /** `onStep` is called whenever `behind` may have changed. */
  constructor(onStep) {
    this.#onStep = onStep;
    this.#slider.addEventListener("input", () => {
      this.#stop();
      this.#show(this.#slider.valueAsNumber);
    });
  }

  /** The pass on show while a streaming reply's passes are being played, or else null. */
  get behind() {
    return this.#live ? this.#at : null;
  }

  /** Goes on to the last of `passes`: one by one if `play` is set, and else at once. */
  follow(passes, play) {
    const known = this.#count.textContent ? Number(this.#slider.max) + 1 : 0;
    this.#passes = passes;
    if (passes.length === known && (play || !this.#live)) return;
    if (play) return void (this.#timer === null && this.#play(known, true));
    this.#stop();
    this.#show(passes.length - 1);
  }

  #startsBlock(at) {
    return !this.#passes[at - 1]?.includes(null);
  }

  /** A block is first shown empty, since one pass may fill all of it. */
  #play(at, live, empty = this.#startsBlock(at)) {
    this.#stop();
    const last = this.#passes.length - 1;
    if (at > last) return;
    for (let later = at; live && empty && later <= last - MOST_BEHIND; later++)
      if (this.#startsBlock(later)) at = later;
    const next = () => (empty ? this.#play(at, live, false) : this.#play(at + 1, live));
    this.#timer = setTimeout(next, live && last - at > MOST_BEHIND ? HURRIED_MS : PASS_MS);
    this.#live = live;
    this.#show(at, empty);
  }

  #stop() {
    clearTimeout(this.#timer);
    if (this.#live) this.#onStep();
    [this.#timer, this.#live] = [null, false];
  }

  #show(at, empty = false) {
    const before = this.#startsBlock(at) ? [] : this.#passes[at - 1];
    this.#cells.replaceChildren(...this.#passes[at].map((text, column) => cell(empty ? null : text, before[column])));
    Object.assign(this.#slider, { max: this.#passes.length - 1, value: at });
    this.#count.textContent = `pass ${at + 1} of ${this.#passes.length}`;
    [this.#at, this.node.hidden] = [at, false];
  }
}

/** A decided cell is never blank: white space is drawn, and so is a token with no text, which ends the reply. */
function cell(text, before) {
  if (text === null) return element("span", { className: "masked" });
  const drawn = text.replaceAll("\n", "↵").replace(/^\s+$/, (spaces) => "·".repeat(spaces.length));
  const className = [typeof before !== "string" && "fresh", !text && "end"].filter(Boolean).join(" ");
  return element("span", { className }, [drawn || "end"]);
}
