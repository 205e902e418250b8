// Markdown's blocks, built straight into DOM nodes. It must make sense of text that is cut at any point.
import { codeBlock } from "./code.js";
import { element, table } from "./dom.js";
import { inline } from "./inline.js";
import { Source } from "./source.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const MATH = /^\s*(\$\$|\\\[|\\begin\{(?:align|equation|gather)\*?\})\s*$/;
const MATH_END = /\$\$|\\\]|\\end\{(?:align|equation|gather)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const TABLE_RULE = /^(?=[^|]*\|)(?=[^-]*-)[\s|:-]+$/;

const blank = (line) => !line.text.trim();
const indent = (line) => line.text.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indent(line)));

/** Shows a growing text. Blocks that can no longer change stay as they are, and so does a selection in them. */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #shown = 0;
  #settled = 0; // characters
  #open = []; // the nodes of the text after them

  show(source) {
    if (source.text.length === this.#shown) return;
    this.#shown = source.text.length;
    const lines = source.slice(this.#settled).split("\n");
    const found = blocks(lines, 0);
    for (const node of this.#open) node.remove();
    for (const { node } of found) this.node.append(node);
    // The last block may yet turn out to continue the one before it, as "2" does once it is "2. ".
    const open = found.slice(-2);
    this.#open = open.map(({ node }) => node);
    for (const line of lines.slice(0, open[0]?.start ?? 0)) this.#settled += line.text.length + 1;
  }
}

function blocks(lines, depth) {
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (blank(lines[start])) {
      start++;
      continue;
    }
    const read = (depth < MAX_DEPTH && readerFor(lines, start)) || paragraph;
    const [node, end] = read(lines, start, depth);
    found.push({ node, start });
    start = end;
  }
  return found;
}

/** A reader returns its block's node, and the index of the first line after it. */
function readerFor(lines, at) {
  const { text } = lines[at];
  if (FENCE.test(text)) return fenced;
  if (MATH.test(text)) return math;
  if (HEADING.test(text)) return heading;
  if (RULE.test(text)) return () => [element("hr"), at + 1];
  if (QUOTE.test(text)) return quote;
  if (ITEM.test(text)) return list;
  if (text.includes("|") && TABLE_RULE.test(lines[at + 1]?.text ?? "")) return grid;
  return null;
}

/** The index of the first line after `start` that does not belong. */
function extent(lines, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

const nested = (tag, lines, depth) => element(tag, {}, blocks(lines, depth + 1).map(({ node }) => node));

function paragraph(lines, start) {
  const end = extent(lines, start, (line, at) => !blank(line) && !readerFor(lines, at));
  return [element("p", {}, inline(Source.join(lines.slice(start, end)).trim())), end];
}

function fenced(lines, start) {
  const [, margin, fence, language] = FENCE.exec(lines[start].text);
  const closing = new RegExp(`^ {0,${margin.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = extent(lines, start, (line) => !closing.test(line.text));
  const code = Source.join(lines.slice(start + 1, end).map((line) => outdent(line, margin.length)));
  return [codeBlock(code, language), end + 1];
}

/** LaTeX is shown as it was written. Its lines may look like lists or tables. */
function math(lines, start) {
  const end = extent(lines, start, (line) => !MATH_END.test(line.text)) + 1;
  return [element("p", {}, Source.join(lines.slice(start, end)).nodes()), end];
}

function heading(lines, start) {
  const [prefix, hashes] = HEADING.exec(lines[start].text);
  const level = Math.min(hashes.length + 1, 6); // the page's title is the only h1
  return [element(`h${level}`, {}, inline(lines[start].slice(prefix.length))), start + 1];
}

function quote(lines, start, depth) {
  const end = extent(lines, start, (line) => QUOTE.test(line.text));
  const inner = lines.slice(start, end).map((line) => line.slice(QUOTE.exec(line.text)[0].length));
  return [nested("blockquote", inner, depth), end];
}

function list(lines, start, depth) {
  const [, margin, number] = ITEM.exec(lines[start].text);
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  while (start < lines.length) {
    const item = ITEM.exec(lines[start].text);
    if (!item || !item[2] !== !number || RULE.test(lines[start].text)) break;
    const width = item[0].length;
    const end = extent(lines, start, (line) => blank(line) || indent(line) > margin.length + 1);
    const rest = lines.slice(start + 1, end).map((line) => outdent(line, width));
    node.append(nested("li", [lines[start].slice(width), ...rest], depth));
    start = end;
  }
  return [node, start];
}

function grid(lines, start) {
  const end = extent(lines, start + 1, (line) => line.text.includes("|"));
  const [head, rule, ...rows] = lines.slice(start, end).map(cells);
  const sides = rule.map(({ text }) => (!text.endsWith(":") ? "" : text.startsWith(":") ? "center" : "right"));
  const row = (tag, row) => row.map((cell, n) => element(tag, { className: sides[n] ?? "" }, inline(cell)));
  return [table(row("th", head), rows.map((cells) => row("td", cells))), end];
}

function cells(line) {
  const parts = line.trim().split(/(?<!\\)\|/);
  return parts.slice(parts[0].text ? 0 : 1, parts.at(-1).text ? undefined : -1).map(unescaped);
}

const unescaped = (cell) => Source.join(cell.trim().split(/\\(?=\|)/), "");
