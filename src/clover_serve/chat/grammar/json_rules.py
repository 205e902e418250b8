"""Writes the grammar of a JSON value from its simplified schema.

llguidance has a compiler of schemas, but that fixes the order of keys: once the model has written a later key, an
earlier optional one is lost. So arrays and objects are written here, and it compiles only strings and numbers.
"""

import json
from collections.abc import Collection
from functools import partial

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.cases import Case, CaseReader, bounds, demands, limits_of, required
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.limits import MAX_LEVELS, STATE_BITS
from clover_serve.chat.grammar.logic import KEYWORDS_OF, KINDS, kinds_of
from clover_serve.chat.grammar.patterns import limited_text
from clover_serve.chat.grammar.rules import LarkRules, literal, scalar_rule
from clover_serve.chat.grammar.schemas import Schema, UnsatisfiableError
from clover_serve.chat.grammar.trials import NO_TEXT

_PUNCTUATION = (
    # Room to indent, but not for a model that has lost its way to write spaces until the limit.
    r"SPACE: / |\n[ \t]{0,40}/",
    'OPEN_OBJECT: "{" SPACE?',
    'CLOSE_OBJECT: SPACE? "}"',
    'OPEN_ARRAY: "[" SPACE?',
    'CLOSE_ARRAY: SPACE? "]"',
    'COMMA: "," SPACE?',
    'COLON: ":" " "?',
)
_UNESCAPED = r'/[^"\\\x00-\x1F\x7F]*/'
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\(["\\bfnrt]|u00[01][0-9a-fA-F]))*"/'
_MAX_CASES = 1024
_MAX_KEY_SETS = 64


def json_rule(rules: LarkRules, root: JsonObject, leniency: Leniency) -> str:
    """The rule for the values that fit a simplified schema. Raises SchemaError."""
    if not (rule := JsonRules(rules, CaseReader(root["$defs"], leniency)).value([root], "#")):
        raise UnsatisfiableError("no value fits it")
    return rule


def json_grammar(root: JsonObject, leniency: Leniency) -> str:
    """The same, as a grammar of its own."""
    rules = LarkRules()
    return rules.grammar(json_rule(rules, root, leniency))


class JsonRules:
    """The writer of one schema's rules. Each method returns a rule's body or name, or None if no value fits."""

    def __init__(self, rules: LarkRules, reader: CaseReader) -> None:
        self._rules, self._reader = rules, reader
        # By the parts that a value must fit, which are kept so that their ids stay theirs.
        self._values: dict[tuple[frozenset[int], frozenset[str]], tuple[str | None, Case]] = {}
        self._depth = 0
        rules.define(*_PUNCTUATION)

    def value(self, schemas: list[Schema], path: str, kinds: Collection[str] = KINDS) -> str | None:
        """A value of one of these kinds that fits all the schemas."""
        parts = [part for part in self._reader.conjuncts(schemas) if part.keys() - {"$ref", "allOf"}]
        key = frozenset(map(id, parts)), frozenset(kinds)
        if key in self._values:
            return self._values[key][0]
        if self._depth >= MAX_LEVELS and parts:
            self._reader.leniency.loosen("$ref", path, f"it leads more than {MAX_LEVELS} levels deep")
            return self.value([], path, kinds)
        known, name = len(self._values), self._rules.new_name("v")
        self._values[key] = name, parts  # for a schema that holds itself
        self._depth += 1
        cases = self._reader.cases(schemas, _MAX_CASES, path)
        options = [
            self._of_kind(kind, case, path)
            for case in ([[]] if cases is None else cases)
            for kind in sorted(kinds_of(case).intersection(kinds))
        ]
        self._depth -= 1
        if any(options):
            self._rules.define(f"{name}: {' | '.join(dict.fromkeys(filter(None, options)))}")
            return name
        while len(self._values) > known:  # those written since may have counted on this one
            self._values.popitem()
        self._values[key] = None, parts
        return None

    def _of_kind(self, kind: str, case: Case, path: str) -> str | None:
        if kind == "object":
            return self._object(case, path)
        if kind == "array":
            return self._array(case, path)
        limits = limits_of(case, ("type", "enum", *KEYWORDS_OF.get(kind, ())))
        limits = [limit for limit in limits if kind not in limit.get("type", ())]
        if any("pattern" in limit for limit in limits):
            self._rules.has_patterns = True
            if self._needs_no_escapes(limits):
                return self._rules.add(f'"\\"" ({limited_text(limits)}) "\\""', terminal=True)
        body = self._reader.enforceable(limits, partial(_scalar, kind), path)
        return body and self._rules.add(body)

    def _needs_no_escapes(self, limits: list[JsonObject]) -> bool:
        """Whether a string that llguidance cannot compile, as with a look-ahead, is the same in JSON and as text."""
        reader = self._reader
        return (
            reader.limits_error(limits, partial(_scalar, "string")) not in (None, NO_TEXT)
            and not reader.limits_error(limits, limited_text)
            and reader.error(f"{limited_text(limits)} & ~{_UNESCAPED}", walk=False) == NO_TEXT
        )

    def _array(self, case: Case, path: str) -> str | None:
        least, most = bounds(case, "Items")
        # The first items each have a rule of their own, and all the others share one.
        listed = max((len(part.get("prefixItems", ())) for part in case), default=0)
        items: list[str] = []
        while len(items) <= listed and len(items) != most:
            schemas = [_item(part, len(items)) for part in case]
            if not (item := self.value(schemas, f"{path}/items")):
                most = len(items)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        options = [" COMMA ".join(items[:count]) for count in range(least, len(items))]
        longest = " COMMA ".join(items) + _more(items, least, most)
        return " | ".join(f"OPEN_ARRAY {option} CLOSE_ARRAY" for option in [*options, longest])

    def _object(self, case: Case, path: str) -> str | None:
        needed, (least, most) = set(required(case)), bounds(case, "Properties")
        named = self._reader.named(case, path)
        members = {}
        for key, schemas in named.items():
            if value := self.value(schemas, f"{path}/properties/{key}"):
                members[key] = f"{_key(key)} COLON {value}"
            elif key in needed:
                return None
        # The model is not shown the schema. Free to choose its keys, it would write `years` where `age` was wanted.
        is_open = (
            least > len(members)
            or not any(members.keys() & part.get("properties", {}).keys() for part in case)
            or any("patternProperties" in part or part.get("additionalProperties", False) for part in case)
        )
        other = self._unnamed(case, list(named), path) if is_open else None
        if not other:
            most = len(members) if most is None else min(most, len(members))
        if most is not None and most < max(least, len(needed)):
            return None
        empty = ["OPEN_OBJECT CLOSE_OBJECT"] if not (least or needed) else []
        if most == 0:
            return empty[0]
        if members:
            body = self._members(members, needed, other, least, most)
        else:
            body = f"{other}{_more([str(other)], least, most)} CLOSE_OBJECT"
        return " | ".join([f"OPEN_OBJECT {body}", *empty])

    def _members(
        self, members: dict[str, str], needed: set[str], other: str | None, least: int, most: int | None
    ) -> str:
        """An object's members and its closing brace.

        Required keys keep the schema's order. An optional one may come at any time after the required ones that
        precede it. The rules' state counts the required keys written, then counts the others, and then has a bit for
        each optional key. Keys past the last bit may be repeated.
        """
        name, total = self._rules.new_name("o"), len(needed)
        first_bit = (width := total.bit_length() or 1) + max(least, most or 1).bit_length()
        written, extras = f"[0:{width}]", f"[{width}:{first_bit}]"
        has_room = f"ge({extras}, 0)" if most is None else f"lt({extras}, {most - total})"
        in_order: list[str] = []
        optional: list[str] = []
        for key, member in members.items():
            place, bit = len(in_order), first_bit + len(optional)
            if key in needed:
                in_order.append(f"{member} {name}::incr({written}) %if eq({written}, {place})")
            elif bit < STATE_BITS:
                optional.append(
                    f"{member} {name}::set_bit({bit}) %if and(bit_clear({bit}), ge({written}, {place}))"
                )
            else:
                optional.append(f"{member} {name}::_ %if ge({written}, {place})")
        if other:
            optional.append(f"{other} {name}::_ %if eq({written}, {total})")
        if optional:
            self._rules.define(f"{name}extra::_: {' | '.join(optional)}")
            in_order.append(f"{name}extra::incr({extras}) %if {has_room}")
        self._rules.define(
            f"{name}::_: COMMA {name}key::_ %if or(lt({written}, {total}), {has_room})"
            f" | CLOSE_OBJECT %if and(eq({written}, {total}), ge({extras}, {max(least - total, 0)}))",
            f"{name}key::_: {' | '.join(in_order)}",
        )
        return f"{name}key::0x0"

    def _unnamed(self, case: Case, named: list[str], path: str) -> str | None:
        """A member whose key the schema does not name."""
        taken = f" & ~({' | '.join(map(_key, named))})" if named else ""
        options = []
        for keys, matched in self._key_sets(case, path):
            value = self.value(demands(case, None, matched), f"{path}/additionalProperties")
            if value and (keys == _STRING or not self._reader.error(keys + taken, walk=False)):
                options.append(f"{self._rules.add(keys + taken, terminal=True)} COLON {value}")
        return self._rules.add(" | ".join(options)) if options else None

    def _key_sets(self, case: Case, path: str) -> list[tuple[str, list[str] | None]]:
        """All keys, divided by the patterns in `patternProperties` that they match."""
        if not (patterns := self._reader.key_patterns(case, path)):
            return [(_STRING, None)]
        self._rules.has_patterns = True
        sets: list[tuple[str, list[str]]] = [(_UNESCAPED, [])]
        for pattern, terminal in patterns.items():
            sets = [
                (keys, matched)
                for before, earlier in sets
                for keys, matched in (
                    (f"{before} & {terminal}", [*earlier, pattern]),
                    (f"{before} & ~{terminal}", earlier),
                )
                if self._reader.error(keys, walk=False) != NO_TEXT
            ]
            if len(sets) > _MAX_KEY_SETS or any(self._reader.error(keys) for keys, _ in sets):
                self._reader.leniency.loosen(
                    "patternProperties", path, "its patterns overlap in too many ways"
                )
                return [(_STRING, None)]
        return [(f'"\\"" ({keys}) "\\""', matched) for keys, matched in sets]


def _scalar(kind: str, limits: list[JsonObject]) -> str:
    return scalar_rule({"allOf": [{"type": kind}, *limits]})


def _key(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False))


def _item(part: JsonObject, index: int) -> Schema:
    listed: list[Schema] = part.get("prefixItems", [])
    return listed[index] if index < len(listed) else part.get("items", True)


def _more(written: list[str], least: int, most: int | None) -> str:
    """Repeats of the last item written, which bring their number within the bounds."""
    count = len(written)
    if count == most:
        return ""
    return f" (COMMA {written[-1]}){{{max(least - count, 0)},{'' if most is None else most - count}}}"
