// One reply on the page: its thinking, its answer, the block that diffusion is filling, and its figures.
import { copyButton, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { Source } from "./source.js";

const ENDINGS = { stopped: "Stopped", length: "Cut at the token limit", failed: "Failed" };

export class Reply {
  reasoning = new Source();
  content = new Source();
  timings = null;
  ending = null;
  #block = [];
  #lastBlock = [];
  #thoughts = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary");
  #fold = element("details", { className: "thinking", open: true }, [this.#summary, this.#thoughts.node]);
  #foldsItself = true;
  #cells = element("div", { className: "block", ariaHidden: "true" });
  #stats = element("p", { className: "stats" });
  node = element("article", { className: "assistant", ariaLabel: "Clover" }, [
    this.#fold,
    this.#answer.node,
    this.#cells,
    this.#stats,
  ]);

  constructor() {
    this.#summary.addEventListener("click", () => (this.#foldsItself = false));
  }

  /** From what JSON.stringify made of one. */
  static restore({ reasoning, content, timings, ending }) {
    const reply = Object.assign(new Reply(), { timings, ending: ending ?? "stopped" });
    Object.assign(reply.reasoning, reasoning);
    Object.assign(reply.content, content);
    return reply;
  }

  get empty() {
    return !this.reasoning.text && !this.content.text;
  }

  get message() {
    return { role: "assistant", content: this.content.text, reasoning_content: this.reasoning.text };
  }

  add({ choices: [choice], progress, timings }) {
    const { reasoning_content: reasoning, content } = choice?.delta ?? {};
    if (reasoning) this.reasoning.add(reasoning, progress?.drafted);
    if (content) this.content.add(content, progress?.drafted);
    if (progress?.block) [this.#lastBlock, this.#block] = [this.#block, progress.block];
    else if (reasoning || content) this.#block = [];
    this.timings = timings ?? progress?.timings ?? this.timings;
    this.ending = choice?.finish_reason ?? this.ending;
  }

  draw() {
    this.#fold.hidden = !this.reasoning.text;
    this.#summary.textContent = this.content.text || this.ending ? "Thoughts" : "Thinking…";
    if (this.content.text && this.#foldsItself) this.#fold.open = this.#foldsItself = false;
    this.#thoughts.show(this.reasoning);
    this.#answer.show(this.content);
    this.#cells.hidden = this.ending || !this.#block.length;
    this.#cells.replaceChildren(...this.#block.map((text, at) => cell(text, this.#lastBlock[at])));
    const note = this.ending ? ENDINGS[this.ending] : this.empty && !this.#block.length && "Reading the prompt…";
    const copy = this.ending && this.content.text && copyButton(this.content.text);
    const parts = [...figures(this.timings), note && element("span", {}, [note]), copy];
    this.#stats.replaceChildren(...parts.filter(Boolean));
    this.node.ariaBusy = String(!this.ending);
  }
}

function cell(text, before) {
  if (text === null) return element("span", { className: "masked" });
  return element("span", { className: typeof before === "string" ? "" : "fresh" }, [text.replaceAll("\n", "↵")]);
}

function figures(timings) {
  if (!timings?.predicted_n) return [];
  const { predicted_n: tokens, predicted_ms: ms, cycles, cache_n: cached, prompt_n: computed } = timings;
  return [
    cycles && ms && [((tokens / ms) * 1000).toFixed(1), "tok/s"],
    cycles && [(tokens / cycles).toFixed(2), "tokens per cycle"],
    timings.draft_n && [timings.draft_n_accepted, `of ${timings.draft_n} drafts kept`],
    [cached, `of ${cached + computed} prompt tokens cached`],
  ]
    .filter(Boolean)
    .map(([value, unit]) => element("span", {}, [element("b", {}, [String(value)]), ` ${unit}`]));
}
