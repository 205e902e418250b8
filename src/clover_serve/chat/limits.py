"""The most that a request may hold. Each limit is far above what agents send, and is checked before the work."""

import json
import math
from itertools import accumulate
from typing import Any

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 100
MAX_VALUES = 500_000  # parsed, a value of three bytes can take a hundred
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 * 2**10

MAX_PIXELS = 40 * 10**6  # of an image, which takes 4 bytes for each once decoded
MAX_JPEG_PIXELS = 128 * 10**6  # a large JPEG is decoded at a part of its size
MAX_ASPECT = 200

# These hold only for a schema that is enforced.
MAX_GRAMMAR_BYTES = 2**20
MAX_GRAMMAR_SECONDS = 5  # of the processor, to write it
MAX_SCHEMA_DEPTH = 300  # through references. llguidance recurses, and a stack overflow ends the process
MAX_PROPERTIES = 1000  # of one object. llguidance's time and memory grow with the square
MAX_ITEMS = 4096  # in a bound on an array's length. llguidance writes a rule for each item
MAX_PARAMETERS = 64  # that a tool requires. A rule's state has one bit for each
MAX_RULES = 1000  # and groups, in a client's grammar. llguidance recurses through these too

_CROWDED = f"holds more than {MAX_VALUES:,} values; send fewer"
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def load_json(raw: bytes, *, strict: bool = True) -> Any:
    """Parse UTF-8 JSON that is within the limits. A ValueError's message completes "The text ..."."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:
        raise ValueError(_CROWDED)
    structure = b"".join(unescaped.split(b'"')[::2])
    brackets = structure.translate(None, _NOT_BRACKETS)
    if structure.count(b",") + len(brackets) // 2 > MAX_VALUES:
        raise ValueError(_CROWDED)
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > MAX_NESTING:
        raise ValueError(f"is nested more than {MAX_NESTING} deep; flatten it")
    try:
        # Not utf-8-sig: that codec is read at its first use, and stays unknown if no file could be opened then.
        text = raw.decode().removeprefix("\ufeff")
        return json.loads(text, strict=strict, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from error


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
