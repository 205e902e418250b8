"""Markdown for the chat page, as a list of marks from which it builds nodes. Nothing here is ever HTML.

A mark is text, or the start of an element (its tag and properties), or None for that element's end.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import anyio
import anyio.to_process
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from clover_serve.util.errors import RequestError

Mark = str | dict[str, Any] | None

MAX_CHARACTERS = 2**20
MAX_SECONDS = 10
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# What models write and CommonMark would spoil: LaTeX, the backslashes of paths, 2*3*4 and __init__.
_VERBATIM = re.compile(
    r"\\\(.{1,1000}?\\\)|\\\[.{1,1000}?\\\]|\$\$.{1,1000}?\$\$|\$(?!\s)[^$`\n]{1,300}(?<!\s)\$(?!\w)"
    r"|\\[^*_`|#\n]|(?<=\w)\\[*_](?=[\w.])|(?<=_)\\_"
    r"|(?<=[a-zA-Z0-9])\*(?=[a-zA-Z0-9(])|__[a-z_]{1,40}__",
    re.DOTALL,
)
_FORMULA_START = re.compile(r"(\$\$|\\\[|\\begin\{(align|equation|gather)\*?\})\s*")
_FORMULA_END = re.compile(r"\$\$|\\\]|\\end\{(align|equation|gather)")
_COLOURS = {
    kinds.Comment.Preproc: "keyword",
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Builtin: "name",
    kinds.Name.Attribute: "name",
    kinds.Generic.Inserted: "inserted",
    kinds.Generic.Deleted: "deleted",
}


async def render(text: str) -> list[dict[str, Any]]:
    """The text's blocks. A worker process makes them, since the engine's thread needs this interpreter."""
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The text is over {MAX_CHARACTERS:,} characters.", param="text")
    os.environ["PYTHONSAFEPATH"] = "1"  # or the worker would import modules from the current folder
    with anyio.move_on_after(MAX_SECONDS):
        return await anyio.to_process.run_sync(blocks, text, cancellable=True)
    raise RequestError(f"The text took over {MAX_SECONDS} s to render.", param="text")


def blocks(text: str) -> list[dict[str, Any]]:
    """For each outermost block, the line on which it starts, and its marks."""
    found: list[dict[str, Any]] = []
    for token in _PARSER.parse(text):
        if token.level == 0 and token.map:
            found.append({"line": token.map[0], "marks": []})
        found[-1]["marks"] += _marks([token])
    return found


def _marks(tokens: Sequence[Token]) -> Iterator[Mark]:
    for token in tokens:
        match token.type:
            case "inline":
                yield from _marks(token.children or ())
            case "fence" | "code_block":
                language = next(iter(token.info.split()), "")
                yield {"tag": "pre", "language": language}
                yield from _coloured(token.content.removesuffix("\n"), language)
                yield None
            case "image":  # as a link: loading it would tell another site what the model wrote in its address
                yield from (
                    {"tag": "a", "href": token.attrs["src"]},
                    token.content or str(token.attrs["src"]),
                    None,
                )
            case "code_inline" | "formula" | "hr":
                yield from ({"tag": token.tag}, token.content, None)
            case "softbreak" | "hardbreak":
                yield "\n"
            case _ if token.nesting:
                yield {"tag": token.tag, **token.attrs} if token.nesting > 0 else None
            case _:
                yield token.content


def _coloured(code: str, language: str) -> Iterator[Mark]:
    pieces = [(kinds.Text, code)]
    with suppress(ClassNotFound):
        lexed = list(get_lexer_by_name(language, stripnl=False, startinline=True).get_tokens(code + "\n"))
        if "".join(text for _, text in lexed) == code + "\n":  # a few lexers drop what they cannot read
            pieces = [*lexed[:-1], (lexed[-1][0], lexed[-1][1][:-1])]
    for colour, run in groupby(pieces, lambda piece: _colour(piece[0])):
        text = "".join(text for _, text in run)
        yield from ({"tag": "span", "class": colour}, text, None) if colour else (text,)


def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kinds.is_token_subtype(kind, family)), None)


def _verbatim(state: StateInline, silent: bool) -> bool:
    if not (match := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _formula(state: StateBlock, start: int, limit: int, silent: bool) -> bool:
    """LaTeX on lines of its own stays as it was written, though its lines may look like lists or tables."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    if not _FORMULA_START.fullmatch(line(start)):
        return False
    if not silent:
        state.line = next((at + 1 for at in range(start + 1, limit) if _FORMULA_END.search(line(at))), limit)
        token = state.push("formula", "p", 0)
        token.content = state.getLines(start, state.line, state.blkIndent, False)
        token.map = [start, state.line]
    return True


class _Parser(MarkdownIt):
    """GitHub's Markdown, in which HTML is text and a link leads only to the web or to mail."""

    def __init__(self) -> None:
        super().__init__("gfm-like", {"html": False})
        self.disable("reference")  # a later line could change an earlier block, which the page keeps
        self.inline.ruler.before("escape", "verbatim", _verbatim)
        self.block.ruler.before("table", "formula", _formula, {"alt": ["paragraph"]})
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is no address

    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


_PARSER = _Parser()
