"""The token mixers' operations, and the draw, for several streams at once, with their rows end to end.

Each gives what the operation for one stream gives, stream by stream. Counts and positions are int32 [streams].
"""

from itertools import pairwise

import mlx.core as mx

from clover_serve.kernels.operands import DeltaWeights, HeadWeights, Offsets, Recurrent, SamplingArrays
from .attention import attend, attend_own, join_heads, split_heads, times_cache
from .recurrence import delta_step
from .sampling import draw


def delta_batch(
    projected: mx.array,
    offsets: Offsets,
    states: tuple[Recurrent, ...],
    kept: mx.array,
    weights: DeltaWeights,
) -> tuple[mx.array, list[Recurrent]]:
    """`delta_step` for each stream."""
    steps = [delta_step(projected[rows], states[i], kept[i : i + 1], weights) for i, rows in streams(offsets)]
    return mx.concatenate([out for out, _ in steps]), [state for _, state in steps]


def split_batch(
    projected: mx.array, offsets: Offsets, positions: mx.array, heads: HeadWeights
) -> tuple[mx.array, mx.array]:
    """`split_heads` for each stream."""
    cuts = [split_heads(projected[rows], positions[i : i + 1], heads) for i, rows in streams(offsets)]
    queries, fresh = (mx.concatenate(list(parts), axis=-2) for parts in zip(*cuts, strict=True))
    return queries, fresh


def attend_batch(
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    caches: tuple[mx.array, ...],
    lengths: mx.array,
    gates: mx.array | None,
    layer: int,
    causal: bool,
    window: int | None,
) -> mx.array:
    """`attend` for each stream. The caches may differ in capacity."""
    attended = []
    for i, rows in streams(offsets):
        own = queries[:, rows], fresh[..., rows, :], caches[i], lengths[i : i + 1]
        attended.append(attend(*own, None if gates is None else gates[rows], layer, causal, window))
    return mx.concatenate(attended)


def attend_shared(
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    prefix: mx.array,
    prefix_length: int,
    tails: tuple[mx.array, ...],
    lengths: mx.array,
    gates: mx.array | None,
    causal: bool,
) -> mx.array:
    """`attend` for streams whose first `prefix_length` keys and values lie in one cache, which is read once.

    Each stream's others are the first `lengths` rows of its tail. All these caches have one layer.
    """
    prefix = prefix[:, :, :, :prefix_length]
    scores = times_cache(queries, prefix, 0, keys=True).astype(mx.float32) * queries.shape[2] ** -0.5
    shared = times_cache(mx.softmax(scores, axis=-1).astype(queries.dtype), prefix, 0, keys=False)
    parts = [
        attend_own(queries[:, rows], fresh[..., rows, :], tails[i], lengths[i : i + 1], 0, causal, None)
        for i, rows in streams(offsets)
    ]
    own, own_total = (mx.concatenate(list(each), axis=1) for each in zip(*parts, strict=True))
    own_share = mx.sigmoid(own_total - mx.logsumexp(scores, axis=-1, keepdims=True))
    return join_heads((own_share * own + (1 - own_share) * shared).astype(queries.dtype), gates)


def draw_batch(
    logits: tuple[mx.array, ...], anchors: tuple[mx.array, ...], samplings: tuple[SamplingArrays | None, ...]
) -> mx.array:
    """`draw` for each stream, at the positions that follow its anchor's, which is int32 [1]."""
    drawn = [
        draw(own, anchor + mx.arange(1, own.shape[0] + 1), sampling)
        for own, anchor, sampling in zip(logits, anchors, samplings, strict=True)
    ]
    return mx.concatenate(drawn)


def streams(offsets: Offsets) -> list[tuple[int, slice]]:
    """Each stream's index and rows."""
    return [(index, slice(*bounds)) for index, bounds in enumerate(pairwise(offsets))]
