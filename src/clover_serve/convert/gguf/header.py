"""Opens a GGUF file, whole or split: its metadata, and where each tensor lies.

The `gguf` library names the types and their sizes, but its reader is not used. That believes any count in a
header, and makes several arrays for each of the vocabulary's half a million strings.
"""

import hashlib
import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, dequantize
from numpy.typing import NDArray

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

MAX_HEADER_BYTES = 2**26  # the real ones take 11 MB
MAX_ENTRIES = 2**21  # keys, tensors and array items together; the real ones have 750,000
MAX_TENSORS = 2**14
FP8_TYPE = 43

SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
SPLIT_NAME = re.compile(
    r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL
)


def damaged(path: Path, cause: str) -> CloverError:
    return CloverError(f"{path} is cut short or damaged: {cause}. Download it again.")


def inconsistent(path: Path, cause: str) -> CloverError:
    """The file is whole, so another download would bring the same."""
    return CloverError(f"{path} is whole, but cannot be imported: {cause}. Use another file of this model.")


def unsupported(path: Path, cause: str) -> CloverError:
    return CloverError(f"{path} {cause}, which clover-serve cannot import. Use another file of this model.")


@dataclass(frozen=True)
class GgufTensor:
    """A tensor in a file. Its rows are counted through all axes but the last."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # row-major, so the reverse of the header's
    path: Path
    start: int

    @property
    def row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // values * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def end(self) -> int:
        return self.start + self.rows * self.row_bytes

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """These rows' bytes. It reads all between them, so they should lie close together."""
        first = int(rows.min())
        size = (int(rows.max()) + 1 - first) * self.row_bytes
        try:
            data = np.fromfile(self.path, np.uint8, size, offset=self.start + first * self.row_bytes)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if data.size < size:
            raise damaged(self.path, f"it ends inside tensor {self.name!r}")
        return data.reshape(-1, self.row_bytes)[rows - first]


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file's metadata and the places of its tensors, over all the parts of a split one."""

    path: Path  # of the first part
    fields: JsonFields
    tensors: dict[str, GgufTensor]
    size: int
    fingerprint: str  # of each part's header, size and time of change
    on_disk: bool = False  # otherwise only the header is known

    @classmethod
    def open(cls, path: Path, read_part: "Callable[[Path], GgufFile] | None" = None) -> "GgufFile":
        """Any part of a split file opens all of it. `read_part` stands in for the disk."""
        read_part = read_part or open_part
        file = read_part(path)
        count = file.fields.integer("split.count", 1, least=0)
        if count <= 1:
            return file
        name = SPLIT_NAME.fullmatch(path.name)
        if not name or int(name["count"]) != count:
            raise CloverError(
                f"{path} is one of {count} parts. Name them NAME-00001-of-{count:05}.gguf and so on."
            )
        tensors: dict[str, GgufTensor] = {}
        first, size, digest = file, 0, hashlib.sha256()
        for index in range(count):
            sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}{name['suffix']}")
            part = file if sibling == path else read_part(sibling)
            first = first if index else part
            part.fields.require(part.fields.get("split.no") == index, "split.no", str(index))
            if twice := part.tensors.keys() & tensors.keys():
                raise damaged(sibling, f"another part also holds tensor {min(twice)!r}")
            tensors |= part.tensors
            size += part.size
            digest.update(part.fingerprint.encode())
        total = first.fields.get("split.tensors.count", len(tensors))
        first.fields.require(total == len(tensors), "split.tensors.count", f"the parts' {len(tensors)}")
        return replace(first, tensors=tensors, size=size, fingerprint=digest.hexdigest())


def unreadable(path: Path, error: OSError) -> CloverError:
    return CloverError(
        f"Cannot read {path}: {error.strerror or error}. Check the name, or download it again."
    )


def open_part(path: Path) -> GgufFile:
    try:
        if path.exists() and not path.is_file():
            raise CloverError(f"{path} is not a file. Give a .gguf file.")
        with path.open("rb") as file:
            status, chunks = os.fstat(file.fileno()), iter(partial(file.read, 2**16), b"")
            return replace(parse_header(path, status.st_size, chunks, status.st_mtime_ns), on_disk=True)
    except OSError as error:
        raise unreadable(path, error) from None


def parse_header(path: Path, size: int, chunks: Iterator[bytes], changed_ns: int = 0) -> GgufFile:
    """From the bytes of a file of that size, which are read only as far as the header goes."""
    return _Header(path, size, chunks).parse(changed_ns)


@cache
def _is_decodable(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


class _Header:
    """The parser of one file's header. Every length and count is checked before anything of that size is made."""

    def __init__(self, path: Path, size: int, chunks: Iterator[bytes]) -> None:
        self.path, self.size, self.chunks = path, size, chunks
        self.data, self.at, self.entries_left = bytearray(), 0, MAX_ENTRIES

    def parse(self, changed_ns: int) -> GgufFile:
        if self.size < 4 or self.take(4) != b"GGUF":
            raise CloverError(f"{self.path} is not a GGUF file. Check the name, or download it again.")
        if (version := self.number("I")) not in (2, 3):
            form = "is big-endian" if version and version % 2**16 == 0 else f"is GGUF version {version}"
            raise unsupported(self.path, form)
        tensor_count, key_count = self.count("tensors", MAX_TENSORS), self.count("keys", MAX_TENSORS)
        values = {self.text(): self.value(self.number("I")) for _ in range(key_count)}
        entries = [self.tensor() for _ in range(tensor_count)]
        if len(values) < key_count or len({name for name, *_ in entries}) < tensor_count:
            raise damaged(self.path, "its header lists a name twice")
        fields, end = JsonFields(values, str(self.path)), self.at
        data = end + -end % fields.integer("general.alignment", 32)
        tensors = [
            GgufTensor(name, kind, shape, self.path, data + offset) for name, kind, shape, offset in entries
        ]
        in_order = sorted(tensors, key=lambda tensor: tensor.start)
        if beyond := next((tensor for tensor in in_order if tensor.end > self.size), None):
            raise damaged(self.path, f"tensor {beyond.name!r} ends at byte {beyond.end:,} of {self.size:,}")
        for before, after in pairwise(in_order):
            if after.start < before.end:
                raise damaged(self.path, f"tensors {before.name!r} and {after.name!r} overlap")
        by_name = {tensor.name: tensor for tensor in tensors}
        digest = hashlib.sha256(f"{self.size} {changed_ns}".encode() + self.data[:end])
        return GgufFile(self.path, fields, by_name, self.size, digest.hexdigest())

    def take(self, size: int) -> bytearray:
        start, self.at = self.at, self.at + size
        while self.at > len(self.data):
            if self.at > min(self.size, MAX_HEADER_BYTES) or not (chunk := next(self.chunks, None)):
                limit = "the end of the file" if self.size <= MAX_HEADER_BYTES else "any sensible size"
                raise damaged(self.path, f"its header runs past {limit}")
            self.data += chunk
        return self.data[start : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, what: str, most: int = MAX_ENTRIES) -> int:
        count = self.number("Q")
        if count > min(most, self.entries_left):
            raise damaged(self.path, f"its header claims {count:,} {what}")
        self.entries_left -= count
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self.values(self.number("I"), self.count("items in a list"))
        [value] = self.values(kind, 1)
        # The shortest decimal that rounds to it is the number that was in the config: 1e-06, not 9.99999997e-07.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in SCALARS:
            raise damaged(self.path, f"its header has a value of the unknown type {kind}")
        return list(self.numbers(SCALARS[GGUFValueType(kind)], count))

    def tensor(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, rank = self.text()[:200], self.number("I")
        if not 1 <= rank <= 4:
            raise damaged(self.path, f"tensor {name!r} has {rank} axes")
        shape, number, offset = self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q")
        if number not in GGML_QUANT_SIZES:
            kind = "F8_E4M3" if number == FP8_TYPE else f"the unknown type {number}"
            raise unsupported(self.path, f"holds {name!r} as {kind}")
        kind_of_block = GGMLQuantizationType(number)
        if not _is_decodable(kind_of_block):
            raise unsupported(self.path, f"holds {name!r} as {kind_of_block.name}")
        if not all(0 < size < 2**31 for size in shape) or shape[-1] % GGML_QUANT_SIZES[kind_of_block][0]:
            raise damaged(self.path, f"{kind_of_block.name} tensor {name!r} has shape {list(shape)}")
        return name, kind_of_block, shape, offset
