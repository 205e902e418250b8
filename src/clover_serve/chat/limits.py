"""The most that a request may hold. Each limit is far above what agents send, and is checked before the work."""

import math
import re
from encodings import utf_8_sig  # now: a busy server may have no file to spare when it is first needed
from itertools import chain
from typing import Any

from clover_serve.util.errors import RequestError
from clover_serve.util.json_fields import shallow_json

MAX_BODY_BYTES = 32 * 2**20
MAX_VALUES = 500_000  # parsed, a value of three bytes can take a hundred
MAX_CHARACTERS = 4 * 2**20  # of a prompt: 16 for each token of the longest context
MAX_COUNTED_TOKENS = 2**19  # a prompt is read no further than this, or twice the context if that is more
LONG_PROMPT = 2**20  # characters. One that is longer is read no further than twice the context
MAX_HISTORY = 2**16  # messages, their parts and their calls. Parsed, each takes a kilobyte
MAX_REPLIES = 128  # of one request: its prompts, times `n`
MAX_SCORES = 2**20  # prompt logprobs in one request, alternatives included. Each takes a few hundred bytes
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 * 2**10

MAX_PDF_PAGES = 1000
MAX_PDF_SECONDS = 20
MAX_ATTACHMENT_SECONDS = 60  # for all the files of a request that have not been read before

MAX_PIXELS = 40 * 10**6  # of an image, which takes 4 bytes for each once decoded
MAX_JPEG_PIXELS = 128 * 10**6  # a large JPEG is decoded at a part of its size
MAX_ASPECT = 200

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:  # in the wording that coding agents recognise
        message = f"prompt is too long: {count} characters > {MAX_CHARACTERS} maximum"
        raise RequestError(message, param="prompt", code="context_length_exceeded")


def load_json(raw: bytes | bytearray, *, strict: bool = True) -> Any:
    """Parse UTF-8 JSON that is within the limits. A ValueError's message completes "The text ..."."""
    _check_values(raw)
    try:
        text, _ = utf_8_sig.decode(raw)
        return shallow_json(text, strict=strict, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ValueError(f"cannot be read as JSON: {error}") from error


def _check_values(raw: bytes | bytearray) -> None:
    """Count the values outside the strings, without a copy of the text."""
    values = start = 0
    for count, string in enumerate(chain(_STRING.finditer(raw), [None])):
        between = raw[start : string and string.start()]
        brackets = between.translate(None, _NOT_BRACKETS)
        values += between.count(b",") + brackets.count(b"[") + brackets.count(b"{")
        if values > MAX_VALUES or count > 2 * MAX_VALUES or len(brackets) > 2 * MAX_VALUES:
            raise ValueError(f"holds more than {MAX_VALUES:,} values; send fewer")
        start = string.end() if string else start


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
