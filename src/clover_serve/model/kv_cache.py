"""The KV cache: the keys and values that attention layers keep of a sequence's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.kernels.packed import packed_bits, packed_width

CAPACITY_MULTIPLE = 256
LARGEST_DOUBLING = 8192
ROWS = 3  # the axis


class KVCache(NamedTuple):
    """Keys and values, a row for each token. The target has one for each attention layer.

    It is a value, so a compiled pass can take and return it. MLX still writes in place, but only to a buffer that
    nothing else holds: so replace a cache with the result of `written`, and keep no other name for it.
    """

    # [layers, 2, KV heads, capacity, head dim or packed words], as the kernels and the disk take it
    array: mx.array

    @classmethod
    def empty(
        cls, layers: int, heads: int, capacity: int, dim: int, dtype: mx.Dtype, bits: int | None = None
    ) -> "KVCache":
        """Raises CloverError if heads of that size cannot be packed to `bits`."""
        width, dtype = (packed_width(dim, bits), mx.uint32) if bits else (dim, dtype)
        return cls(mx.zeros((layers, 2, heads, capacity, width), dtype))

    @classmethod
    def joined(cls, runs: Sequence["KVCache"]) -> "KVCache":
        return cls(mx.concatenate([run.array for run in runs], axis=ROWS))

    @property
    def capacity(self) -> int:
        return self.array.shape[ROWS]

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.capacity

    @property
    def bits(self) -> int:
        """The width of its codes under `--kv-bits`, or 0."""
        return packed_bits(self.array)

    def unpacked_bytes(self, rows: int, dim: int, dtype: mx.Dtype) -> int:
        """The scratch that it takes to read so many rows as floats."""
        return 2 * self.array.shape[2] * rows * dim * dtype.size if self.bits else 0

    def written(self, rows: "KVCache", start: mx.array) -> "KVCache":
        """With these rows from `start` (int32 [1]) on."""
        return KVCache(mx.slice_update(self.array, rows.array, start, axes=(ROWS,)))

    def view(self, start: int, end: int) -> "KVCache":
        """Some rows, for use at once: they keep the whole buffer alive, and stop MLX from updating it in place."""
        return KVCache(self.array[:, :, :, start:end])

    def copy(self, start: int, end: int) -> "KVCache":
        return KVCache(mx.contiguous(self.view(start, end).array))

    def grown(self, capacity: int) -> "KVCache":
        return KVCache(mx.pad(self.array, [(0, 0)] * ROWS + [(0, capacity - self.capacity), (0, 0)]))

    def shifted(self, rows: int) -> "KVCache":
        """Without its first rows. The others move to the front."""
        return KVCache(mx.roll(self.array, -rows, axis=ROWS))


@dataclass(eq=False)
class KVBuffer:
    """A sequence's KV caches in all of the target's attention layers.

    Its first `start` tokens may lie in a prefix: another buffer, which several sequences share and none writes.
    Its own layers are then a private tail. Rows move a layer at a time, so only one layer is ever held twice.
    """

    layers: list[KVCache]
    capacity: int  # of its own layers
    token_bytes: int
    smallest: int  # the least capacity without a prefix, which is the one that the warm-up has traced
    context: int
    prefix: "KVBuffer | None" = None
    start: int = 0

    @property
    def end(self) -> int:
        """The position after the last token that it has room for."""
        return self.start + self.capacity

    @property
    def nbytes(self) -> int:
        """Without its prefix."""
        return self.capacity * self.token_bytes

    def capacity_for(self, tokens: int, start: int) -> int:
        """The capacity for a running sequence of that length, with `start` of its tokens in a prefix."""
        return cache_capacity(
            tokens - start, CAPACITY_MULTIPLE if start else self.smallest, self.context - start
        )

    def pieces(self, slot: int, start: int, end: int) -> list[KVCache]:
        """Views of one layer's rows between two positions: those in the prefix, and those in the tail."""
        pieces = self.prefix.pieces(slot, start, min(end, self.start)) if self.prefix else []
        first, last = max(start, self.start), min(end, self.end)
        return (
            [*pieces, self.layers[slot].view(first - self.start, last - self.start)]
            if first < last
            else pieces
        )

    def write(self, slot: int, rows: KVCache, position: int) -> None:
        self.layers[slot] = self.layers[slot].written(rows, mx.array([position - self.start]))

    def reserve(self, tokens: int) -> None:
        if tokens > self.end:
            self.move(self.capacity_for(tokens, self.start), self.prefix, self.start)

    def alias(self) -> "KVBuffer":
        """Another buffer with the same arrays. Writing to either copies them, so `move` it first."""
        return replace(self, layers=list(self.layers))

    def move(self, capacity: int, prefix: "KVBuffer | None", start: int, consume: bool = False) -> None:
        """Copy its rows from `start` on to new layers. If `consume`, its old prefix is freed along the way."""
        for slot in range(len(self.layers)):
            self.layers[slot] = self._copy(slot, start, capacity)
            if consume and self.prefix:
                self.prefix.layers[slot] = KVCache(mx.array([]))
        self.capacity, self.prefix, self.start = capacity, prefix, start

    def freeze(self, start: int, capacity: int) -> "KVBuffer":
        """Move its first `start` tokens to a new prefix, and return that."""
        prefix = replace(self, layers=[], capacity=start, prefix=None, start=0)
        for slot in range(len(self.layers)):
            prefix.layers.append(self._copy(slot, 0, start))
            self.layers[slot] = self._copy(slot, start, capacity)
        self.capacity, self.prefix, self.start = capacity, prefix, start
        return prefix

    def _copy(self, slot: int, start: int, rows: int) -> KVCache:
        pieces, like = self.pieces(slot, start, start + rows), self.layers[slot].array
        shape = (*like.shape[:ROWS], rows - sum(piece.capacity for piece in pieces), like.shape[-1])
        zeros = KVCache(mx.broadcast_to(mx.array(0, like.dtype), shape))
        copy = KVCache.joined([*pieces, zeros]) if pieces else KVCache(mx.zeros(shape, like.dtype))
        mx.eval(copy)
        return copy


def whole_tiles(rows: int) -> int:
    return -(-rows // CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE


def cache_capacity(rows: int, smallest: int, context: int) -> int:
    """One of a few sizes, as each needs its own traces. Caches double to 16K rows, then grow by 8K to 32K at a time.

    The largest has room for passes past the context's end.
    """
    capacity = max(smallest, 1)
    while capacity < rows:
        quarter = 1 << max(capacity.bit_length() - 3, 0)
        capacity += min(capacity, max(LARGEST_DOUBLING, quarter))
    return capacity if capacity < context else whole_tiles(max(context + 2 * MAX_DECODE_TOKENS, rows))
