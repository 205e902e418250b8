"""Walks the JSON Schemas that clients send, which may be malformed in any way."""

import json
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_PROPERTIES, MAX_SCHEMA_DEPTH

COMBINATORS = ("anyOf", "oneOf", "allOf")


class SchemaError(Exception):
    """Why a schema cannot be enforced."""


def branches(schemas: list[Any], root: JsonObject) -> list[JsonObject]:
    """The schemas, and all that they reach through combinators and references. Each appears once."""
    found: dict[int, JsonObject] = {}
    waiting = list(schemas)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(follow(schema.get("$ref"), root))
            for combinator in COMBINATORS:
                waiting.extend(listed(schema.get(combinator)))
    return list(found.values())


def is_leaf(schema: JsonObject) -> bool:
    return not any(keyword in schema for keyword in ("$ref", *COMBINATORS))


def follow(reference: Any, root: JsonObject) -> Any:
    """The target of a reference within the same schema. No other kind is looked up."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def standalone(schema: JsonObject, root: JsonObject) -> JsonObject:
    """A part of `root` as a schema of its own, in which its references still resolve."""
    if not any(_reference(part) for part, _ in _objects(schema)):
        return schema
    text = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    moved: JsonObject = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def checked(schema: JsonObject) -> JsonObject:
    """The schema without what would change how it is compiled. Raises SchemaError if compiling is unsafe."""
    root = {key: value for key, value in schema.items() if key not in ("$id", "$schema", "x-guidance")}
    parts = [part for part, _ in _objects(root)]
    for keyword in ("properties", "required"):
        if any(
            isinstance(names := p.get(keyword), dict | list) and len(names) > MAX_PROPERTIES for p in parts
        ):
            raise SchemaError(f"an object has more than {MAX_PROPERTIES} properties")
    targets = {reference: follow(reference, root) for part in parts if (reference := _reference(part))}
    if targets and any(isinstance(part.get("$id"), str) for part in parts):
        raise SchemaError("it has both $ref and an inner $id")
    if lost := [reference for reference, target in targets.items() if not isinstance(target, dict | bool)]:
        raise SchemaError(f"$ref {lost[0]!r} does not point to a part of the schema")
    if _depth(targets | {"#": root}) > MAX_SCHEMA_DEPTH:
        raise SchemaError(f"its references lead more than {MAX_SCHEMA_DEPTH} levels deep")
    for reference, target in targets.items():
        if isinstance(target, dict) and all("$ref" in s for s in branches([target], root)):
            raise SchemaError(f"$ref {reference!r} leads only to references")
    return root


def _depth(targets: dict[str, Any]) -> int:
    """A bound on how deep a walk can go that enters each reference's target at most once."""
    own: dict[str, int] = {}
    uses: dict[str, set[str]] = {}
    for reference, target in targets.items():
        parts = list(_objects(target, skip=("$defs", "definitions")))
        own[reference] = max((depth for _, depth in parts), default=1)
        uses[reference] = {used for part, _ in parts if (used := _reference(part))}
    deepest: dict[str, int] = {}
    try:
        for reference in TopologicalSorter(uses).static_order():
            deepest[reference] = own[reference] + max((deepest[used] for used in uses[reference]), default=0)
    except CycleError:
        return sum(own.values())
    return max(deepest.values())


def _objects(value: Any, skip: tuple[str, ...] = ()) -> Iterator[tuple[JsonObject, int]]:
    """Every object in a value, with its depth, except under the outermost object's keys in `skip`."""
    waiting = [(value, 1)]
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict):
            yield value, depth
            waiting += [(item, depth + 1) for key, item in value.items() if depth > 1 or key not in skip]
        elif isinstance(value, list):
            waiting += [(item, depth + 1) for item in value]


def _reference(part: JsonObject) -> str | None:
    return reference if isinstance(reference := part.get("$ref"), str) else None
