import { element } from "./dom.js";

/** Text that remembers, through slicing and joining, which of its characters came from accepted drafts. */
export class Source {
  constructor(text = "", marks = "0".repeat(text.length)) {
    this.text = text;
    this.marks = marks; // a "1" for each drafted character, else a "0"
  }

  static join(parts, separator = "\n") {
    const marks = parts.map((part) => part.marks).join("0".repeat(separator.length));
    return new Source(parts.map((part) => part.text).join(separator), marks);
  }

  add(text, drafted) {
    this.text += text;
    this.marks += (drafted ? "1" : "0").repeat(text.length);
  }

  slice(from, to) {
    return new Source(this.text.slice(from, to), this.marks.slice(from, to));
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  split(separator) {
    let from = 0;
    return this.text.split(separator).map(({ length }) => this.slice(from, (from += length + 1) - 1));
  }

  /** The text as it stands, its drafted runs tinted. */
  nodes() {
    return Array.from(this.marks.matchAll(/0+|1+/g), ({ 0: run, index }) => {
      const text = this.text.slice(index, index + run.length);
      return run[0] === "1" ? element("span", { className: "drafted" }, [text]) : text;
    });
  }

  /** Nodes for the whole text: `build` makes those for each match of `pattern`, and the rest stays text. */
  replace(pattern, build) {
    const parts = [];
    let done = 0;
    for (const match of this.text.matchAll(pattern)) {
      parts.push(this.slice(done, match.index).nodes(), build(match));
      done = match.index + match[0].length;
    }
    return [...parts, this.slice(done).nodes()].flat();
  }
}
