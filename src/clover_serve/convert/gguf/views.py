"""One of the Hub's tensors, as a view of what a GGUF file stores. It is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from numpy.typing import NDArray

from clover_serve.convert.quantize import Floats
from .blocks import LAYOUTS, Codes
from .header import GgufTensor, damaged

Indices = NDArray[np.int64]
IndexMap = Callable[[Indices], Indices]
"""From places in the Hub's tensor to places in the stored one."""

SLICE_VALUES = 2**21


def as_stored(indices: Indices) -> Indices:
    return indices


@dataclass(frozen=True)
class HeadPermutation:
    """Where GGUF keeps each value head: every key head's first, then every second. The Hub groups them."""

    key_heads: int
    value_heads: int
    size: int  # entries to a head
    start: int = 0  # entries before the first head

    def __call__(self, indices: Indices) -> Indices:
        head, within = np.divmod(indices - self.start, self.size)
        key_head, member = np.divmod(head, self.value_heads // self.key_heads)
        moved = self.start + (member * self.key_heads + key_head) * self.size + within
        return np.where(indices < self.start, indices, moved)


@dataclass(frozen=True)
class RowRun:
    """Rows `first` to `first + count` of each expert, or of the one matrix, in a fused tensor."""

    first: int
    count: int
    period: int

    def __call__(self, indices: Indices) -> Indices:
        return indices // self.count * self.period + self.first + indices % self.count


@dataclass(frozen=True)
class TensorView:
    """A tensor of the pack, and how to compute its rows from a GGUF tensor."""

    name: str  # in the pack
    stored: GgufTensor
    shape: tuple[int, ...]  # in the pack
    matrix: bool  # whether the loader would take it quantized
    rows: IndexMap = as_stored
    columns: HeadPermutation | None = None
    undo: Callable[[Floats], Floats] | None = None  # of what the converter did to each value
    second_scale: GgufTensor | None = None  # one multiplier, or one for each expert
    siblings: tuple[GgufTensor, ...] = ()  # of a small tensor that is stored as several of one shape
    sibling_axis: int = 0  # along which they are stacked

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def width(self) -> int:
        return self.stored.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self, values: int = SLICE_VALUES) -> Iterator[Indices]:
        count = self.size // self.width
        step = max(values // self.width, 1)
        return (np.arange(start, min(start + step, count)) for start in range(0, count, step))

    def values(self, rows: Indices) -> Floats:
        if self.siblings:
            whole = np.stack([all_values(each) for each in (self.stored, *self.siblings)], self.sibling_axis)
            return whole.reshape(-1, self.width)[rows]
        with np.errstate(all="ignore"):
            values = decode(self.stored, self.rows(rows))
            if self.columns:
                values = values[:, self.columns(np.arange(self.width))]
            if self.second_scale:
                values = values * self.multipliers()[rows // (self.size // self.width // self.experts), None]
            return finite(self.undo(values) if self.undo else values, self.stored)

    def codes(self, rows: Indices) -> Codes:
        """Without the second scale. Heads that are moved between columns must be whole groups."""
        layout, block_bytes = LAYOUTS[self.stored.type], GGML_QUANT_SIZES[self.stored.type][1]
        with np.errstate(all="ignore"):
            unpacked = layout.unpack(self.stored.read(self.rows(rows)).reshape(-1, block_bytes))
        arrays: list[NDArray[Any]] = [array.reshape(len(rows), -1) for array in unpacked if array is not None]
        if self.columns:
            columns = self.columns(np.arange(self.width))
            groups = columns[:: layout.group_size] // layout.group_size
            arrays = [arrays[0][:, columns], *(array[:, groups] for array in arrays[1:])]
        return Codes(arrays[0], *(finite(array, self.stored) for array in arrays[1:]))

    @property
    def experts(self) -> int:
        return math.prod(self.shape[:-2])

    def multipliers(self) -> Floats:
        """The second scale of each expert, or of the one matrix."""
        assert self.second_scale is not None
        return np.broadcast_to(all_values(self.second_scale).reshape(-1), (self.experts,))


def decode(stored: GgufTensor, rows: Indices) -> Floats:
    values: Floats = dequantize(stored.read(rows), stored.type)
    return values.astype(np.float32, copy=False)


def all_values(stored: GgufTensor) -> Floats:
    """For small tensors."""
    with np.errstate(all="ignore"):
        return finite(decode(stored, np.arange(stored.rows)), stored).reshape(stored.shape)


def finite(values: Floats, stored: GgufTensor) -> Floats:
    if not np.isfinite(values).all():
        raise damaged(stored.path, f"tensor {stored.name!r} holds a value that is not a number")
    return values
