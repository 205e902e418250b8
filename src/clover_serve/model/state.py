"""A sequence's state in the target, and the restore points taken from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import mlx.core as mx

from clover_serve.kernels.operands import Recurrent
from .kv_cache import KVBuffer, KVCache
from .segment import ForwardOutput


def int32(*values: int) -> mx.array:
    return mx.array(list(values), dtype=mx.int32)


DrafterState = dict[str, mx.array]
"""What a drafter needs to carry on from a position, under keys of its own."""


@dataclass(frozen=True, eq=False)
class RestorePoint:
    """A checkpoint of a sequence. With the first `length` keys and values, it is all that is needed to carry on.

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
    """What one sequence has committed to the target: its KV caches and recurrent states.

    A pass writes its keys and values past `length`, where they mean nothing until a commit moves it.
    """

    recurrent: list[Recurrent]  # per DeltaNet layer
    kv: KVBuffer
    kept: mx.array  # int32 [1]: how many of the tapes' rows were accepted
    length: mx.array  # int32 [1]: the tokens committed, those rows included
    lag: int = 0  # how far the next row's position is behind `length`, because of images

    @property
    def position(self) -> mx.array:
        """int32 [1]: where the next row stands, for the rotary embedding."""
        return self.length - self.lag if self.lag else self.length

    def commit_prefill(self, output: ForwardOutput, end: int) -> None:
        self.recurrent, self.kept, self.length = list(output.recurrent), int32(0), int32(end)

    def commit_decode(self, output: ForwardOutput, count: mx.array) -> None:
        """Keep the first `count` rows. The rest need no undoing."""
        self.recurrent, self.kept, self.length = list(output.recurrent), count, self.length + count

    def restore(self, point: RestorePoint) -> None:
        """The caches must already hold the point's keys and values."""
        self.recurrent, self.kept, self.length = list(point.recurrent), int32(point.kept), int32(point.length)

    @property
    def caches(self) -> list[KVCache]:
        """Those that it writes, one for each attention layer."""
        return self.kv.layers

    @property
    def capacity(self) -> int:
        """The positions that it has room for, rounded up to a size of cache if it has a prefix."""
        return self.kv.capacity_for(self.kv.end, 0) if self.kv.prefix else self.kv.capacity

    @property
    def arrays(self) -> list[object]:
        return [self.recurrent, self.caches, self.length]
