"""Turns a regular expression, or the keywords that limit a string, into a Lark terminal.

llguidance's expressions have no anchors, word boundaries or look-ahead, but its terminals have "and" and "not". So a
pattern is read from right to left, and each such assertion becomes a condition on all the text that follows it.
"""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from llguidance import regex_to_lark

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.limits import MAX_TEXT_BYTES
from clover_serve.chat.grammar.rules import ANY, TEXT, literal
from clover_serve.chat.grammar.schemas import SchemaError
from clover_serve.chat.grammar.trials import NO_TEXT

_TOKEN = re.compile(
    r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]?|\((?:\?(?:[=!]|P?<\w+>|[a-zA-Z-]*:))?|.", re.DOTALL
)
_FLAGS = re.compile(r"\(\?[is]+\)")
_QUANTIFIERS = ("*", "+", "?", "{")
_STARTS, _ENDS, _LOOKS = ("^", r"\A"), ("$", r"\z", r"\Z"), ("(?=", "(?!")
_ASSERTIONS = {*_STARTS, *_ENDS, *_LOOKS, r"\b", r"\B"}
_MAX_NESTING = 8
_EMPTY, _WORD, _NOT_WORD = '""', "/[0-9A-Za-z_]/", "/[^0-9A-Za-z_]/"

_DATE = (
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_IN_URI = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_IN_PATH = rf"({_IN_URI}|[:@])"
_IN_EMAIL = r"[\w!#$%&'*+/=?^`{|}~-]"


def _hex_groups(least: int, most: int) -> str:
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if not most else groups if least else f"({groups})?"


_IPV6 = "|".join([_hex_groups(8, 8), *(f"{_hex_groups(n, n)}::{_hex_groups(0, 7 - n)}" for n in range(8))])
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"{_IN_EMAIL}+(\.{_IN_EMAIL}+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//(({_IN_URI}|:)*@)?({_IN_URI}*|\[({_IPV6})\])(:\d{{1,5}})?(/{_IN_PATH}*)*"
    rf"|/?({_IN_PATH}+(/{_IN_PATH}*)*)?)(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?",
}
"""The values of `format` that are enforced. llguidance has its own patterns for them, but only inside JSON's quotes."""


class _Rest(NamedTuple):
    """The terminal for the rest of a text, which depends on what came before it. None: nothing fits."""

    at_start: str | None
    after_word: str | None
    after_other: str | None


def whole_match(pattern: str) -> str:
    """A terminal for the texts that the pattern matches whole. Raises SchemaError."""
    return _terminal(pattern, _EMPTY)


def search(pattern: str) -> str:
    """A terminal for the texts that hold a match, as JSON Schema means its patterns. Raises SchemaError."""
    return _terminal(pattern, ANY)


def limited_text(limits: list[JsonObject]) -> str:
    """A terminal for the texts that meet these keywords of a string. Raises SchemaError."""
    terms = []
    for limit in limits:
        if "enum" in limit:
            terms.append(f"({' | '.join(literal(text) for text in limit['enum'] if isinstance(text, str))})")
        elif "pattern" in limit:
            terms.append(search(limit["pattern"]))
        elif "format" in limit:
            terms.append(_regex(FORMATS[limit["format"]]))
    least = max((limit.get("minLength", 0) for limit in limits), default=0)
    most = min((limit["maxLength"] for limit in limits if "maxLength" in limit), default=None)
    if most is not None and most < least:
        raise SchemaError(NO_TEXT)
    if least or most is not None or not terms:
        terms.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return " & ".join(terms)


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern.encode(errors='replace').decode(), 'dw')})/"


def _terminal(pattern: str, margin: str) -> str:
    """The pattern with `margin` on both sides."""
    flags = match[0] if (match := _FLAGS.match(pattern)) else ""
    tokens = _TOKEN.findall(pattern.removeprefix(flags))
    options = _options(tokens)  # which also keeps a stray bracket from closing a group of ours
    if _ASSERTIONS.isdisjoint(tokens):
        return _regex(pattern) if margin == _EMPTY else f"({margin} {_regex(pattern)} {margin})"
    sets_lines = any(re.fullmatch(r"\(\?[a-zA-Z-]*[mx].*", token) for token in tokens)
    if sets_lines or ("(", "?") in pairwise(tokens):
        raise SchemaError(
            "look-behind, and flags but for a leading (?i) or (?s), cannot stand beside an anchor"
        )
    rest = _before(options, _Rest(margin, margin, margin), flags, 0)
    if not (terminal := (rest if margin == _EMPTY else _after(margin, rest)).at_start):
        raise SchemaError(NO_TEXT)
    return f"({terminal})"


def _options(tokens: list[str]) -> list[list[list[str]]]:
    """The alternatives, each as a list of items. An item is a token or a whole group, with its quantifier."""
    options: list[list[list[str]]] = [[]]
    level = 0
    for token in tokens:
        if level or (token in _QUANTIFIERS and options[-1]):
            options[-1][-1].append(token)
        elif token == "|":
            options.append([])
        else:
            options[-1].append([token])
        if (level := level + token.startswith("(") - (token == ")")) < 0:
            break
    if level:
        raise SchemaError("its brackets do not pair up")
    return options


def _before(options: list[list[list[str]]], rest: _Rest, flags: str, depth: int) -> _Rest:
    """One of the alternatives, and then the rest."""
    ways = []
    for option in options:
        way = rest
        for is_plain, run in groupby(reversed(option), _ASSERTIONS.isdisjoint):
            if is_plain:
                text = "".join(token for item in reversed(list(run)) for token in item)
                way = _after(_regex(flags + text), way)
                continue
            for item in run:
                way = _asserted(item, way, flags, depth)
                if depth > _MAX_NESTING or sum(len(term or "") for term in way) > MAX_TEXT_BYTES:
                    raise SchemaError("it has too many anchors, word boundaries or look-aheads")
        ways.append(way)
    return _Rest(*(_either(*terms) for terms in zip(*ways, strict=True)))


def _asserted(item: list[str], rest: _Rest, flags: str, depth: int) -> _Rest:
    """An assertion, or a group that holds one, and then the rest."""
    first, word_first = item[0], f"{_WORD} {ANY}"
    if len(item) > 1 and (item[-1] != ")" or depth > _MAX_NESTING):
        raise SchemaError(
            "an anchor, word boundary or look-ahead cannot be repeated, optional or deeply nested"
        )
    if first in _STARTS:
        return _Rest(rest.at_start, None, None)
    if first in _ENDS:
        return _Rest(*(_EMPTY if term in (ANY, _EMPTY) else _both(term, _EMPTY) for term in rest))
    if first in (r"\b", r"\B"):
        needs_word = (first == r"\b", first != r"\b", first == r"\b")
        return _Rest(*map(_both, rest, [word_first] * 3, needs_word))
    if first in _LOOKS:
        ahead = _before(_options(item[1:-1]), _Rest(ANY, ANY, ANY), flags, depth + 1)
        return _Rest(*map(_both, rest, ahead, [first == "(?="] * 3))
    if first.endswith(":"):  # a group may set flags of its own
        flags += f"{first[:-1]})" if first != "(?:" else ""
    return _before(_options(item[1:-1]), rest, flags, depth + 1)


def _after(terminal: str, rest: _Rest) -> _Rest:
    """A plain terminal, and then the rest, which depends on how the terminal's text ends."""

    def then(last: str, following: str | None) -> str | None:
        return following and f"({terminal} & {last}) {following}"

    if len(set(rest)) == 1:
        return _Rest(*(term and f"{terminal} {term}" for term in rest))
    if rest.after_word == rest.after_other:
        not_empty = then(TEXT, rest.after_word)
    else:
        not_empty = _either(
            then(f"{ANY} {_WORD}", rest.after_word), then(f"{ANY} {_NOT_WORD}", rest.after_other)
        )
    return _Rest(*(_either(not_empty, then(_EMPTY, term)) for term in rest))


def _either(*terms: str | None) -> str | None:
    found = list(dict.fromkeys(filter(None, terms)))
    return f"({' | '.join(found)})" if len(found) > 1 else next(iter(found), None)


def _both(term: str | None, other: str | None, fits: bool = True) -> str | None:
    """The texts of `term` that fit `other`, or that do not."""
    if not (term and other):
        return None if fits else term
    return f"({term} & {other})" if fits else f"({term} & ~({other}))"
