"""Walks the JSON Schemas that clients send, which may be malformed in any way."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from clover_serve.chat.conversation import JsonObject

COMBINATORS = ("anyOf", "oneOf", "allOf")
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

Schema = JsonObject | bool


class SchemaError(Exception):
    """Why a schema cannot be enforced."""


class TooComplexError(Exception):
    """A request's schemas have outgrown a limit that they share. Loosening one would not help."""


class UnsatisfiableError(SchemaError):
    """No value fits a schema."""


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


def follow(reference: Any, root: JsonObject) -> Any:
    """The target of a reference within the same schema. No other kind is looked up."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = next(iter(target[int(step) :]), None) if step.isdecimal() and len(step) < 10 else None
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class References:
    """Resolves a schema's `$ref`s by pointer, `$id` or `$anchor`. No other document is ever fetched."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._named: dict[str, JsonObject] = {}  # by URI
        self._bases: dict[int, str] = {}  # for each object, the URI that its references are relative to
        id_keyword = "id" if "draft-04" in str(root.get("$schema")) or "id" in root else "$id"
        waiting: list[tuple[Any, str]] = [(root, "")]
        while waiting:
            value, base = waiting.pop()
            if isinstance(value, dict):
                if isinstance(name := value.get("$id", value.get(id_keyword)), str):
                    self._named.setdefault(uri := _joined(base, name).rstrip("#"), value)
                    base = uri.partition("#")[0]
                if isinstance(anchor := value.get("$anchor"), str):
                    self._named.setdefault(f"{base}#{anchor}", value)
                self._bases[id(value)] = base
            waiting += [
                (item, base) for item in (value.values() if isinstance(value, dict) else listed(value))
            ]
        self._named[self._bases[id(root)]] = root

    def target(self, schema: JsonObject) -> Schema | None:
        """What the `$ref` in this part of the root points to."""
        if not isinstance(reference := schema["$ref"], str):
            return None
        uri = _joined(self._bases.get(id(schema), ""), reference)
        document, _, pointer = uri.partition("#")
        # Many schemas give their parts ids, and still mean their pointers to start from the root.
        for found in (
            follow(f"#{pointer}", self._named.get(document, {})) if document in self._named else None,
            self._named.get(uri),
            follow(reference, self._root),
        ):
            if isinstance(found, dict | bool):
                return found
        return None


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin knows only some schemes, and not `urn:`
        return base + reference
    with suppress(ValueError):
        return urljoin(base, reference)[:2048]
    return reference
