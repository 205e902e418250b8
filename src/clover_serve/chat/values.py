"""Gives a tool call's parameter, which the model writes as bare text, the type that its schema declares."""

import ast
import json
from collections.abc import Callable
from typing import Any

from clover_serve.chat.conversation import JsonObject

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_COMBINATORS = ("anyOf", "oneOf", "allOf")


def declared_types(parameters: JsonObject, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for one parameter. Empty if it does not say."""
    declarations = [
        properties[key]
        for schema in _branches([parameters], parameters)
        if isinstance(properties := schema.get("properties"), dict) and key in properties
    ]
    types: set[str] = set()
    for schema in _branches(declarations, parameters):
        named = schema.get("type")
        types.update(name for name in _listed(named) or [named] if name in _TYPE_NAMES.values())
        constants = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types.update(_TYPE_NAMES[type(constant)] for constant in constants)
        if schema.get("nullable") is True:
            types.add("null")
    return types


def to_json(text: str, types: set[str]) -> str:
    """`text` as a JSON value of one of `types`. Text that is no such value stays a string."""
    readers: list[Callable[[str], Any]] = [_read_json]
    if types and "string" not in types:
        readers.append(ast.literal_eval)  # True, None and ['a'] have only one meaning here
    for read in readers:
        try:
            value = read(text.strip())
            if isinstance(value, float) and value.is_integer() and "integer" in types:
                value = int(value)
            if _fits(value, types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return json.dumps(text, ensure_ascii=False)


def _read_json(text: str) -> Any:
    return json.loads(text, strict=False)  # a real line break inside a string is that line break


def _fits(value: Any, types: set[str]) -> bool:
    name = _TYPE_NAMES.get(type(value))
    if name in (None, "string"):  # the model writes strings without quotes, so any quotes are data
        return False
    return not types or name in types or (name == "integer" and "number" in types)


def _branches(schemas: list[Any], root: JsonObject) -> list[JsonObject]:
    """The schemas, and all that they reach through combinators and references. Each appears once."""
    found: dict[int, JsonObject] = {}
    waiting = list(schemas)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(_follow(schema.get("$ref"), root))
            for combinator in _COMBINATORS:
                waiting.extend(_listed(schema.get(combinator)))
    return list(found.values())


def _follow(reference: Any, root: JsonObject) -> Any:
    """The target of a reference within the same schema. No other kind is looked up."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
