"""The target's gated attention."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import mlx.core as mx

from clover_serve.kernels import Kernels, reference
from clover_serve.kernels.buckets import FUSED, Bucket
from clover_serve.kernels.operands import MAX_DECODE_TOKENS, HeadWeights, Matrix, Projection
from clover_serve.kernels.reference.dense import rms_norm
from .batch import ForwardBatch, SegmentInputs, StreamGroup
from .kv_cache import ROWS, KVCache
from .positions import RopeAngles
from .scratch import ScratchBudget, score_bytes
from .segment import join_rows

FUSED_AREA = 2**27
"""Queries times keys in one launch. At Clover's widths that is 2 TFLOP, or about 0.3 s on an M4 Pro."""

BATCHED = {"split_heads", "split_batch", "attend", "attend_batch"}
"""Streams share launches only while all of these have tuned kernels. Each pair is one source, so they fail together."""


@dataclass(frozen=True)
class Attention:
    """An attention layer between its norms."""

    slot: int  # in SequenceState.caches
    in_proj: Projection
    heads: HeadWeights
    out_proj: Matrix

    def empty_cache(self, capacity: int, dtype: mx.Dtype, bits: int | None) -> KVCache:
        return KVCache.empty(1, self.heads.kv_heads, capacity, self.heads.key_norm.size, dtype, bits)

    def __call__(self, kernels: Kernels, projected: mx.array, batch: ForwardBatch) -> mx.array:
        if batch.groups:
            return batch.map_groups(partial(self.mix, kernels), partial(self.mix_group, kernels), projected)
        return batch.map(partial(self.mix, kernels), projected)

    def mix_group(self, kernels: Kernels, projected: mx.array, group: StreamGroup) -> mx.array:
        """Several verifies at once. Only the writes to their caches are apart."""
        offsets, slot = group.offsets, self.slot
        if not (group.segments[0].prefix or kernels.tuned.keys() >= BATCHED):
            return ForwardBatch(group.segments).map(partial(self.mix, kernels), projected)
        queries, fresh = kernels.split_batch(projected, offsets, group.positions, self.heads)
        if bits := group.segments[0].caches[slot].bits:
            queries, fresh = kernels.pack_heads(queries, fresh, bits)
        caches = self.store(kernels, list(mx.split(fresh, offsets[1:-1], ROWS)), group.segments)
        if group.segments[0].prefix:
            return self.attend_shared(kernels, queries, fresh, caches, projected, group)
        return kernels.attend_batch(queries, offsets, fresh, caches, group.lengths, projected, 0, True, None)

    def mix(self, kernels: Kernels, projected: mx.array, segment: SegmentInputs, first: int = 0) -> mx.array:
        """Every row is stored. Of a prefill, only those from `first` on attend."""
        if segment.angles is None:
            queries, fresh = kernels.split_heads(projected, segment.position, self.heads)
        else:
            queries, fresh = self.split_rotated(projected, segment.angles)
        if bits := segment.caches[self.slot].bits:
            # Fresh rows are read rounded too, or a token would look different to the drafts that share its pass.
            queries, fresh = kernels.pack_heads(queries, fresh, bits)
        cache = KVCache(*self.store(kernels, [fresh], [segment]))
        if segment.prefix and segment.rows <= MAX_DECODE_TOKENS:
            alone = StreamGroup.of([segment], 0)
            mixed = self.attend_shared(kernels, queries, fresh, (cache.array,), projected, alone)
            return mixed[first:] if first else mixed
        if segment.kind == "prefill":
            assert segment.budget is not None
            if segment.prefix:  # stock attention takes one array, so this layer's are joined in scratch
                tail = cache.view(0, segment.prefill_start + segment.rows - segment.prefix_length)
                cache = KVCache.joined([*segment.prefix.pieces(self.slot, 0, segment.prefix_length), tail])
                segment.budget.charge(cache.nbytes, cache)
            if first:
                queries, projected = queries[:, first:], projected[first:]
            return attend_in_tiles(
                kernels, queries, cache, projected, segment.prefill_start + first, segment.budget
            )
        if segment.host_length is not None:
            return kernels.attend_chunk(queries, cache.array, segment.host_length, projected)
        return kernels.attend(
            queries, fresh, cache.array, segment.length, projected, 0, segment.kind == "decode", None
        )

    def store(
        self, kernels: Kernels, fresh: list[mx.array], segments: list[SegmentInputs]
    ) -> tuple[mx.array, ...]:
        """Write each segment's rows, unless they are a block's, and return the caches to attend to.

        A verify reads its own rows from `fresh`. So a back end that computes at once need not wait for the write.
        """
        caches = []
        for rows, segment in zip(fresh, segments, strict=True):
            before = segment.caches[self.slot]
            if segment.kind != "block":
                segment.caches[self.slot] = before.written(KVCache(rows), segment.length)
            unwritten = segment.kind == "decode" and kernels.replaying
            caches.append((before if unwritten else segment.caches[self.slot]).array)
        return tuple(caches)

    def attend_shared(
        self,
        kernels: Kernels,
        queries: mx.array,
        fresh: mx.array,
        tails: tuple[mx.array, ...],
        gates: mx.array,
        group: StreamGroup,
    ) -> mx.array:
        """The tuned kernel is built on `attend`'s, so it is not used where that is switched off."""
        first = group.segments[0]
        assert first.prefix is not None
        prefix = first.prefix.layers[self.slot].array, first.prefix_length
        attend = kernels.attend_shared if "attend" in kernels.tuned else reference.attend_shared
        return attend(
            queries, group.offsets, fresh, *prefix, tails, group.lengths, gates, first.kind != "block"
        )

    def split_rotated(self, projected: mx.array, angles: RopeAngles) -> tuple[mx.array, mx.array]:
        """As `split_heads`, for rows whose positions do not simply count up."""
        heads, dtype = self.heads, projected.dtype
        cut = projected.reshape(projected.shape[0], -1, heads.key_norm.size).swapaxes(0, 1)
        gated, keys, values = mx.split(cut, [2 * heads.query_heads, 2 * heads.query_heads + heads.kv_heads])
        queries = angles.rotate(rms_norm(gated[::2], heads.query_norm, heads.eps)).astype(dtype)
        keys = angles.rotate(rms_norm(keys, heads.key_norm, heads.eps)).astype(dtype)
        return queries, mx.stack([keys, values])[None]


def attend_in_tiles(
    kernels: Kernels, queries: mx.array, cache: KVCache, gates: mx.array, start: int, budget: ScratchBudget
) -> mx.array:
    """A prefill's attention, for as many queries at a time as the budget has room for the scores of.

    That also keeps each launch short for the GPU's watchdog, however long the prefill and its context are. Fused
    attention holds no scores, so only the watchdog bounds its tiles.
    """
    (heads, rows, dim), limit = queries.shape, budget.limit
    keys = start + rows
    per_row = keys * score_bytes(heads, queries.dtype)
    unpacked = cache.unpacked_bytes(keys, dim, queries.dtype)
    most_rows = max(max(limit - unpacked, limit // 2) // per_row, 1)
    if all(kernels.chosen(Bucket.of("attend_chunk", rows, end)) == FUSED for end in (start, keys)):
        most_rows = max(most_rows, FUSED_AREA // keys)
    count, tiles = -(-rows // most_rows), []
    for first, last in pairwise(rows * index // count for index in range(count + 1)):
        own = (queries, gates) if count == 1 else (queries[:, first:last], gates[first:last])
        tiles.append(kernels.attend_chunk(own[0], cache.array, start + first, own[1]))
        budget.charge((last - first) * per_row + unpacked, tiles[-1])
    return join_rows(tiles)
