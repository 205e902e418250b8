"""The target's sublayers. Projections and experts see all of a pass's rows; mixers keep segments apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from operator import itemgetter

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import (
    TAPE_ROWS,
    DeltaWeights,
    Matrix,
    PreviewWeights,
    Projection,
    Recurrent,
)
from .attention import Attention
from .batch import ForwardBatch, SegmentInputs, StreamGroup
from .segment import join_rows
from .state import int32

Product = Callable[[mx.array, Matrix], mx.array]


def project(kernels: Kernels, x: mx.array, projection: Projection, linear: Product | None = None) -> mx.array:
    products = [(linear or kernels.linear)(x, matrix) for matrix in projection]
    return products[0] if len(products) == 1 else mx.concatenate(products, axis=-1)


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet layer between its norms: linear attention, with a recurrent state of fixed size."""

    slot: int  # in SequenceState.recurrent
    in_proj: Projection
    weights: DeltaWeights
    preview: PreviewWeights | None
    out_proj: Matrix

    def empty_state(self, dtype: mx.Dtype) -> Recurrent:
        weights = self.weights
        return Recurrent(
            memory=mx.zeros((weights.value_heads, weights.value_dim, weights.key_dim)),
            tape=mx.zeros((weights.history + TAPE_ROWS, weights.tape_columns), dtype),
        )

    def __call__(self, kernels: Kernels, projected: mx.array, batch: ForwardBatch) -> mx.array:
        if batch.groups and kernels.tuned.keys() >= {"delta_step", "delta_batch"}:
            return batch.map_groups(partial(self.mix, kernels), partial(self.mix_group, kernels), projected)
        return batch.map(partial(self.mix, kernels), projected)

    def mix_group(self, kernels: Kernels, projected: mx.array, group: StreamGroup) -> mx.array:
        """Several verifies at once."""
        before = tuple(map(itemgetter(self.slot), group.recurrent))
        out, after = kernels.delta_batch(projected, group.offsets, before, group.kept, self.weights)
        for layers, state in zip(group.recurrent, after, strict=True):
            layers[self.slot] = state
        return out

    def mix(self, kernels: Kernels, projected: mx.array, segment: SegmentInputs) -> mx.array:
        state = segment.recurrent[self.slot]
        if segment.kind == "block":
            assert self.preview is not None
            return kernels.delta_preview(projected, state, segment.kept, self.weights, self.preview)
        recur = kernels.delta_chunk if segment.kind == "prefill" else kernels.delta_step
        pieces = mx.split(projected, list(segment.cuts)) if segment.cuts else [projected]
        outs, kept = [], segment.kept
        for rows, at_cut in zip_longest(pieces, segment.at_cuts):
            out, state = recur(rows, state, kept, self.weights)
            outs.append(out)
            if at_cut is not None:
                at_cut.append(state)
                kept = int32(0)
        segment.recurrent[self.slot] = state
        return join_rows(outs)


@dataclass(frozen=True)
class Mlp:
    """A SwiGLU feed-forward layer."""

    gate_up: Matrix
    down: Matrix

    def __call__(self, kernels: Kernels, x: mx.array, batch: ForwardBatch | None = None) -> mx.array:
        return kernels.linear(kernels.gated_linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Moe:
    """A mixture of experts. The shared one is the banks' last if it has the others' shape and format, else `apart`."""

    router: Projection  # the experts' scores, then the shared expert's gate
    gate_up: Matrix
    down: Matrix
    apart: Mlp | None
    experts: int
    top_k: int
    shared: bool
    coreset_top_p: float | None

    def __call__(self, kernels: Kernels, x: mx.array, batch: ForwardBatch | None = None) -> mx.array:
        """Without a batch, the rows are causal and all live."""
        linear = kernels.linear if self.router[0].bits else kernels.router_linear
        logits = project(kernels, x, self.router, kernels.precise_linear if kernels.precise else linear)
        ids, weights = self.route(kernels, logits, batch)
        if self.apart is None:
            return self.weighted_sum(kernels, x, ids, weights, batch)
        routed = self.weighted_sum(kernels, x, ids[:, :-1], weights[:, :-1], batch)
        return (routed + weights[:, -1:] * self.apart(kernels, x)).astype(x.dtype)

    def weighted_sum(
        self, kernels: Kernels, x: mx.array, ids: mx.array, weights: mx.array, batch: ForwardBatch | None
    ) -> mx.array:
        return kernels.experts(x, ids, weights, self.gate_up, self.down)

    def route(
        self, kernels: Kernels, logits: mx.array, batch: ForwardBatch | None
    ) -> tuple[mx.array, mx.array]:
        """All rows at once, unless some are a block's: its coreset is its own."""
        shape = self.experts, self.top_k, self.shared
        if batch is None or all(segment.kind != "block" for segment in batch.segments):
            return kernels.route(logits, batch.live if batch else None, *shape, None)
        routes = [
            kernels.route(own, s.live, *shape, self.coreset_top_p if s.kind == "block" else None)
            for own, s in zip(batch.split(logits), batch.segments, strict=True)
        ]
        return join_rows([ids for ids, _ in routes]), join_rows([weights for _, weights in routes])


@dataclass(frozen=True)
class Layer:
    """A decoder layer: a token mixer, then a feed-forward layer, each behind a norm."""

    input_norm: mx.array
    mixer: DeltaNet | Attention
    post_norm: mx.array
    mlp: Mlp | Moe
