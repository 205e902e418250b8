"""The mixture of experts: choosing them, and running them."""

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Matrix
from .dense import accumulator_type, swiglu

SORTED_ROUTES = 1024
"""From this many routes on, MLX shares an expert's weights between neighbouring rows."""


def route(
    logits: mx.array, live: mx.array | None, count: int, top_k: int, shared: bool, coreset_top_p: float | None
) -> tuple[mx.array, mx.array]:
    """Choose each row's experts. Returns int32 ids and float32 weights, both [rows, slots].

    The first `count` columns of `logits` score the experts; ties go to the lower id. If `shared`, the next
    column gates the shared expert, which takes a last slot with the id `count`. Further columns are padding.
    Rows from `live` on are dead. In a shared pass it has an entry for each row: where its stream's live rows end.
    A slot of a dead row, or one that the coreset left empty, has id 0 and weight 0. A coreset spans all the rows.
    """
    logits = logits.astype(mx.float32)
    scores = logits[:, :count]
    if coreset_top_p is not None:
        scores = mx.where(coreset(scores, top_k, coreset_top_p), scores, -mx.inf)
    ids = best_first(scores)[:, :top_k]
    chosen = mx.take_along_axis(scores, ids, axis=-1)
    ids, weights = mx.where(chosen > -mx.inf, ids, 0), mx.softmax(chosen, axis=-1)
    if shared:
        ids = mx.pad(ids, [(0, 0), (0, 1)], constant_values=count)
        weights = mx.concatenate([weights, mx.sigmoid(logits[:, count : count + 1])], axis=-1)
    if live is not None:
        alive = mx.arange(logits.shape[0])[:, None] < live[:, None]
        ids, weights = mx.where(alive, ids, 0), mx.where(alive, weights, 0.0)
    return ids, weights


def best_first(scores: mx.array) -> mx.array:
    """Indices by falling score. The sort is stable, so ties go to the lower index."""
    return mx.argsort(-scores, axis=-1).astype(mx.int32)


def coreset(scores: mx.array, top_k: int, top_p: float) -> mx.array:
    """Which experts a block may use: the fewest that carry `top_p` of its rows' top-k probability."""
    rank = mx.argsort(best_first(scores), axis=-1)
    mass = mx.where(rank < top_k, mx.softmax(scores, axis=-1), 0.0).sum(axis=0)
    order = best_first(mass)
    before = mx.cumsum(mass[order] / mass.sum(), inclusive=False)
    return (before < top_p)[mx.argsort(order)]


def experts(x: mx.array, ids: mx.array, weights: mx.array, gate_up: Matrix, down: Matrix) -> mx.array:
    """Each row's weighted sum of down(silu(gate x) * (up x)). A slot of weight 0 need not be computed."""
    rows, slots = ids.shape
    if gate_up.panel_rows or down.panel_rows:  # only the experts in use are copied
        used, places = np.unique(np.array(ids), return_inverse=True)
        gate_up, down = (bank.take(mx.array(used)).row_major() for bank in (gate_up, down))
        ids = mx.array(places.reshape(rows, slots))
    if ids.size < SORTED_ROUTES:
        out = expert_linear(swiglu(expert_linear(x[:, None, None], gate_up, ids)), down, ids)
    else:
        order = mx.argsort(ids.flatten())
        ordered = ids.flatten()[order]
        hidden = swiglu(expert_linear(x[order // slots][:, None], gate_up, ordered, in_order=True))
        out = expert_linear(hidden, down, ordered, in_order=True)[mx.argsort(order)]
    return (out.reshape(rows, slots, -1) * weights[..., None]).sum(axis=1).astype(x.dtype)


def expert_linear(x: mx.array, bank: Matrix, ids: mx.array, in_order: bool = False) -> mx.array:
    product = unscaled_expert_linear(x, bank, ids, in_order)
    if bank.row_scales is not None:
        product = product * bank.row_scales[ids].swapaxes(-1, -2)
    return product.astype(x.dtype)


def unscaled_expert_linear(x: mx.array, bank: Matrix, ids: mx.array, in_order: bool) -> mx.array:
    """MLX's own product: in the accumulator's type, and without an FP4 bank's row scales."""
    wide, ids = x.astype(accumulator_type(x, bank)), ids.astype(mx.uint32)
    if bank.scales is None:
        return mx.gather_mm(wide, bank.weight.swapaxes(1, 2), rhs_indices=ids, sorted_indices=in_order)
    return mx.gather_qmm(
        wide,
        bank.weight,
        bank.scales,
        bank.biases,
        rhs_indices=ids,
        group_size=bank.group_size,
        bits=bank.bits,
        mode=bank.mode,
        sorted_indices=in_order,
    )
