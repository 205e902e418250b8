"""The KV cache: the keys and values that attention layers keep of a sequence's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels.operands import MAX_STEP_ROWS
from clover_serve.kernels.packed import packed_bits, packed_width

CACHE_ROW_MULTIPLE = 256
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


def whole_tiles(rows: int) -> int:
    return -(-rows // CACHE_ROW_MULTIPLE) * CACHE_ROW_MULTIPLE


def cache_capacity(rows: int, smallest: int, context: int) -> int:
    """Caches double, as each size needs its own traces. The largest has room for passes past the context's end."""
    capacity = max(smallest, 1)
    while capacity < rows:
        capacity *= 2
    return capacity if capacity < context else whole_tiles(max(context + 2 * MAX_STEP_ROWS, rows))
