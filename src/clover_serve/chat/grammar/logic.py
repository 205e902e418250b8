"""Reasons about simplified schemas: whether two can hold at once, and what the opposite of one is.

A grammar has only "and" and "or". These let `oneOf`, `not` and `if` be said with those. Each answer is exact, or
else it is "I cannot tell".
"""

from itertools import groupby, pairwise
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.probes import grammar_error
from clover_serve.chat.grammar.rules import scalar_rule
from clover_serve.chat.grammar.schemas import TYPE_NAMES, Schema
from clover_serve.chat.grammar.trials import NO_TEXT

KINDS = ("null", "boolean", "number", "string", "array", "object")  # an integer is a number
KEYWORDS_OF = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("pattern", "minLength", "maxLength", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required"),
        *("minProperties", "maxProperties", "propertyNames"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
KIND_OF = {keyword: kind for kind, keywords in KEYWORDS_OF.items() for keyword in keywords}

# For a bound: the bound that its violations meet, and by how much the number moves.
_OPPOSITE_BOUNDS = {
    "minimum": ("exclusiveMaximum", 0),
    "maximum": ("exclusiveMinimum", 0),
    "exclusiveMinimum": ("maximum", 0),
    "exclusiveMaximum": ("minimum", 0),
    "minLength": ("maxLength", -1),
    "maxLength": ("minLength", 1),
    "minItems": ("maxItems", -1),
    "maxItems": ("minItems", 1),
}
_MAX_DEPTH = 6
_MAX_STEPS = 50_000  # for a whole schema
_COMPILE_STEPS = 50
_MAX_EXCLUDED = 200  # characters, of all the strings that one negation excludes


class UndecidedError(Exception):
    """A schema's opposite cannot be written with the keywords that a grammar enforces."""


class SchemaLogic:
    """The logic of one simplified schema, whose references all point into `definitions`."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._steps = 0

    @property
    def exhausted(self) -> bool:
        return self._steps > _MAX_STEPS

    def conjuncts(self, schemas: list[Schema]) -> list[JsonObject]:
        """The schemas, and all that they also demand through `$ref` and `allOf`."""
        found: dict[int, JsonObject] = {}
        waiting = schemas[::-1]
        while waiting:
            self._steps += 1
            schema = waiting.pop()
            if schema is False:
                return [{"enum": []}]
            if schema is not True and id(schema) not in found:
                found[id(schema)] = schema
                waiting += schema.get("allOf", [])[::-1]
                if "$ref" in schema:
                    waiting.append(self._target(schema))
        return list(found.values())

    def contradict(self, schemas: list[Schema], depth: int = 0) -> bool:
        """True only if no value fits all of them."""
        if depth > _MAX_DEPTH or self.exhausted:
            return False
        parts = self.conjuncts(schemas)
        listings = [set(map(_identity, part["enum"])) for part in parts if "enum" in part]
        if listings and not set.intersection(*listings):
            return True
        if all(self._contradict_as(kind, parts, depth) for kind in kinds_of(parts)):
            return True
        for index, part in enumerate(parts):
            if options := part.get("anyOf") or part.get("oneOf"):
                rest: list[Schema] = [_without(other, "$ref", "allOf") for other in parts]
                rest[index] = _without(part, "$ref", "allOf", "anyOf", "oneOf")
                return all(self.contradict([*rest, option], depth + 1) for option in options)
        return False

    def negation(self, schema: Schema, depth: int = 0) -> Schema:
        """What fits exactly the values that do not fit `schema`. Raises UndecidedError."""
        self._steps += 1
        if isinstance(schema, bool):
            return not schema
        if depth > _MAX_DEPTH or self.exhausted:
            raise UndecidedError
        return any_of([way for keyword in schema for way in self._violations(schema, keyword, depth + 1)])

    def _target(self, schema: JsonObject) -> Schema:
        return self._definitions[schema["$ref"].rpartition("/")[2]]

    def _contradict_as(self, kind: str, parts: list[JsonObject], depth: int) -> bool:
        if kind == "object":
            required = dict.fromkeys(key for part in parts for key in part.get("required", ()))
            return any(
                self.contradict([_property(part, key) for part in parts], depth + 1) for key in required
            )
        if kind == "array":
            least = max((part.get("minItems", 0) for part in parts), default=0)
            firsts = [(part.get("prefixItems") or [part.get("items", True)])[0] for part in parts]
            too_many = any(part.get("maxItems", least) < least for part in parts)
            return too_many or (least > 0 and self.contradict(firsts, depth + 1))
        keywords = ("type", "enum", *KEYWORDS_OF.get(kind, ()))
        own = [{key: part[key] for key in keywords if key in part} for part in parts]
        if sum(bool(part.keys() - {"type"}) for part in own) < 2:
            return False
        self._steps += _COMPILE_STEPS
        return grammar_error(f"start: {scalar_rule({'type': kind, 'allOf': own})}", 0) == NO_TEXT

    def _violations(self, schema: JsonObject, keyword: str, depth: int) -> list[Schema]:
        """The ways in which a value can break one keyword."""
        value = schema[keyword]
        match keyword:
            case "type" if "integer" not in value or "number" in value:
                return [{"type": [kind]} for kind in KINDS if kind not in value]
            case "enum":
                return _other_than(value)
            case "required":
                return [{"type": ["object"], "properties": {key: False}} for key in value]
            case "properties":
                opposites = {key: self.negation(part, depth) for key, part in value.items()}
                return [
                    {"type": ["object"], "properties": {key: opposite}, "required": [key]}
                    for key, opposite in opposites.items()
                    if opposite is not False
                ]
            case "$ref":
                return [self.negation(self._target(schema), depth)]
            case "allOf":
                return [self.negation(part, depth) for part in value]
            case "anyOf":
                return [{"allOf": [self.negation(part, depth) for part in value]}]
            case "additionalProperties" if value is True:
                return []
            case "not":
                return [value]
            case _ if keyword in _OPPOSITE_BOUNDS:
                opposite, step = _OPPOSITE_BOUNDS[keyword]
                return [{"type": [KIND_OF[keyword]], opposite: value + step}]
        raise UndecidedError


def any_of(options: list[Schema]) -> Schema:
    options = [option for option in options if option is not False]
    return {"anyOf": options} if len(options) > 1 else options[0] if options else False


def kinds_of(parts: list[JsonObject]) -> set[str]:
    """The kinds of value that the `type` and `enum` of every part allow."""
    kinds = set(KINDS)
    for part in parts:
        for names in (
            part.get("type", KINDS),
            [TYPE_NAMES[type(value)] for value in part["enum"]] if "enum" in part else KINDS,
        ):
            kinds &= {"number" if name == "integer" else name for name in names}
    return kinds


def _property(schema: JsonObject, key: str) -> Schema:
    """What the schema is sure to demand of a property."""
    other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    found: Schema = schema.get("properties", {}).get(key, other)
    return found


def _without(schema: JsonObject, *keywords: str) -> JsonObject:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _identity(value: Any) -> tuple[str, Any]:
    """JSON Schema takes 1 and 1.0 for the same value, but not 1 and true."""
    return "boolean" if isinstance(value, bool) else "scalar", value


def _other_than(values: list[Any]) -> list[Schema]:
    texts = sorted(value for value in values if isinstance(value, str))
    if len("".join(texts)) > _MAX_EXCLUDED:
        raise UndecidedError
    edges = [None, *sorted({value for value in values if type(value) in (int, float)}), None]
    gaps = [{"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in pairwise(edges)]
    return [
        {"type": ["array", "object"]},
        {"enum": [other for other in (None, True, False) if not any(other is value for value in values)]},
        {"type": ["string"], "pattern": f"^{_text_other_than(texts)}$"},
        *(
            {"type": ["number"]} | {bound: edge for bound, edge in gap.items() if edge is not None}
            for gap in gaps
        ),
    ]


def _text_other_than(texts: list[str]) -> str:
    """A pattern for every string but the sorted `texts`: those that end before one does, or turn off from it."""
    if not texts:
        return r"[\s\S]*"
    by_initial = groupby(filter(None, texts), lambda text: rf"\x{{{ord(text[0]):x}}}")
    rests = {initial: [text[1:] for text in group] for initial, group in by_initial}
    ways = [initial + _text_other_than(rest) for initial, rest in rests.items()]
    ways.append(rf"[^{''.join(rests)}][\s\S]*" if rests else r"[\s\S]+")
    return f"(?:{'|'.join(ways)}){'' if '' in texts else '?'}"
