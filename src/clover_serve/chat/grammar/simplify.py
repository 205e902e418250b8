"""Rewrites a JSON Schema, of any draft, into the few keywords that rules are written from.

A keyword that restricts nothing is dropped. One that can be said in other keywords is rewritten. Any other is
loosened: it is left out, or in a strict schema refused. In the result, `type` is always a list, an `enum` holds only
scalars, and every `$ref` points into the root's `$defs`.
"""

from collections import deque
from graphlib import CycleError, TopologicalSorter
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.conditions import (
    CONDITIONS,
    DEPENDENCIES,
    NO_GRAMMAR,
    ConditionRewriter,
    demand,
)
from clover_serve.chat.grammar.leniency import INEXACT, Leniency
from clover_serve.chat.grammar.limits import MAX_PROPERTIES
from clover_serve.chat.grammar.logic import KIND_OF, KINDS, any_of
from clover_serve.chat.grammar.patterns import FORMATS
from clover_serve.chat.grammar.schemas import COMBINATORS, References, Schema, UnsatisfiableError, listed

_GENERAL = ("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "anyOf", "allOf", *CONDITIONS)
_NO_LIMIT = 10**7  # no reply has this many characters, items or properties
_MALFORMED = "its value is malformed"


def simplified(root: JsonObject, leniency: Leniency) -> JsonObject:
    """Raises SchemaError if the schema is circular, or is strict and has a keyword that cannot be enforced."""
    return _Simplifier(root, leniency).run()


class _Simplifier:
    """The first pass copies what restricts a value. The second needs every reference resolved."""

    def __init__(self, root: JsonObject, leniency: Leniency) -> None:
        self._root, self._leniency = root, leniency
        self._references = References(root)
        self._names: dict[int, str] = {}  # of the definitions, by the id of what they copy
        self._undefined: deque[tuple[str, JsonObject, str]] = deque()
        self._definitions: dict[str, Schema] = {}
        self._unfinished: list[tuple[JsonObject, str]] = []  # the parts that the second pass rewrites

    def run(self) -> JsonObject:
        schema = self._copy(self._root, "#")
        while self._undefined:
            name, target, path = self._undefined.popleft()
            self._definitions[name] = self._copy(target, path)
        conditions = ConditionRewriter(self._definitions, self._leniency)
        for part, path in self._unfinished:
            conditions.rewrite(part, path)
        try:
            TopologicalSorter(
                {name: _used_in_place(part) for name, part in self._definitions.items()}
            ).prepare()
        except CycleError:
            raise UnsatisfiableError("a $ref leads back to itself, with no array or object between") from None
        return {"allOf": [schema], "$defs": self._definitions}

    def _copy(self, sent: Any, path: str) -> Schema:
        if isinstance(sent, bool):
            return sent
        self._leniency.check_time()
        part: JsonObject = {}
        if not isinstance(sent, dict):
            self._leniency.drop(part, "the schema", path, "it is not an object")
            return part
        keywords = _current_draft(sent)
        failures = {}
        for keyword, value in keywords.items():
            try:
                self._copy_keyword(part, keyword, value, sent, f"{path}/{keyword}")
            except _KeywordError as error:
                failures[keyword] = str(error)
        for keyword, cause in failures.items():
            self._leniency.drop(part, keyword, path, cause)
        if not part.keys().isdisjoint((*CONDITIONS, "propertyNames")):
            self._unfinished.append((part, path))
        return part or True

    def _copy_keyword(self, part: JsonObject, keyword: str, value: Any, sent: JsonObject, path: str) -> None:
        """Raises _KeywordError."""

        def each(schemas: JsonObject) -> JsonObject:
            return {key: self._copy(schema, f"{path}/{key}") for key, schema in schemas.items()}

        match keyword, value:
            case "type", [*names] if names and all(name in (*KINDS, "integer") for name in names):
                part[keyword] = names
            case "enum", list():
                demand(part, _one_of_values(value))
            case "const", _:
                demand(part, _one_of_values([value]))
            case "$ref", _:
                self._copy_reference(part, sent)
            case "properties" | "required" | "prefixItems", dict() | list() if len(value) > MAX_PROPERTIES:
                raise _KeywordError(f"it has more than {MAX_PROPERTIES} entries")
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", list() if value or keyword == "prefixItems":
                part.setdefault(keyword, []).extend(
                    each({str(at): one for at, one in enumerate(value)}).values()
                )
            case "properties" | "patternProperties", dict():
                part[keyword] = each(value)
            case "required", list() if all(isinstance(name, str) for name in value):
                part[keyword] = list(dict.fromkeys(value))
            case "items" | "additionalProperties" | "propertyNames", _:
                if (schema := self._copy(value, path)) is not True or keyword == "additionalProperties":
                    part[keyword] = schema
            case "not", _:
                part[keyword] = self._copy(value, path)
            case "if", _:
                clauses = {clause: sent.get(clause, True) for clause in ("if", "then", "else")}
                part[keyword] = list(each(clauses).values())
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                part[keyword] = each(
                    {
                        key: {"required": then} if isinstance(then, list) else then
                        for key, then in value.items()
                    }
                )
            case "format", _:
                # Any other is only a note.
                part |= {keyword: value} if value in tuple(FORMATS) else {INEXACT: True}
            case "pattern", str():
                part[keyword] = value
            case _, int() | float() if KIND_OF.get(keyword) == "number" and not isinstance(value, bool):
                part[keyword] = value
            case _, int() | float() if keyword[:3] in ("min", "max") and value >= 0 and value == int(value):
                if keyword.startswith("min") and value >= _NO_LIMIT:
                    raise _KeywordError("no reply is that long")
                if value > 0 if keyword.startswith("min") else value < _NO_LIMIT:
                    part[keyword] = int(value)
            case "uniqueItems" | "contains" | "unevaluatedItems" | "unevaluatedProperties", _:
                raise _KeywordError(NO_GRAMMAR)
            case "$dynamicRef" | "$recursiveRef", _:
                raise _KeywordError(NO_GRAMMAR)
            case _:
                raise _KeywordError(_MALFORMED)

    def _copy_reference(self, part: JsonObject, sent: JsonObject) -> None:
        if (target := self._references.target(sent)) is None:
            raise _KeywordError(f"{sent['$ref']!r:.100} does not point to a part of this schema")
        if isinstance(target, bool):
            demand(part, target)
            return
        if (key := id(target)) not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self._undefined.append((self._names[key], target, sent["$ref"]))
        part["$ref"] = f"#/$defs/{self._names[key]}"


class _KeywordError(Exception):
    """Why one keyword cannot be enforced."""


def _current_draft(sent: JsonObject) -> JsonObject:
    """The keywords that restrict a value, as draft 2020-12 spells them."""
    schema = dict(sent)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    for unevaluated, rest in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        is_alone = schema.keys().isdisjoint((*COMBINATORS, "$ref", "if", "contains", *DEPENDENCIES))
        if unevaluated in schema and (is_alone or rest in schema):
            schema.setdefault(rest, schema.pop(unevaluated))
    restricts_nothing = {
        "additionalItems": True,
        "required": schema.get("required") in (False, []),
        "uniqueItems": schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1),
        "contains": schema.get("minContains") == 0 and "maxContains" not in schema,
        "if": all(schema.get(clause, True) in (True, {}) for clause in ("then", "else")),
        "unevaluatedProperties": schema.get("unevaluatedProperties") in (True, {}),
        "unevaluatedItems": schema.get("unevaluatedItems") in (True, {}),
    }
    types = ["number" if name == "integer" else name for name in listed(schema.get("type"))]
    kinds = types if types and all(name in KINDS for name in types) else KINDS
    return {
        keyword: value
        for keyword, value in schema.items()
        if (KIND_OF[keyword] in kinds if keyword in KIND_OF else keyword in _GENERAL)
        and not restricts_nothing.get(keyword)
        and (value is not None or keyword == "const")
    }


def _one_of_values(values: list[Any]) -> Schema:
    """An `enum`, with each array or object spelt out as the schema that only it fits."""
    scalars = [value for value in values if not isinstance(value, list | dict)]
    options: list[Schema] = [{"enum": scalars}] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values([item]) for item in value]
            options.append({"type": ["array"], "prefixItems": items, "items": False, "minItems": len(items)})
        elif isinstance(value, dict):
            named = {key: _one_of_values([item]) for key, item in value.items()}
            closed = {"required": list(named), "additionalProperties": False}
            options.append({"type": ["object"], "properties": named, **closed})
    return any_of(options)


def _used_in_place(schema: Schema) -> list[str]:
    if isinstance(schema, bool):
        return []
    inner = [
        name for part in (*schema.get("allOf", ()), *schema.get("anyOf", ())) for name in _used_in_place(part)
    ]
    return [*inner, schema["$ref"][8:]] if "$ref" in schema else inner
