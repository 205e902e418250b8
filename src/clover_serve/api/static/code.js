// A fenced block, coloured by the few rules that most languages share.
import { copyButton, element } from "./dom.js";

const HASH_COMMENTS = /^(py|python|sh|bash|zsh|shell|ruby|rb|yaml|yml|toml|r|perl|dockerfile|makefile)$/;
const SLASH_COMMENTS = /^(c|h|cpp|c\+\+|cs|csharp|go|java|javascript|jsx?|typescript|tsx?|json|kotlin|metal|php|rust|rs|scala|swift|zig)$/;
const KEYWORDS = `as async await break case catch class const continue def default defer do done elif else end enum
  except export extends false False fi finally fn for from func function if impl import in interface lambda let match
  mut new nil None not null package private pub public raise return static struct switch then throw trait true True
  try use var void while with yield`.split(/\s+/);

const grammar = (comment) =>
  new RegExp(
    [
      `(?<comment>${comment.source})`,
      /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,500}"|'(?:\\.|[^'\\\n]){0,500}')/.source,
      /(?<number>\b\d[\w.]*)/.source,
      `(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`,
    ].join("|"),
    "g",
  );
const GRAMMARS = [
  [HASH_COMMENTS, grammar(/(?<!\S)#.*/)],
  [SLASH_COMMENTS, grammar(/\/\/.*|\/\*[^]*?(?:\*\/|$)/)],
];

export function codeBlock(source, language) {
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [language]), copyButton(source.text)]),
    element("pre", { tabIndex: 0 }, [element("code", {}, coloured(source, language.toLowerCase()))]),
  ]);
}

function coloured(source, language) {
  const [, pattern] = GRAMMARS.find(([names]) => names.test(language)) ?? [];
  if (!pattern) return source.nodes();
  return source.replace(pattern, ({ 0: text, index, groups }) => {
    const className = Object.keys(groups).find((name) => groups[name]);
    return element("span", { className }, source.slice(index, index + text.length).nodes());
  });
}
