"""What the drafters' networks have in common: the target's head, and caches of their own."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.model.config import AttentionShape
from clover_serve.model.kv_cache import CAPACITY_MULTIPLE, KVCache, whole_tiles
from clover_serve.model.segment import join_rows, split_rows
from clover_serve.model.state import int32

SAVED_TOKENS = 4096
"""Every restore point holds a copy of the drafter's cache, so of one without a window it keeps only this many rows."""


@dataclass(frozen=True)
class Head:
    """Some or all rows of the target's head."""

    matrix: Matrix
    tokens: mx.array  # int32: the token of each row


def read_out(kernels: Kernels, hidden: list[mx.array], heads: list[Head]) -> list[mx.array]:
    """Each stream's logits. A head's weights are read once for all the streams that use it."""
    logits: dict[int, mx.array] = {}
    for head in {id(head): head for head in heads}.values():
        users = [stream for stream, own in enumerate(heads) if own is head]
        rows = [hidden[stream] for stream in users]
        product = kernels.linear(join_rows(rows), head.matrix)
        logits.update(zip(users, split_rows(product, [h.shape[0] for h in rows]), strict=True))
    return [logits[stream] for stream in range(len(heads))]


class Window(NamedTuple):
    """The keys and values that some of a drafter's layers have made of a sequence's latest rows."""

    cache: KVCache
    first: mx.array  # int32 [1]: the position of the cache's first row

    def written(self, fresh: mx.array, position: mx.array) -> "Window":
        """With new rows from `position` on. Those of rejected drafts are never read, and get overwritten."""
        return Window(self.cache.written(KVCache(fresh), position - self.first), self.first)


@dataclass(frozen=True)
class KVCacheGroup:
    """A drafter's layers that see equally far back, and so share a Window. `--kv-bits` never rounds it."""

    name: str  # its key in a restore point's drafter state
    layers: int
    shape: AttentionShape
    sliding_window: int | None  # a row sees the keys fewer than this many positions away. None: all of them
    dtype: mx.Dtype

    @property
    def row_bytes(self) -> int:
        return self.layers * 2 * self.shape.kv_heads * self.shape.head_dim * self.dtype.size

    @property
    def saved_bytes(self) -> int:
        """No less than a restore point keeps. With a sliding window, it is also the size of the Window."""
        return self.capacity(SAVED_TOKENS) * self.row_bytes

    def capacity(self, target_capacity: int) -> int:
        """Without a sliding window it grows with the target's cache, so both need new traces at the same time."""
        return (
            target_capacity
            if self.sliding_window is None
            else whole_tiles(self.sliding_window + CAPACITY_MULTIPLE)
        )

    def new_window(self, first: int, target_capacity: int) -> Window:
        shape, capacity = self.shape, self.capacity(target_capacity)
        return Window(
            KVCache.empty(self.layers, shape.kv_heads, capacity, shape.head_dim, self.dtype), int32(first)
        )
