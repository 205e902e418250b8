"""Turns a list of choices, a regular expression or a client's grammar into a Lark grammar of its own."""

import json
import re
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from clover_serve.chat.formats import ChoiceFormat, RegexFormat, TextFormat
from clover_serve.chat.grammar.json_rules import json_grammar
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.limits import MAX_RULES, MAX_TEXT_BYTES
from clover_serve.chat.grammar.patterns import whole_match
from clover_serve.chat.grammar.probes import grammar_error
from clover_serve.chat.grammar.rules import literal
from clover_serve.chat.grammar.schemas import SchemaError
from clover_serve.chat.grammar.simplify import simplified

_TRIAL_BYTES = 2048  # of the random texts that a grammar is tried on
_GBNF_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\r\n]*) | (?P<rule>[\w-]+)\s*::= | (?P<name>[\w-]+) | "(?P<literal>(?:\\.|[^"\\])*+)"
    | \[(?P<set>(?:\\.|[^\]\\])*+)\] | (?P<operator>[|()*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<any>\.)""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_GBNF_RANGE = re.compile(f"({_GBNF_CHARACTER.pattern})(?:-({_GBNF_CHARACTER.pattern}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:)", re.MULTILINE)
_LARK_TOKEN = re.compile(
    r"""(?://|#)[^\n]*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])*+/?|%json\s*|::|\w++(?:\s*+=)?|.""", re.DOTALL
)


@lru_cache(maxsize=16)  # an agent sends its custom tools with every request
def text_grammar(text_format: TextFormat) -> str:
    """Raises SchemaError if it does not compile, is too slow to match, or leads only to dead ends."""
    if isinstance(text_format, ChoiceFormat):
        _check_size("".join(text_format.choices))
        grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, text_format.choices))}"
    elif isinstance(text_format, RegexFormat):
        _check_size(text_format.pattern)
        grammar = f"start: MATCH\nMATCH: {whole_match(text_format.pattern)}"
    else:
        _check_size(text := text_format.text.removeprefix("\ufeff"))
        grammar = _checked_lark(text if _LARK_START.search(text) else _from_gbnf(text))
    if cause := grammar_error(grammar, _TRIAL_BYTES):
        raise SchemaError(cause)
    return grammar


def _check_size(text: str) -> None:
    if len(text) > MAX_TEXT_BYTES:
        raise SchemaError(f"it is over {MAX_TEXT_BYTES // 1024} KiB")


def _checked_lark(text: str) -> str:
    """The grammar with its `%json` schemas written out, unless llguidance cannot be trusted with it."""
    pieces, at, rules, leniency = [], 0, 0, Leniency(strict=True)
    while token := _LARK_TOKEN.match(text, at):
        piece, at = token[0], token.end()
        if piece.startswith("%json"):
            try:
                schema, at = json.JSONDecoder().raw_decode(text, at)
                root = simplified({} if schema is True else {**schema}, leniency)
                piece = f"%lark {{\n{json_grammar(root, leniency)}\n}}"
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise SchemaError("what follows %json is not a schema") from error
        elif piece.rstrip("= \t\n") in ("max_tokens", "stop") and piece.endswith("="):
            raise SchemaError(f"{piece} is not supported, as drafts could not be taken back")
        elif piece == "::":  # llguidance follows a left-recursive one through all its values, with no limit
            raise SchemaError("rules with parameters (::) are not supported")
        elif piece in (":", "(", "[") and (rules := rules + 1) > MAX_RULES:
            raise SchemaError(f"it has more than {MAX_RULES} rules and groups")
        pieces.append(piece)
    return "".join(pieces).encode(errors="replace").decode()


def _from_gbnf(text: str) -> str:
    """llama.cpp matches character by character, while Lark's lexer takes the longest terminal and never backs up.

    The two agree if the whole grammar is one terminal, which is also fast. A recursive grammar cannot be, so each of
    its characters becomes one.
    """
    rules: dict[str, list[tuple[str, str]]] = {}
    body, at = None, 0
    while at < len(text):
        token = _GBNF_TOKEN.match(text, at)
        if not (token and (kind := token.lastgroup)) or (body is None and kind not in ("skip", "rule")):
            raise SchemaError(
                f"it is not GBNF from {text[at : at + 30]!r} on, and has no start rule for Lark"
            )
        if kind == "rule":
            body = rules[token[kind]] = []
        elif kind != "skip" and body is not None:
            body.append((kind, token[kind]))
        at = token.end()
    for rule, tokens in rules.items():
        if tokens.count(("operator", "(")) != tokens.count(("operator", ")")):
            raise SchemaError(f"the brackets in the rule {rule:.80} do not pair up")
    uses = {rule: {name for kind, name in body if kind == "name"} for rule, body in rules.items()}
    if undefined := {"root"}.union(*uses.values()) - rules.keys():
        raise SchemaError(f"the rule {min(undefined):.80} is not defined")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "R"
    except CycleError:
        prefix = "r"
    names = {rule: f"{prefix}{index}" for index, rule in enumerate(rules)}
    lines = [f"{names[rule]}: {_lark_body(body, names)}" for rule, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _lark_body(body: list[tuple[str, str]], names: dict[str, str]) -> str:
    pieces: list[str] = []
    for index, (kind, text) in enumerate([*body, ("operator", "|")]):
        if kind == "operator":
            if text in "|)" and (not pieces or pieces[-1] in "|("):
                pieces.append('""')
            pieces.append("".join(text.split()))
        elif kind == "literal":
            characters = [f"/{_escaped(character)}/" for character in _GBNF_CHARACTER.findall(text)] or ['""']
            following_kind, following = body[index + 1] if index + 1 < len(body) else ("", "")
            is_repeated = following_kind == "operator" and following not in "|()"
            pieces += ["(", *characters, ")"] if is_repeated and len(characters) > 1 else characters
        elif kind == "set":
            pieces.append(_lark_set(text))
        else:
            pieces.append(names[text] if kind == "name" else "/(?s:.)/")
    return " ".join(pieces[:-1])


def _lark_set(text: str) -> str:
    ranges = _GBNF_RANGE.findall(text.removeprefix("^"))
    members = "".join("-".join(map(_escaped, filter(None, ends))) for ends in ranges)
    return f"/[{'^' if text.startswith('^') else ''}{members}]/"


def _escaped(character: str) -> str:
    """One of GBNF's characters or escapes, as a regular expression spells it anywhere."""
    if len(character) > 2:
        return rf"\x{{{character[2:]}}}"
    return rf"\x{{{ord(_ESCAPES.get(character[1:], character[-1])):x}}}"
