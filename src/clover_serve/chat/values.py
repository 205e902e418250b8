"""Gives a tool call's parameter, which the model writes as bare text, the type that its schema declares."""

import ast
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.json_rules import json_grammar
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.schemas import TYPE_NAMES, SchemaError, TooComplexError, branches, listed
from clover_serve.chat.grammar.trials import derives


@dataclass(frozen=True)
class Parameter:
    """What a tool's schema says of one parameter."""

    types: frozenset[str]  # the JSON types that it allows. Empty if it does not say
    constants: list[Any]  # the values that it lists
    required: bool
    declared: bool

    @classmethod
    def of(cls, parameters: JsonObject, key: str) -> "Parameter":
        parts = branches([parameters], parameters)
        declarations = [
            properties[key]
            for part in parts
            if isinstance(properties := part.get("properties"), dict) and key in properties
        ]
        types: set[str] = set()
        constants: list[Any] = []
        for schema in branches(declarations or [parameters.get("additionalProperties")], parameters):
            named = schema.get("type")
            types.update(name for name in listed(named) or [named] if name in TYPE_NAMES.values())
            constants += [schema["const"]] if "const" in schema else listed(schema.get("enum"))
            if schema.get("nullable") is True:
                types.add("null")
        types.update(TYPE_NAMES[type(constant)] for constant in constants)
        required = any(key in listed(part.get("required")) for part in parts)
        return cls(frozenset(types), constants, required, bool(declarations))

    @property
    def may_be_text(self) -> bool:
        return not self.types or "string" in self.types


def to_json(text: str, parameter: Parameter, *, saturate: bool = False) -> str:
    """`text` as a JSON value of one of the parameter's types. Text that is no such value stays a string.

    `saturate`: a number beyond a double's range, which a grammar allows, becomes the largest double.
    """
    types = parameter.types
    if text == "None" and "null" in types and text not in parameter.constants:
        return "null"  # as Qwen3.5's template wrote it
    # Without `strict`, a real line break inside a string is that line break.
    readers: list[Callable[[str], Any]] = [
        partial(json.loads, strict=False, **(_SATURATING if saturate else {}))
    ]
    if not parameter.may_be_text:
        readers.append(ast.literal_eval)  # True, None and ['a'] have only one meaning here
    for read in readers:
        try:
            value = read(text.strip())
            if isinstance(value, float) and value.is_integer() and "integer" in types:
                value = int(value)
            if _has_type(value, types):
                return dumped(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return json.dumps(text, ensure_ascii=False)


def dumped(value: Any) -> str:
    """JSON that UTF-8 can carry. An escape that the model wrote may have stood for half a character."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()


def fits(parameters: JsonObject, key: str, value: str) -> bool:
    """Whether a parameter may have this JSON value, by the schema that `ParameterRules.enforced` gave its tool."""
    schema = parameters["properties"].get(key, parameters["additionalProperties"])
    try:
        return derives(
            json_grammar({"allOf": [schema], "$defs": parameters["$defs"]}, Leniency(False)), value
        )
    except (SchemaError, TooComplexError):
        return False


def _saturated(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _saturated_integer(text: str) -> int:
    return int(text) if math.isfinite(float(text)) else int(_saturated(text))


_SATURATING: dict[str, Any] = {"parse_float": _saturated, "parse_int": _saturated_integer}


def _has_type(value: Any, types: frozenset[str]) -> bool:
    name = TYPE_NAMES.get(type(value))
    if name in (None, "string"):  # the model writes strings without quotes, so any quotes are data
        return False
    return not types or name in types or (name == "integer" and "number" in types)
