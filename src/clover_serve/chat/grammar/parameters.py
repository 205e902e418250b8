"""Writes the grammar of a call's parameters from its tool's simplified schema.

Calls keep the layout that the model was trained on (see chat/calls.py), so a string stays raw text, and only other
values are JSON.
"""

import re
from collections import defaultdict

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.cases import Case, CaseReader, bounds, limits_of, required
from clover_serve.chat.grammar.json_rules import JsonRules
from clover_serve.chat.grammar.layout import END_FUNCTION, END_PARAMETER, PARAMETER, VALUE_ENDS
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.limits import STATE_BITS
from clover_serve.chat.grammar.logic import KEYWORDS_OF, KINDS, any_of, kinds_of
from clover_serve.chat.grammar.patterns import limited_text
from clover_serve.chat.grammar.rules import ANY, LarkRules, literal
from clover_serve.chat.grammar.schemas import Schema, UnsatisfiableError
from clover_serve.chat.scanner import MAX_NAME

_TO_NEXT, _TO_END = map(literal, VALUE_ENDS)
RAW_VALUES = (
    r"KEY: /[^<>\s]{1,64}>\n/",
    f"RAW: {ANY} & ~({ANY} ({_TO_NEXT} | {_TO_END}) {ANY})",
    f"to_next[lazy]: RAW {_TO_NEXT}",
    f"to_end[lazy]: RAW {_TO_END}",
)
"""The rules for values that may be any text. They are used with `quoted`: such text up to its last control token."""

ANY_PARAMETERS = f"({literal(END_FUNCTION)} | {literal(PARAMETER)} (KEY quoted to_next)* KEY quoted to_end)"

_CLOSING = literal(f"\n{END_PARAMETER}\n")
_ANY_TEXT = "raw"  # stands for a value that has no rule of its own
_UNNAMED = "<other>"  # stands for any parameter that the schema does not name
_MAX_CALL_CASES = 16
_MAX_VALUE_CASES = 1024


def _untagged() -> str:
    """Text without `</parameter>`. With `~`, each mask would cost in proportion to a `maxLength` beside it."""
    after_bracket = ""
    for character in END_PARAMETER[:0:-1]:
        character = character.replace("/", r"\/")
        going_on = f"|{character}{after_bracket}" if after_bracket else ""
        after_bracket = f"([^<{character}][^<]*{going_on})?"
    return f"/[^<]*(<{after_bracket})*/"


_UNTAGGED = _untagged()


class ParameterRules:
    """The writer of one tool's rules."""

    def __init__(self, rules: LarkRules, root: JsonObject, leniency: Leniency) -> None:
        self._rules, self._root, self._leniency = rules, root, leniency
        self._reader = CaseReader(root["$defs"], leniency)
        self._json = JsonRules(rules, self._reader)
        # For each parameter: its schema in each case, and how the parser would have to read it there.
        self._schemas: dict[str, list[Schema]] = defaultdict(list)
        self._readings: dict[str, set[str]] = defaultdict(set)

    @property
    def enforced(self) -> JsonObject:
        """After `write`: the schema of each parameter by itself, from which the parser takes its type."""
        properties = {key: any_of(schemas) for key, schemas in self._schemas.items()}
        others = properties.get(_UNNAMED, True)
        return {"properties": properties, "additionalProperties": others, "$defs": self._root["$defs"]}

    def write(self) -> str:
        """The parameters and `</function>`. Raises SchemaError."""
        if (cases := self._reader.cases([self._root], _MAX_CALL_CASES, "#")) is None:
            return ANY_PARAMETERS
        calls = [call for case in cases if "object" in kinds_of(case) and (call := self._values(case))]
        if not calls:
            raise UnsatisfiableError("no object fits it")
        # Parameters come in any order, so the parser must read each before it knows the case.
        for key in [key for key, readings in self._readings.items() if len(readings) > 1]:
            self._leniency.loosen("anyOf", "#", f"{key!r:.80} is a string in only some of its cases")
            for _, values in calls:
                values |= {key: _ANY_TEXT} if key in values else {}
        return f"({' | '.join(dict.fromkeys(self._in_any_order(*call) for call in calls))})"

    def _values(self, case: Case) -> tuple[Case, dict[str, str]] | None:
        """The rule for each parameter's value, with the required ones first. None if no call fits."""
        needed, named = required(case), self._reader.named(case, "#")
        values = {}
        for key in dict.fromkeys([*needed, *named]):
            value = self._value(named[key], key)
            if value and is_tag_name(key):
                values[key] = value
            elif key in needed:
                if not value:
                    return None
                self._leniency.loosen("required", "#", f"the name {key!r:.80} cannot stand in a tag")
        return case, values

    def _in_any_order(self, case: Case, values: dict[str, str]) -> str:
        """Each parameter at most once, and `</function>` once the required ones are in.

        The rules carry a bit for each parameter that has been written. Those past the last bit may be repeated, and
        the parser keeps the first. A raw value ends only where the next tag begins, so its rule takes that tag too.
        """
        needed = len(values.keys() & required(case))
        if needed > STATE_BITS:
            self._leniency.loosen("required", "#", f"it has more than {STATE_BITS} parameters")
            needed = STATE_BITS
        more, enough = self._counts(case, len(values))
        if not values:
            return self._unnamed(case)
        if len(values) <= STATE_BITS:
            more.append(f"not(is_ones([0:{len(values)}]))")
        if needed:
            enough.append(f"is_ones([0:{needed}])")
        if_more, if_enough = _condition(more), _condition(enough)

        name = self._rules.new_name("p")
        entries = []
        for bit, (key, value) in enumerate(values.items()):
            rest = f"{name}raw" if value == _ANY_TEXT else f"{value} {name}"
            state = f"set_bit({bit}) %if bit_clear({bit})" if bit < STATE_BITS else "_"
            entries.append(f"{literal(key + '>' + chr(10))} {rest}::{state}")
        self._rules.define(
            f"{name}::_: {literal(PARAMETER)} {name}key::_ {if_more} | {literal(END_FUNCTION)} {if_enough}",
            f"{name}raw::_: quoted to_next {name}key::_ {if_more} | quoted to_end {if_enough}",
            f"{name}key::_: {' | '.join(entries)}",
        )
        return f"{name}::0x0"

    def _counts(self, case: Case, named: int) -> tuple[list[str], list[str]]:
        """The conditions that `maxProperties` puts on one more parameter, and `minProperties` on the end."""
        (least, most), needed = bounds(case, "Properties"), len(required(case))
        more, enough = [], []
        if least > needed:
            if least > named or named > STATE_BITS:
                self._leniency.loosen("minProperties", "#", "only named parameters can be counted")
            else:
                enough.append(f"bit_count_ge(_, {least})")
        if most is not None and (most < named or not named):
            if needed or not 0 < named <= STATE_BITS or most < least:
                self._leniency.loosen("maxProperties", "#", "it cannot be combined with the other parameters")
            else:
                more.append(f"bit_count_lt(_, {most})")
        return more, enough

    def _unnamed(self, case: Case) -> str:
        """A tool that names no parameters takes none, unless it says what other ones hold, as a record does."""
        others = [part["additionalProperties"] for part in case if "additionalProperties" in part]
        is_plain = not any(part.get("properties") or "patternProperties" in part for part in case)
        if not (others and is_plain and (value := self._value(others, _UNNAMED))):
            return literal(END_FUNCTION)
        if value == _ANY_TEXT:
            return ANY_PARAMETERS
        return self._rules.add(f"({literal(PARAMETER)} KEY {value})* {literal(END_FUNCTION)}")

    def _value(self, schemas: list[Schema], key: str) -> str | None:
        """A value and its closing tag. None if no value fits."""
        path = f"#/properties/{key}"
        if (cases := self._reader.cases(schemas, _MAX_VALUE_CASES, path)) is None:
            return _ANY_TEXT
        kinds = {kind for case in cases for kind in _written_kinds(case)}
        keywords = ("enum", *KEYWORDS_OF["string"])
        strings = [limits_of(case, keywords) for case in cases if "string" in _written_kinds(case)]
        if [] in strings:
            rule: str | None = _ANY_TEXT
            if (
                self._leniency.strict
            ):  # the parser holds the other kinds to their keywords, so none may be lost
                self._json.value(schemas, path, kinds - {"string"})
        else:
            options = [self._text(strings, path)]
            if value := self._json.value(schemas, path, kinds - {"string"}):
                options.append(f"{value} {_CLOSING}")
            rule = self._rules.add(" | ".join(filter(None, options))) if any(options) else None
        if rule:
            self._schemas[key].append({"type": sorted(kinds), "allOf": schemas})
            is_plain = "string" not in kinds or len(kinds) == 1
            self._readings[key].add(str("string" in kinds) if is_plain else f"{rule} {sorted(kinds)}")
        return rule

    def _text(self, strings: list[list[JsonObject]], path: str) -> str | None:
        """Raw text that meets one of these lists of keywords, and its closing tag."""
        self._rules.has_patterns |= any("pattern" in limit for limits in strings for limit in limits)
        texts = [self._reader.enforceable(limits, _untagged_text, path) for limits in strings]
        if not any(texts):
            return None
        return self._rules.add(f"({' | '.join(filter(None, texts))}) {_CLOSING}", lazy=True)


def is_tag_name(name: str) -> bool:
    return (
        bool(re.fullmatch(r"[^<>\n\ud800-\udfff]+", name)) and name == name.strip() and len(name) < MAX_NAME
    )


def _untagged_text(limits: list[JsonObject]) -> str:
    return f"{_UNTAGGED} & {limited_text(limits)}"


def _written_kinds(case: Case) -> set[str]:
    """The kinds of value that a parameter takes. Where no type is given, `properties` or `items` implies one."""
    kinds = kinds_of(case)
    implied = {
        kind for part in case for key, kind in (("properties", "object"), ("items", "array")) if key in part
    }
    return implied if implied and len(kinds) == len(KINDS) else kinds


def _condition(terms: list[str]) -> str:
    return f"%if and({', '.join(terms)})" if len(terms) > 1 else f"%if {terms[0]}" if terms else ""
