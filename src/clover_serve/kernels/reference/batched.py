"""The token mixers' operations for several streams at once, with their rows end to end.

Each gives what the operation for one stream gives, stream by stream. Counts and positions are int32 [streams].
"""

from itertools import pairwise

import mlx.core as mx

from clover_serve.kernels.operands import DeltaWeights, HeadWeights, Offsets, Recurrent
from .attention import attend, split_heads
from .recurrence import delta_step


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


def streams(offsets: Offsets) -> list[tuple[int, slice]]:
    """Each stream's index and rows."""
    return [(index, slice(*bounds)) for index, bounds in enumerate(pairwise(offsets))]
