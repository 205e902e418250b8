// One reply on the page: its thinking, its answer, diffusion's passes, and its figures.
import { count, element, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { PassesView } from "./passes.js";

const ENDINGS = {
  stopped: "Stopped",
  length: "Cut at the token limit",
  failed: "Failed",
  edited: "Edited",
  null: "Unfinished",
};

export const isEmpty = (reply) => !reply.text && !reply.reasoning;

export class ReplyView {
  #reply;
  #streaming = false;
  #watched = false; // whether it streamed into this view
  #progress = null;
  #lengths = []; // of the reasoning and the answer, as each pass came
  #frame = null;
  #thoughts = new MarkdownView();
  #answer = new MarkdownView();
  #passes = new PassesView(() => this.#drawSoon());
  #summary = element("summary");
  #fold = element("details", { className: "thinking" }, [this.#summary, this.#thoughts.node]);
  #foldsItself = true;
  #bar = element("progress", { ariaLabel: "Prompt read" });
  #reading = element("span");
  #prefill = element("p", { className: "prefill" }, [this.#bar, this.#reading]);
  #stats = element("p", { className: "stats" });
  node = element("article", { className: "assistant", ariaLabel: "Clover" }, [
    this.#prefill,
    this.#fold,
    this.#answer.node,
    this.#passes.node,
    this.#stats,
  ]);

  constructor(reply) {
    this.#reply = reply;
    this.#summary.addEventListener("click", () => (this.#foldsItself = false));
    this.#fold.addEventListener("toggle", () => this.#drawSoon());
  }

  begin() {
    this.#streaming = this.#watched = true;
  }

  /** Adds a chunk of the stream to the reply. */
  add({ choices: [choice], model, progress, prompt_progress: prefill, timings }) {
    const reply = this.#reply;
    const { reasoning_content: reasoning, content } = choice?.delta ?? {};
    const marks = (text) => (progress?.drafted ? "1" : "0").repeat(text.length);
    if (progress?.block)
      this.#lengths[reply.passes.push(progress.block) - 1] = [reply.reasoning.length, reply.text.length];
    if (reasoning)
      [reply.reasoning, reply.reasoningMarks] = [reply.reasoning + reasoning, reply.reasoningMarks + marks(reasoning)];
    if (content) [reply.text, reply.marks] = [reply.text + content, reply.marks + marks(content)];
    reply.model = model ?? reply.model;
    reply.timings = timings ?? progress?.timings ?? reply.timings;
    reply.ending ??= choice?.finish_reason ?? null;
    this.#progress = prefill ?? this.#progress;
    this.#drawSoon();
  }

  end(ending) {
    this.#reply.ending ??= ending;
    this.#streaming = false;
  }

  #drawSoon() {
    this.#frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.#frame = null;
    const reply = this.#reply;
    const interrupted = reply.ending === "stopped" || reply.ending === "failed";
    const play = this.#watched && !interrupted && !matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.#passes.follow(reply.passes, play);
    // A block's text waits until its cells have been seen to fill.
    const lengths = this.#lengths[this.#passes.behind];
    const [reasoning, text] = [reply.reasoning.slice(0, lengths?.[0]), reply.text.slice(0, lengths?.[1])];
    const busy = this.#streaming || Boolean(lengths);

    this.#drawPrefill(this.#streaming && isEmpty(reply) && !reply.passes.length);
    this.#fold.hidden = !reasoning;
    setText(this.#summary, busy && !text ? "Thinking…" : "Thoughts");
    if (this.#foldsItself) this.#fold.open = !text;
    if (this.#fold.open) this.#thoughts.show(reasoning, reply.reasoningMarks);
    this.#answer.show(text, reply.marks);

    const mode = reply.mode && element("b", { className: "mode", title: "Decoding mode" }, [reply.mode]);
    const note = !busy && ENDINGS[reply.ending] && element("span", {}, [ENDINGS[reply.ending]]);
    this.#stats.replaceChildren(...[mode, ...figures(reply.timings), note].filter(Boolean));
    this.node.ariaBusy = String(busy);
  }

  #drawPrefill(shown) {
    this.#prefill.hidden = !shown;
    if (!this.#progress) return setText(this.#reading, "Waiting for the model…");
    const { total, cache, processed, time_ms: ms } = this.#progress;
    const seconds = ((total - processed) * ms) / (processed - cache) / 1000;
    const left = seconds >= 2 && Number.isFinite(seconds) ? `, about ${count(seconds)} s left` : "";
    Object.assign(this.#bar, { max: total, value: processed });
    setText(this.#reading, `Reading the prompt: ${count(processed)} of ${count(total)} tokens${left}`);
  }
}

function figures(timings) {
  if (!timings?.predicted_n) return [];
  const { predicted_ms: ms, cycles, cache_n: cached, prompt_n: computed } = timings;
  const decoded = timings.predicted_n - (timings.first_n ?? 0); // the first token may have come with the prompt
  return [
    cycles && ms && [((decoded / ms) * 1000).toFixed(1), "tok/s"],
    cycles && [(decoded / cycles).toFixed(2), "tokens per cycle"],
    timings.draft_n && [count(timings.draft_n_accepted), `of ${count(timings.draft_n)} drafts kept`],
    [count(cached), `of ${count(cached + computed)} prompt tokens cached`],
  ]
    .filter(Boolean)
    .map(([value, unit]) => element("span", {}, [element("b", {}, [value]), ` ${unit}`]));
}
