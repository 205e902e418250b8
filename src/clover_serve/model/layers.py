"""The target's sublayers. Projections and experts see all of a pass's rows; mixing sees one segment's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import mlx.core as mx

from ..kernels import Kernels
from ..kernels.operands import TAPE_ROWS, DeltaWeights, Matrix, PreviewWeights, Projection, Recurrent
from .attention import Attention
from .segment import join_rows, split_rows
from .state import SegmentInputs, int32


def project(kernels: Kernels, x: mx.array, projection: Projection) -> mx.array:
    products = [kernels.linear(x, matrix) for matrix in projection]
    return products[0] if len(products) == 1 else mx.concatenate(products, axis=-1)


def by_part(x: mx.array, parts: Sequence[SegmentInputs]) -> list[tuple[mx.array, SegmentInputs]]:
    return list(zip(split_rows(x, [part.rows for part in parts]), parts, strict=True))


@dataclass(frozen=True)
class DeltaNet:
    slot: int  # in State.recurrent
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

    def mix(self, kernels: Kernels, projected: mx.array, part: SegmentInputs) -> mx.array:
        state = part.recurrent[self.slot]
        if part.kind == "block":
            assert self.preview is not None
            return kernels.delta_preview(projected, state, part.kept, self.weights, self.preview)
        recur = kernels.delta_chunk if part.kind == "chunk" else kernels.delta_step
        pieces, outs, kept = mx.split(projected, list(part.cuts)) if part.cuts else [projected], [], part.kept
        for rows, at_cut in zip_longest(pieces, part.at_cuts):
            out, state = recur(rows, state, kept, self.weights)
            outs.append(out)
            if at_cut is not None:
                at_cut.append(state)
                kept = int32(0)
        part.recurrent[self.slot] = state
        return join_rows(outs)


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def __call__(self, kernels: Kernels, x: mx.array, parts: Sequence[SegmentInputs] = ()) -> mx.array:
        return kernels.linear(kernels.gated_linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Moe:
    """The shared expert is the banks' last entry if it has the others' shape and format, else `apart`."""

    router: Projection  # the experts' scores, then the shared expert's gate
    gate_up: Matrix
    down: Matrix
    apart: Mlp | None
    experts: int
    top_k: int
    shared: bool
    coreset_top_p: float | None

    def __call__(self, kernels: Kernels, x: mx.array, parts: Sequence[SegmentInputs] = ()) -> mx.array:
        """Without parts, the rows are causal and all live."""
        logits = project(kernels, x, self.router)
        routes = [
            self.route(kernels, *each) for each in (by_part(logits, parts) if parts else [(logits, None)])
        ]
        ids, weights = (join_rows(arrays) for arrays in zip(*routes, strict=True))
        if self.apart is None:
            return self.weighted_sum(kernels, x, ids, weights, parts)
        routed = self.weighted_sum(kernels, x, ids[:, :-1], weights[:, :-1], parts)
        return (routed + weights[:, -1:] * self.apart(kernels, x)).astype(x.dtype)

    def weighted_sum(
        self, kernels: Kernels, x: mx.array, ids: mx.array, weights: mx.array, parts: Sequence[SegmentInputs]
    ) -> mx.array:
        return kernels.experts(x, ids, weights, self.gate_up, self.down)

    def route(
        self, kernels: Kernels, logits: mx.array, part: SegmentInputs | None
    ) -> tuple[mx.array, mx.array]:
        top_p = self.coreset_top_p if part and part.kind == "block" else None
        return kernels.route(
            logits, part.live if part else None, self.experts, self.top_k, self.shared, top_p
        )


@dataclass(frozen=True)
class Layer:
    input_norm: mx.array
    mixer: DeltaNet | Attention
    post_norm: mx.array
    mlp: Mlp | Moe
