"""Gives a tool call's parameter, which the model writes as bare text, the type that its schema declares."""

import ast
import json
from collections.abc import Callable
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.schemas import branches, listed

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def parameter_types(parameters: JsonObject, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for one parameter. Empty if it does not say."""
    declarations = [
        properties[key]
        for schema in branches([parameters], parameters)
        if isinstance(properties := schema.get("properties"), dict) and key in properties
    ]
    return declared_types(declarations or [parameters.get("additionalProperties")], parameters)


def declared_types(schemas: list[Any], root: JsonObject) -> set[str]:
    types: set[str] = set()
    for schema in branches(schemas, root):
        named = schema.get("type")
        types.update(name for name in listed(named) or [named] if name in _TYPE_NAMES.values())
        constants = [schema["const"]] if "const" in schema else listed(schema.get("enum"))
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
