// Markdown within a paragraph. HTML is ordinary text here.
import { element } from "./dom.js";

const MAX_DEPTH = 6;
// Every span has a greatest length, so that a reply full of unclosed marks cannot stall the page.
const INLINE = new RegExp(
  [
    // Backslashes are far more often paths and LaTeX than escapes, so all stay but those of \*this\*.
    /(?<!\S)\\(?<starred>\*[^\\*]{1,200})\\\*/,
    /(?<math>\\\([^]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\]|\$\$[^]{1,1000}?\$\$|\$(?!\s)[^$`\n]{1,300}(?<!\s)\$(?!\w))/,
    /(?<escaped>\\[*_~[`\\])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/(?:[^\s<>()`*]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,:;!?'"]))/,
    /\*\*\*(?![\s*])(?<both>[^*]{1,1000})(?<!\s)\*\*\*/,
    /\*\*(?!\s)(?<strong>[^]{1,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?![\s*])(?<em>[^]{1,1000}?)(?<![\s*])\*(?![\w*])/,
    /(?<!\w)_(?![\s_])(?<underscored>[^_]{1,1000})(?<!\s)_(?!\w)/,
    /~~(?!\s)(?<del>[^]{1,1000}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gd",
);

export function inline(source, depth = 0) {
  if (depth > MAX_DEPTH) return source.nodes();
  return source.replace(INLINE, (match) => {
    const { starred, math, escaped, code, label, target, address, both, strong, em, del } = match.groups;
    const part = (name) => source.slice(...match.indices.groups[name]);
    const within = (tag, name) => element(tag, {}, inline(part(name), depth + 1));
    if (starred) return [...part("starred").nodes(), "*"];
    if (math || escaped) return source.slice(...match.indices[0]).nodes();
    if (code) return element("code", {}, part("code").nodes());
    if (address) return link(address, part("address").nodes());
    // An image is shown as a link: loading it would tell another site what the model wrote in its address.
    if (label) return link(target, inline(part("label"), depth + 1)) ?? source.slice(...match.indices[0]).nodes();
    if (both) return element("em", {}, [within("strong", "both")]);
    if (strong) return within("strong", "strong");
    if (del) return within("del", "del");
    return within("em", em ? "em" : "underscored");
  });
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
