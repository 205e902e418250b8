"""Writes the grammar of a call's parameters from its tool's simplified schema.

Calls keep the layout that the model was trained on (see calls.py), so a string stays raw text, and only other values
are JSON. llguidance's own compiler of schemas therefore serves only for those values.
"""

import json
import re
from collections import defaultdict
from functools import cache

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.layout import END_FUNCTION, END_PARAMETER, PARAMETER
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.logic import KINDS, SchemaLogic, any_of, kinds_of
from clover_serve.chat.grammar.probes import compile_error, derives, json_grammar, walk_error
from clover_serve.chat.grammar.rules import UNTAGGED, LarkRules, literal
from clover_serve.chat.grammar.schemas import Schema, UnsatisfiableError
from clover_serve.chat.grammar.simplify import standalone
from clover_serve.chat.grammar.text_formats import regex_terminal
from clover_serve.chat.limits import MAX_PARAMETERS
from clover_serve.chat.scanner import MAX_NAME

ANY_PARAMETERS = f"({literal(END_FUNCTION)} | {literal(PARAMETER)} (KEY quoted to_next)* KEY quoted to_end)"

_CLOSING = literal(f"\n{END_PARAMETER}\n")
_ANY_TEXT = "raw"  # stands for a value that has no rule of its own
_UNNAMED = "<other>"  # stands for any parameter that the schema does not name
_MAX_CALL_CASES = 16
_MAX_VALUE_CASES = 1024
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\(\?:|.", re.DOTALL)

Case = list[JsonObject]
"""One way to fit a schema: the parts that must all hold, whose own combinators are already accounted for."""


class ParameterRules:
    """The writer of one tool's rules."""

    def __init__(self, rules: LarkRules, root: JsonObject, leniency: Leniency) -> None:
        self._rules, self._root, self._leniency = rules, root, leniency
        self._logic = SchemaLogic(root["$defs"])
        self._compile_error = cache(compile_error)
        self._schemas: dict[str, list[Schema]] = defaultdict(list)  # of each parameter, in each case
        self._readings: dict[str, set[str]] = defaultdict(
            set
        )  # and how the parser would have to read it there

    @property
    def enforced(self) -> JsonObject:
        """After `write`: the schema of each parameter by itself, from which the parser takes its type."""
        properties = {key: any_of(schemas) for key, schemas in self._schemas.items()}
        others = properties.get(_UNNAMED, True)
        return {"properties": properties, "additionalProperties": others, "$defs": self._root["$defs"]}

    def write(self) -> str:
        """The parameters and `</function>`. Raises SchemaError."""
        cases = self._cases([self._root], _MAX_CALL_CASES)
        if cases is None:
            self._leniency.loosen("anyOf", "#", f"it has over {_MAX_CALL_CASES} cases")
            return ANY_PARAMETERS
        calls = [call for case in cases if "object" in kinds_of(case) and (call := self._values(case))]
        if not calls:
            raise UnsatisfiableError("Unsatisfiable schema: no object fits it")
        if any("enum" in part for case, _ in calls for part in case):
            self._leniency.loosen("enum", "#", "a call's parameters cannot be listed whole")
        # Parameters come in any order, so the parser must read each before it knows the case.
        for key in [key for key, readings in self._readings.items() if len(readings) > 1]:
            self._leniency.loosen("anyOf", "#", f"{key!r:.80} is a string in only some of its cases")
            for _, values in calls:
                values |= {key: _ANY_TEXT} if key in values else {}
        return f"({' | '.join(dict.fromkeys(self._in_any_order(*call) for call in calls))})"

    def _cases(self, schemas: list[Schema], most: int) -> list[Case] | None:
        """The schemas with every `anyOf` multiplied out. None if that gives more than `most`."""
        cases: list[Case] = []
        waiting: list[tuple[list[Schema], frozenset[int]]] = [(schemas, frozenset())]
        for _ in range(8 * most):
            if not waiting or len(cases) > most:
                break
            self._leniency.check_time()
            chosen, decided = waiting.pop()
            parts = self._logic.conjuncts(chosen)
            if not kinds_of(parts):
                continue
            if choice := next((part for part in parts if "anyOf" in part and id(part) not in decided), None):
                waiting += [([*chosen, option], decided | {id(choice)}) for option in choice["anyOf"][::-1]]
            else:
                cases.append(parts)
        return None if waiting or len(cases) > most else cases

    def _values(self, case: Case) -> tuple[Case, dict[str, str]] | None:
        """The rule for each parameter's value, with the required ones first. None if no call fits."""
        required = _required(case)
        values = {}
        for key in dict.fromkeys([*required, *(key for part in case for key in part.get("properties", ()))]):
            value = self._value([schema for part in case for schema in self._demands(part, key)], key)
            if value and is_tag_name(key):
                values[key] = value
            elif key in required:
                if not value:
                    return None
                self._leniency.loosen("required", "#", f"the name {key!r:.80} cannot stand in a tag")
        return case, values

    def _demands(self, part: JsonObject, key: str) -> list[Schema]:
        """The schemas that one part holds a parameter to."""
        found: list[Schema] = [
            schema
            for pattern, schema in part.get("patternProperties", {}).items()
            if self._is_among(json_grammar({"type": "string", "pattern": pattern}), key)
        ]
        if key in part.get("properties", ()):
            found.insert(0, part["properties"][key])
        return found or [part.get("additionalProperties", True)]

    def _is_among(self, json_strings: str, text: str) -> bool:
        self._leniency.check_time()
        return derives(json_strings, json.dumps(text, ensure_ascii=False))

    def _in_any_order(self, case: Case, values: dict[str, str]) -> str:
        """Each parameter at most once, and `</function>` once the required ones are in.

        The rules carry a bit for each parameter that has been written. Those past the last bit may be repeated, and
        the parser keeps the first. A raw value ends only where the next tag begins, so its rule takes that tag too.
        """
        rules = self._rules
        needed = len(values.keys() & _required(case))
        if needed > MAX_PARAMETERS:
            self._leniency.loosen("required", "#", f"it has more than {MAX_PARAMETERS} parameters")
            needed = MAX_PARAMETERS
        more, enough = self._counts(case, len(values))
        if not values:
            return self._unnamed(case)
        if len(values) <= MAX_PARAMETERS:
            more.append(f"not(is_ones([0:{len(values)}]))")
        if needed:
            enough.append(f"is_ones([0:{needed}])")
        if_more, if_enough = _condition(more), _condition(enough)

        name = rules.new_name("p")
        rules.line(
            f"{name}::_: {literal(PARAMETER)} {name}key::_ {if_more} | {literal(END_FUNCTION)} {if_enough}"
        )
        rules.line(f"{name}raw::_: quoted to_next {name}key::_ {if_more} | quoted to_end {if_enough}")
        entries = []
        for bit, (key, value) in enumerate(values.items()):
            rest = f"{name}raw" if value == _ANY_TEXT else f"{value} {name}"
            state = f"set_bit({bit}) %if bit_clear({bit})" if bit < MAX_PARAMETERS else "_"
            entries.append(f"{literal(key + '>' + chr(10))} {rest}::{state}")
        rules.line(f"{name}key::_: {' | '.join(entries)}")
        return f"{name}::0x0"

    def _counts(self, case: Case, named: int) -> tuple[list[str], list[str]]:
        """The conditions that `maxProperties` puts on one more parameter, and `minProperties` on the end."""
        least = max(part.get("minProperties", 0) for part in case)
        most = min((part["maxProperties"] for part in case if "maxProperties" in part), default=None)
        required = len(_required(case))
        more, enough = [], []
        if least > required:
            if least > named or named > MAX_PARAMETERS:
                self._leniency.loosen("minProperties", "#", "only named parameters can be counted")
            else:
                enough.append(f"bit_count_ge(_, {least})")
        if most is not None and (most < named or not named):
            if required or not 0 < named <= MAX_PARAMETERS or most < least:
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
        if (cases := self._cases(schemas, _MAX_VALUE_CASES)) is None:
            self._leniency.loosen("anyOf", path, f"it has over {_MAX_VALUE_CASES} cases")
            return _ANY_TEXT
        kinds = {kind for case in cases for kind in _written_kinds(case)}
        texts = [self._texts(case, path) for case in cases if "string" in _written_kinds(case)]
        if None in texts:
            rule: str | None = _ANY_TEXT
        else:
            terms = [term for found in texts for term in found or ()]
            rule = self._either(self._json(schemas, kinds - {"string"}, cases, path), terms)
        if rule:
            self._schemas[key].append({"type": sorted(kinds), "allOf": schemas})
            reading = (
                "json" if "string" not in kinds else "text" if len(kinds) == 1 else f"{rule} {sorted(kinds)}"
            )
            self._readings[key].add(reading)
        return rule

    def _json(self, schemas: list[Schema], kinds: set[str], cases: list[Case], path: str) -> str | None:
        """The values of these kinds, which are written as JSON."""
        if not kinds:
            return None
        schema = standalone({"allOf": schemas}, self._root)
        if any("string" in kinds_of(case) for case in cases):
            schema["allOf"].append({"type": sorted(kinds)})
        if not (cause := self._compile_error(json_grammar(schema))):
            return f"{self._rules.json(schema)} {_CLOSING}"
        if "unsatisfiable" in cause.lower():
            return None
        self._leniency.loosen("the schema", path, cause)
        return _ANY_TEXT

    def _either(self, json_rule: str | None, texts: list[str]) -> str | None:
        if json_rule == _ANY_TEXT:
            return json_rule
        options = [json_rule] if json_rule else []
        if texts:
            options.append(self._rules.add(f"({' | '.join(texts)}) {_CLOSING}", lazy=True))
        return self._rules.add(" | ".join(options)) if options else None

    def _texts(self, case: Case, path: str) -> list[str] | None:
        """The terminals for the strings that fit. None if any text will do."""
        limits = [
            {keyword: part[keyword]}
            for part in case
            for keyword in ("enum", "pattern", "minLength", "maxLength")
            if keyword in part
        ]
        self._leniency.check_time()
        if not limits:
            return None
        grammar = json_grammar({"type": "string", "allOf": limits})
        if listings := [limit["enum"] for limit in limits if "enum" in limit]:
            texts = [text for text in listings[0] if isinstance(text, str) and END_PARAMETER not in text]
            if len(limits) > 1:
                texts = [text for text in texts if self._is_among(grammar, text)]
            return list(map(literal, texts))
        if "unsatisfiable" in (self._compile_error(grammar) or "").lower():
            return []
        least = max(limit.get("minLength", 0) for limit in limits)
        most = min((limit["maxLength"] for limit in limits if "maxLength" in limit), default="")
        terms = ["UNTAGGED"]
        for pattern in (limit["pattern"] for limit in limits if "pattern" in limit):
            if term := _search(_REGEX_TOKEN.findall(pattern)):
                terms.append(term)
            else:
                self._leniency.loosen("pattern", path, "it has an anchor in the middle")
        text = " & ".join([*terms, f"/(?s:.{{{least},{most}}})/"])
        trial = f"ANY: /(?s:.*)/\n{UNTAGGED}\nstart: T\nT: {text}"
        if len(terms) > 1 and walk_error(trial):
            self._leniency.loosen("pattern", path, "with the string's length, matching it takes too long")
            text = f"UNTAGGED & /(?s:.{{{least},{most}}})/"
        return [f"({text})"]


def is_tag_name(name: str) -> bool:
    return (
        bool(re.fullmatch(r"[^<>\n\ud800-\udfff]+", name)) and name == name.strip() and len(name) < MAX_NAME
    )


def _required(case: Case) -> list[str]:
    return list(dict.fromkeys(key for part in case for key in part.get("required", ())))


def _written_kinds(case: Case) -> set[str]:
    """The kinds of value that a parameter takes. Where no type is given, `properties` or `items` implies one."""
    kinds = kinds_of(case)
    implied = {
        kind for part in case for key, kind in (("properties", "object"), ("items", "array")) if key in part
    }
    return implied if implied and len(kinds) == len(KINDS) else kinds


def _condition(terms: list[str]) -> str:
    return f"%if and({', '.join(terms)})" if len(terms) > 1 else f"%if {terms[0]}" if terms else ""


def _search(tokens: list[str], starts: bool = False, ends: bool = False, depth: int = 0) -> str | None:
    """A terminal for the texts that hold a match. A pattern may match anywhere, while a terminal is matched whole."""
    options: list[list[str]] = [[]]
    level = 0
    for token in tokens:
        level += (token in ("(", "(?:")) - (token == ")")
        if level < 0 or depth > 8:  # as in `(a)(b)`, whose outer brackets are not a pair
            return None
        if token == "|" and not level:
            options.append([])
        else:
            options[-1].append(token)
    terms = []
    for option in options:
        first, last = option[:1] == ["^"], option[-1:] == ["$"]
        inner = option[first : len(option) - last]
        if "^" not in inner and "$" not in inner:
            before, after = "" if starts or first else "ANY ", "" if ends or last else " ANY"
            terms.append(before + regex_terminal("".join(inner)) + after)
        elif inner[0] in ("(", "(?:") and inner[-1] == ")":
            terms.append(_search(inner[1:-1], starts or first, ends or last, depth + 1) or "")
        else:
            return None
    return f"({' | '.join(terms)})" if all(terms) else None
