"""Typed reading of JSON files: the settings that come with a model, and the records that we store."""

import json
import math
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import CloverError

LARGEST_FILE = 2**25  # the index of a checkpoint that stores each expert apart takes half of this
MAX_NESTING = 100


def read_small(path: Path) -> bytes:
    """A file of settings. A pipe or a device could block or never end, so it is not opened."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            cause = "it is not a plain file"
        elif status.st_size > LARGEST_FILE:
            cause = f"at {status.st_size:,} bytes it is too large for settings"
        else:
            return path.read_bytes()
    except OSError as error:
        cause = str(error.strerror)
    raise CloverError(f"Cannot read {path}: {cause}. Check the folder, or download it again.")


def parse_json(data: bytes) -> Any:
    """A file's JSON. Raises only ValueError."""
    return shallow_json(data, object_pairs_hook=_without_contradictions)


def shallow_json(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, whose result is shallow enough for any recursive function. Raises only ValueError."""
    try:
        level = [value := json.loads(text, **options)]
        for _ in range(MAX_NESTING):
            groups = (
                each.values() if isinstance(each, dict) else each
                for each in level
                if isinstance(each, dict | list)
            )
            if not (level := [item for group in groups for item in group if isinstance(item, dict | list)]):
                return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested too deeply, past {MAX_NESTING} levels")


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Someone who adds a key above the old one would otherwise see no effect."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value != values[key]:
                raise ValueError(f"{json.dumps(key)[:80]} is given twice, with different values")
    return values


def _json_fault(error: Exception) -> str:
    """The parser says what it expected. For the usual slips, say what it found."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    before, found = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not found:
        return "it is empty"
    if found.startswith(("//", "/*", "#")):
        return f"line {error.lineno} has a comment"
    if before.endswith(",") and found.startswith(("}", "]")):
        return f"a comma is left before the bracket on line {error.lineno}"
    return f"{error}, at {json.dumps(found[:12])}" if found else str(error)


def _whole(value: Any) -> Any:
    """Some tools write 20 as 20.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class JsonFields:
    """A JSON object. `null` means absent, and a value without a default is required."""

    values: Mapping[str, Any]
    source: str

    @classmethod
    def read(cls, path: Path) -> "JsonFields":
        return cls.parse(read_small(path), str(path))

    @classmethod
    def read_optional(cls, path: Path) -> "JsonFields":
        return cls.read(path) if path.exists() or path.is_symlink() else cls({}, str(path))

    @classmethod
    def parse(cls, data: bytes, source: str) -> "JsonFields":
        try:
            values = parse_json(data)
        except ValueError as error:
            raise CloverError(
                f"{source} is not valid JSON ({_json_fault(error)}). Mend it, or download it again."
            ) from None
        if not isinstance(values, dict):
            raise CloverError(f"{source} does not hold a JSON object. Mend it, or download it again.")
        return cls(values, source)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "JsonFields":
        values = self.get(key, {})
        self.require(isinstance(values, dict), key, "an object")
        return JsonFields(values, self.source)

    def sections(self, key: str) -> list["JsonFields"]:
        items = self.get(key, [])
        self.require(
            isinstance(items, list) and all(isinstance(item, dict) for item in items),
            key,
            "a list of objects",
        )
        return [JsonFields(item, self.source) for item in items]

    def over(self, other: "JsonFields") -> "JsonFields":
        """These values, with the other's where they are absent."""
        given = {key: value for key, value in self.values.items() if value is not None}
        return JsonFields({**other.values, **given}, self.source)

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = _whole(self.get(key, default))
        self.require(type(value) is int and least <= value < 2**31, key, f"a whole number, {least} or more")
        return int(value)

    def integers(self, key: str, below: int) -> tuple[int, ...]:
        """A list of indices, a single one, or none."""
        value = self.get(key, [])
        values = [_whole(item) for item in (value if isinstance(value, list) else [value])]
        self.require(
            all(type(v) is int and 0 <= v < below for v in values), key, f"numbers from 0 to {below - 1}"
        )
        return tuple(values)

    def number(self, key: str, default: float | None = None, least: float = 0, most: float = 1e30) -> float:
        value = self.get(key, default)
        bounds = f"{least:g} or more" if math.isclose(most, 1e30) else f"from {least:g} to {most:g}"
        self.require(type(value) in (int, float) and least <= value <= most, key, f"a number, {bounds}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        self.require(isinstance(value, bool), key, "true or false")
        return bool(value)

    def one_of(self, key: str, *allowed: Any) -> Any:
        """The first allowed value is the default."""
        value = self.get(key, allowed[0])
        self.require(value in allowed, key, " or ".join(json.dumps(choice) for choice in allowed))
        return value

    def require(self, holds: bool, key: str, expected: str) -> None:
        if not holds:
            found = "is missing" if self.get(key) is None else f"is {json.dumps(self.get(key))[:80]}"
            raise CloverError(
                f"{self.source}: {key} {found}, but must be {expected}. Mend the file, or use another model."
            )
