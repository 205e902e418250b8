"""How a pass of the target is compiled: whole, in pieces, or not at all."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.buckets import PIECEWISE, Bucket
from .attention import Attention
from .batch import Forward, ForwardBatch, live_ends
from .segment import Segment

if TYPE_CHECKING:
    from .target import Target

COMPILED_SHARED_TOKENS = 32
"""A shared pass of more rows is not compiled. Each count needs traces, and the device's time then hides the host's."""

EARLY_LAUNCHES = (3, 11, 23)
"""A verify with fused attention starts the device after these layers, so that it works while the host builds."""


def compiled_forward(
    target: "Target", segments: Sequence[Segment]
) -> Callable[[ForwardBatch], Forward] | None:
    """For the passes that decoding repeats. Other shapes vary too much to be worth a trace.

    A trace of a whole pass holds for one mix of widths and cache sizes, so only a lone sequence gets one.
    """
    kernels, first = target.kernels, segments[0]
    if len(segments) == 1 and kernels.replaying and first.kind == "decode":
        return partial(between_attentions, target, None)
    if len(segments) == 1 and not first.state.kv.prefix:
        if first.settled and fuses_attention(kernels, first):
            return partial(between_attentions, target, first.start)
        return None if first.kind == "prefill" else kernels.compiled(target.forward)
    verifies = {segment.kind for segment in segments} == {"decode"}
    short = sum([segment.tokens.size for segment in segments]) <= COMPILED_SHARED_TOKENS
    in_pieces = (kernels.compiling or kernels.replaying) and verifies and short
    return partial(between_mixers, target) if in_pieces else None


def fuses_attention(kernels: Kernels, verify: Segment) -> bool:
    """Whether MLX's fused attention is the fastest for it. That takes no length, so the host must slice the keys."""
    kv = verify.state.kv
    return not kv.prefix and kernels.chosen(Bucket.of("attend", verify.tokens.size, kv.capacity)) == PIECEWISE


def piece_maker(kernels: Kernels) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """What makes a piece fast on this back end: a replay, or a trace."""
    return kernels.replayed if kernels.replaying else kernels.compiled


def between_mixers(target: "Target", batch: ForwardBatch) -> Forward:
    """Each layer's mixer runs as it is, and what follows is a piece whose traces depend on the number of rows alone."""
    live = batch.live if len(batch.segments) > 1 else live_ends(batch.segments)
    (x, h), aux, rows_only = target.embed(batch), [], ForwardBatch([], live)
    fast = piece_maker(target.kernels)
    for index, layer in enumerate(target.layers):
        piece = fast(target.pieces[index, index + 1])
        x, h, more, _ = piece(x, layer.mixer(target.kernels, h, batch), rows_only)
        aux += more
    return h, aux, batch


def between_attentions(target: "Target", length: int | None, batch: ForwardBatch) -> Forward:
    """One verify, in pieces that run from one attention layer to the next. With its `length`, attention is fused."""
    [verify], layers = batch.segments, target.layers
    attending = verify._replace(host_length=length)
    cuts = {
        0,
        len(layers),
        *[index for index, layer in enumerate(layers) if isinstance(layer.mixer, Attention)],
    }
    (x, h), aux, fast = target.embed(batch), [], piece_maker(target.kernels)
    for first, stop in pairwise(sorted(cuts)):
        slots = [layer.mixer.slot for layer in layers[first + 1 : stop]]
        recurrent: list[Any] = [None] * len(verify.recurrent)
        for slot in slots:  # the others stay out of the piece's trace
            recurrent[slot] = verify.recurrent[slot]
        own = ForwardBatch(
            [verify._replace(caches=[], recurrent=recurrent, prefix=None, prefix_length=0)], batch.live
        )
        piece = fast(target.pieces[first, stop])
        x, h, more, [updated] = piece(x, layers[first].mixer.mix(target.kernels, h, attending), own)
        for slot in slots:
            verify.recurrent[slot] = updated[slot]
        aux += more
        if stop in EARLY_LAUNCHES:
            mx.async_eval(h)
    return h, aux, batch
