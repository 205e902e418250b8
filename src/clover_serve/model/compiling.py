"""How a pass of the target is compiled: whole, piecewise, or not at all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import mlx.core as mx

from clover_serve.kernels.buckets import PIECEWISE, Bucket
from .batch import Forward, ForwardBatch, live_ends
from .segment import Segment

if TYPE_CHECKING:
    from .target import Target

COMPILED_SHARED_ROWS = 32
"""A shared pass of more rows is not compiled. Each count needs traces, and the device's time then hides the host's."""


def compiled_forward(
    target: "Target", segments: Sequence[Segment]
) -> Callable[[ForwardBatch], Forward] | None:
    """For the passes that decoding repeats. Other shapes vary too much to be worth a trace.

    A trace of a whole pass holds for one mix of widths and cache sizes, so only a lone sequence gets one.
    """
    kernels, first = target.kernels, segments[0]
    if len(segments) == 1 and not first.state.kv.prefix:
        attention = Bucket.of("attend", first.tokens.size, first.state.capacity)
        if first.kind == "step" and kernels.chosen(attention) == PIECEWISE:
            return partial(with_fused_attention, target)
        return None if first.kind == "chunk" else kernels.compiled(target.forward)
    verifies = {segment.kind for segment in segments} == {"step"}
    short = sum([segment.tokens.size for segment in segments]) <= COMPILED_SHARED_ROWS
    return partial(in_pieces, target) if kernels.compiling and verifies and short else None


def in_pieces(target: "Target", batch: ForwardBatch) -> Forward:
    if len(batch.segments) == 1:  # so that it meets the traces of a shared pass
        batch = batch._replace(live=live_ends(batch.segments))
    return target.forward(batch, piecewise=True)


def with_fused_attention(target: "Target", batch: ForwardBatch) -> Forward:
    """One verify, with MLX's fused attention. That takes no length, so the host must slice the keys for it.

    The host therefore waits for the last cycle before it builds this one, and starts the device half way.
    """
    [step] = batch.segments
    mx.async_eval(step.tokens)
    step = step._replace(host_length=int(step.length))

    def start_device(layer: int, result: mx.array) -> None:
        if layer == len(target.layers) // 2:
            mx.eval(step.tokens)  # a preview that still read the caches would have them copied
            mx.async_eval(result)

    return target.forward(ForwardBatch([step], live_ends([step])), True, start_device)
