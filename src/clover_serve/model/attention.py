"""The target's gated attention, and its KV cache."""

from dataclasses import dataclass
from itertools import pairwise

import mlx.core as mx

from ..kernels import Kernels
from ..kernels.operands import HeadWeights, Matrix, Projection
from ..kernels.packed import packed_bits, packed_width
from ..kernels.reference.dense import rms_norm
from .positions import RopeAngles
from .scratch import score_bytes
from .segment import join_rows
from .state import SegmentInputs


@dataclass(frozen=True)
class Attention:
    slot: int  # in State.caches
    in_proj: Projection
    heads: HeadWeights
    out_proj: Matrix

    def empty_cache(self, capacity: int, dtype: mx.Dtype, bits: int | None) -> mx.array:
        """Rows lie on axis 3, and each stands alone. Raises CloverError if they cannot be packed to `bits`."""
        dim = self.heads.key_norm.shape[0]
        width, dtype = (packed_width(dim, bits), mx.uint32) if bits else (dim, dtype)
        return mx.zeros((1, 2, self.heads.kv_heads, capacity, width), dtype)

    def mix(self, kernels: Kernels, projected: mx.array, part: SegmentInputs) -> mx.array:
        if part.angles is None:
            queries, fresh = kernels.split_heads(projected, part.position, self.heads)
        else:
            queries, fresh = self.split_rotated(projected, part.angles)
        if bits := packed_bits(part.caches[self.slot]):
            # Fresh rows are read rounded too, or a token would look different to the drafts that share its pass.
            queries, fresh = kernels.pack_heads(queries, fresh, bits)
        if part.kind != "block":
            # MLX updates in place only a buffer that nothing else holds: so write first, and keep no other name.
            part.caches[self.slot] = mx.slice_update(part.caches[self.slot], fresh, part.length, axes=(3,))
        cache = part.caches[self.slot]
        if part.kind == "chunk":
            return attend_in_tiles(kernels, queries, cache, projected, part)
        return kernels.attend(queries, fresh, cache, part.length, projected, 0, part.kind == "step", None)

    def split_rotated(self, projected: mx.array, angles: RopeAngles) -> tuple[mx.array, mx.array]:
        """As `split_heads`, for rows whose positions do not simply count up."""
        heads, dtype = self.heads, projected.dtype
        cut = projected.reshape(projected.shape[0], -1, heads.key_norm.size).swapaxes(0, 1)
        gated, keys, values = mx.split(cut, [2 * heads.query_heads, 2 * heads.query_heads + heads.kv_heads])
        queries = angles.rotate(rms_norm(gated[::2], heads.query_norm, heads.eps)).astype(dtype)
        keys = angles.rotate(rms_norm(keys, heads.key_norm, heads.eps)).astype(dtype)
        return queries, mx.stack([keys, values])[None]


def attend_in_tiles(
    kernels: Kernels, queries: mx.array, cache: mx.array, gates: mx.array, part: SegmentInputs
) -> mx.array:
    """A chunk's attention, for as many queries at a time as the budget has room for the scores of.

    That also keeps each launch short for the GPU's watchdog, however long the chunk and its context are.
    """
    assert part.budget is not None
    (heads, rows, dim), start, limit = queries.shape, part.chunk_start, part.budget.limit
    keys = start + rows
    per_row = keys * score_bytes(heads, queries.dtype)
    unpacked = 2 * cache.shape[2] * keys * dim * queries.dtype.size if packed_bits(cache) else 0
    most_rows = max(max(limit - unpacked, limit // 2) // per_row, 1)
    count, tiles = -(-rows // most_rows), []
    for first, last in pairwise(rows * index // count for index in range(count + 1)):
        own = (queries, gates) if count == 1 else (queries[:, first:last], gates[first:last])
        tiles.append(kernels.attend_chunk(own[0], cache, start + first, own[1]))
        part.budget.charge((last - first) * per_row + unpacked, tiles[-1])
    return join_rows(tiles)
