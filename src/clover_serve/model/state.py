"""What one sequence has committed to the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import mlx.core as mx

from ..kernels.operands import MAX_STEP_ROWS, Recurrent
from .positions import ImageEmbeddings, RopeAngles
from .scratch import ScratchBudget
from .segment import ForwardOutput, Kind

CACHE_ROW_MULTIPLE = 256


def int32(*values: int) -> mx.array:
    return mx.array(list(values), dtype=mx.int32)


def copy_rows(cache: mx.array, start: int, end: int) -> mx.array:
    """A plain slice would keep the whole buffer alive, and stop MLX from updating it in place."""
    return mx.contiguous(cache[:, :, :, start:end])


def whole_tiles(rows: int) -> int:
    return -(-rows // CACHE_ROW_MULTIPLE) * CACHE_ROW_MULTIPLE


def cache_capacity(rows: int, smallest: int, context: int) -> int:
    """Caches double, as each size needs its own traces. The largest has room for passes past the context's end."""
    capacity = max(smallest, 1)
    while capacity < rows:
        capacity *= 2
    return capacity if capacity < context else whole_tiles(max(context + 2 * MAX_STEP_ROWS, rows))


DrafterState = dict[str, mx.array]
"""What a drafter needs to carry on from a position, under keys of its own."""


@dataclass(frozen=True, eq=False)
class RestorePoint:
    """With the first `length` keys and values, all that a sequence needs to carry on from there.

    No pass writes to these arrays, so a point shares them with the state that it was taken from.
    """

    length: int
    recurrent: Sequence[Recurrent]
    kept: int
    drafter_state: DrafterState

    @property
    def arrays(self) -> list[mx.array]:
        return [*chain.from_iterable(self.recurrent), *self.drafter_state.values()]

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass
class SequenceState:
    """A pass writes its keys and values past `length`, where they mean nothing until a commit moves it."""

    recurrent: list[Recurrent]  # per DeltaNet layer
    caches: list[mx.array]  # per attention layer: [1, 2, KV heads, capacity, head dim]
    kept: mx.array  # int32 [1]: how many of the tapes' rows were accepted
    length: mx.array  # int32 [1]: the tokens committed, those rows included
    context: int
    lag: int = 0  # how far the next row's position is behind `length`, because of images

    @property
    def position(self) -> mx.array:
        """int32 [1]: where the next row stands, for the rotary embedding."""
        return self.length - self.lag if self.lag else self.length

    def commit_chunk(self, output: ForwardOutput, end: int) -> None:
        self.recurrent, self.kept, self.length = list(output.recurrent), int32(0), int32(end)

    def commit_step(self, output: ForwardOutput, count: mx.array) -> None:
        """Keep the first `count` rows. The rest need no undoing."""
        self.recurrent, self.kept, self.length = list(output.recurrent), count, self.length + count

    def restore(self, point: RestorePoint) -> None:
        """The caches must already hold the point's keys and values."""
        self.recurrent, self.kept, self.length = list(point.recurrent), int32(point.kept), int32(point.length)

    def write_rows(self, slot: int, rows: mx.array, start: int) -> None:
        self.caches[slot] = mx.slice_update(self.caches[slot], rows, int32(start), axes=(3,))

    def reserve(self, rows: int) -> None:
        for slot, cache in enumerate(self.caches):
            if (capacity := cache.shape[3]) >= rows:
                return
            more = cache_capacity(rows, capacity, self.context) - capacity
            self.caches[slot] = mx.pad(cache, [(0, 0), (0, 0), (0, 0), (0, more), (0, 0)])
            mx.eval(self.caches[slot])  # so that only one layer at a time is held twice

    @property
    def capacity(self) -> int:
        return int(self.caches[0].shape[3]) if self.caches else whole_tiles(self.context)

    @property
    def arrays(self) -> list[object]:
        return [self.recurrent, self.caches, self.length]


class SegmentInputs(NamedTuple):
    """A segment as a compiled pass takes it: arrays and plain values. Layers replace the lists' entries."""

    kind: Kind
    tokens: mx.array
    live: mx.array | None
    chunk_start: int  # 0 unless this is a chunk, since a plain value is part of a trace's key
    length: mx.array
    position: mx.array
    kept: mx.array
    recurrent: list[Recurrent]
    caches: list[mx.array]
    cuts: tuple[int, ...]
    at_cuts: list[list[Recurrent]]  # [cut][layer], filled as the pass goes
    embeddings: ImageEmbeddings | None  # only a chunk has these two, and no chunk is compiled
    angles: RopeAngles | None  # in place of `position`
    budget: ScratchBudget | None  # the whole pass's. A compiled pass is short, and has none

    @property
    def rows(self) -> int:
        return int(self.tokens.shape[0])
