// One reply on the page: its thinking, its answer, diffusion's passes, and its figures.
import { copyButton, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { PassesView } from "./passes.js";
import { Source } from "./source.js";

const ENDINGS = { stopped: "Stopped", length: "Cut at the token limit", failed: "Failed" };
const ANNOUNCEMENTS = {
  stopped: "The reply was stopped.",
  length: "The reply was cut at the token limit.",
  failed: "The reply failed.",
};

export class Reply {
  reasoning = new Source();
  content = new Source();
  passes = new PassesView();
  timings = null;
  ending = null;
  #frame = null;
  #thoughts = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary");
  #fold = element("details", { className: "thinking", open: true }, [this.#summary, this.#thoughts.node]);
  #foldsItself = true;
  #stats = element("p", { className: "stats" });
  #node = element("article", { className: "assistant", ariaLabel: "Clover" }, [
    this.#fold,
    this.#answer.node,
    this.passes.node,
    this.#stats,
  ]);

  /** `mode` is the decoding mode that makes it. */
  constructor(mode) {
    this.mode = mode;
    this.#summary.addEventListener("click", () => (this.#foldsItself = false));
    this.#draw();
  }

  /** From what JSON.stringify made of one. */
  static restore({ mode, reasoning, content, passes = [], timings, ending }) {
    const reply = Object.assign(new Reply(mode), { timings });
    Object.assign(reply.reasoning, reasoning);
    Object.assign(reply.content, content);
    reply.passes.restore(passes);
    reply.end(ending ?? "stopped");
    return reply;
  }

  get node() {
    return this.#node;
  }

  get empty() {
    return !this.reasoning.text && !this.content.text;
  }

  get interrupted() {
    return this.ending === "stopped" || this.ending === "failed";
  }

  /** For a screen reader. */
  get announcement() {
    return ANNOUNCEMENTS[this.ending] ?? "Clover has answered.";
  }

  get message() {
    return { role: "assistant", content: this.content.text, reasoning_content: this.reasoning.text };
  }

  /** Whether it was cut by a context of this many tokens. */
  fills(context) {
    const { cache_n: cached, prompt_n: computed, predicted_n: written } = this.timings ?? {};
    return this.ending === "length" && cached + computed + written >= context;
  }

  /** Takes a chunk of the stream, and draws at most once a frame. */
  add({ choices: [choice], progress, timings }) {
    const { reasoning_content: reasoning, content } = choice?.delta ?? {};
    if (reasoning) this.reasoning.add(reasoning, progress?.drafted);
    if (content) this.content.add(content, progress?.drafted);
    if (progress?.block) this.passes.add(progress.block);
    this.timings = timings ?? progress?.timings ?? this.timings;
    if (choice?.finish_reason) this.end(choice.finish_reason);
    else this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  end(ending) {
    this.ending ??= ending;
    this.#draw();
  }

  #draw() {
    this.#frame = null;
    this.#fold.hidden = !this.reasoning.text;
    this.#summary.textContent = this.content.text || this.ending ? "Thoughts" : "Thinking…";
    if (this.content.text && this.#foldsItself) this.#fold.open = this.#foldsItself = false;
    this.#thoughts.show(this.reasoning);
    this.#answer.show(this.content);
    const note = this.ending ? ENDINGS[this.ending] : this.empty && this.passes.node.hidden && "Reading the prompt…";
    const mode = this.mode && element("b", { className: "mode", title: "Decoding mode" }, [this.mode]);
    const copy = this.ending && this.content.text && copyButton(this.content.text);
    const parts = [mode, ...figures(this.timings), note && element("span", {}, [note]), copy];
    this.#stats.replaceChildren(...parts.filter(Boolean));
    this.#node.ariaBusy = String(!this.ending);
    this.#node.classList.toggle("failed", this.ending === "failed");
  }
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
