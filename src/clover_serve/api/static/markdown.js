// A growing text as Markdown. The server parses it, and the page builds nodes from the marks that come back.
import { copyButton, element, setChildren } from "./dom.js";
import * as server from "./server.js";

const PAUSE_MS = 80;
const MAX_DEPTH = 40;
const TAGS = { pre: "code", s: "del", h1: "h2", h2: "h3", h3: "h4", h4: "h5", h5: "h6" }; // the page's title is the only h1

let turn = Promise.resolve(); // one request at a time, so that a long chat leaves connections for the others

/**
 * New text shows at once as it is, and takes its form when the server has answered. So nothing waits for the server,
 * or is lost without it. Blocks that can no longer change are not sent again, and a selection in them stays.
 */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #marks = "";
  #settled = { length: 0, nodes: [] };
  #open = new Map(); // the nodes of the blocks after those, by what they were built from
  #parsed = 0; // characters
  #plain = element("span", { className: "plain" });
  #parsing = false;
  #shows = 0;

  show(text, marks) {
    const grown = text.trimEnd().length > this.#text.length;
    [this.#text, this.#marks] = [text.trimEnd(), marks];
    this.#shows++;
    if (grown) this.#showPlain();
    if (!this.#parsing) this.#catchUp();
  }

  #showPlain() {
    const from = this.#parsed + /^(\s*\n\s*\n)?/.exec(this.#text.slice(this.#parsed))[0].length;
    if (from === this.#text.length) return this.#plain.remove();
    const continued = from === this.#parsed && [...this.#open.values()].at(-1);
    const inner = continued && ([...continued.querySelectorAll("p, td, pre > code")].at(-1) ?? continued);
    this.#plain.replaceChildren(...tinted(this.#text.slice(from), this.#marks.slice(from)));
    (inner || this.node).append(this.#plain);
  }

  async #catchUp() {
    this.#parsing = true;
    while (this.#parsed < this.#text.length) {
      const shows = this.#shows;
      const ms = await (turn = turn.then(() => this.#parse()).catch(() => null));
      await new Promise((resume) => setTimeout(resume, ms === null ? 1000 : Math.min(PAUSE_MS + 2 * ms, 1000)));
      if (ms === null && shows === this.#shows) break; // the next `show` tries again
    }
    this.#parsing = false;
  }

  /** Returns how long that took. */
  async #parse() {
    const [began, from, to] = [performance.now(), this.#settled.length, this.#text.length];
    const text = this.#text.slice(from);
    const blocks = await server.markdown(text);
    const lines = [0, ...Array.from(text.matchAll(/\r\n?|\n/g), (end) => end.index + end[0].length)];
    const built = blocks.map(({ line, marks }, at) => {
      const [start, end] = [from + lines[line], from + (lines[blocks[at + 1]?.line] ?? text.length)];
      const key = JSON.stringify([start, marks]);
      return {
        key,
        start,
        node: this.#open.get(key) ?? build(marks, this.#text.slice(start, end), this.#marks.slice(start, end)),
      };
    });
    // The last block may yet turn out to continue the one before it, as "2" does once it is "2. ".
    const open = built.splice(-2);
    this.#settled = {
      length: open[0]?.start ?? from,
      nodes: [...this.#settled.nodes, ...built.map(({ node }) => node)],
    };
    this.#open = new Map(open.map(({ key, node }) => [key, node]));
    this.#parsed = to;
    setChildren(this.node, [...this.#settled.nodes, ...this.#open.values()]);
    this.#showPlain();
    return performance.now() - began;
  }
}

/** One block's node. Each piece of its text is looked up in the source, to learn which characters were drafts. */
function build(marks, source, drafts) {
  const root = element("div");
  const parents = [root];
  let cursor = 0;
  for (const mark of marks) {
    const parent = parents.at(-1);
    if (mark === null) parents.pop();
    else if (mark.tag) parents.push(parents.length > MAX_DEPTH ? parent : opened(mark, parent));
    else {
      for (const line of mark.match(/.+|[^]/g) ?? []) {
        const at = line.trim() || source.startsWith(line, cursor) ? source.indexOf(line, cursor) : -1;
        parent.append(...tinted(line, at < 0 ? "" : drafts.slice(at, (cursor = at + line.length))));
      }
    }
  }
  root.normalize();
  return root.firstChild;
}

/** Adds an element to `parent`, and returns the node that takes its content. */
function opened({ tag, language, href, start, style, class: className }, parent) {
  const node = element(TAGS[tag] ?? tag);
  if (href) Object.assign(node, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (start !== undefined) node.start = start;
  if (className || style) node.className = className ?? style.replace("text-align:", "");
  if (tag === "pre") {
    const caption = element("figcaption", {}, [element("span", {}, [language]), copyButton(() => node.textContent)]);
    parent.append(element("figure", {}, [caption, element("pre", { tabIndex: 0 }, [node])]));
  } else parent.append(tag === "table" ? element("div", { className: "table" }, [node]) : node);
  return node;
}

function tinted(text, marks) {
  return Array.from(marks.slice(0, text.length).padEnd(text.length, "0").matchAll(/0+|1+/g), ({ 0: run, index }) => {
    const part = text.slice(index, index + run.length);
    return run[0] === "1" ? element("span", { className: "drafted" }, [part]) : part;
  });
}
