"""Cases for `route` and `experts`."""

from functools import partial

import mlx.core as mx
import numpy as np

from clover_serve.kernels import reference
from tests.kernels.case import DTYPES, Case, normal
from tests.kernels.cases_dense import FORMATS, formatted, gated_linear_in_numpy, linear_in_numpy

BF16, F32 = mx.bfloat16, mx.float32

# (experts, top k, columns of logits)
SMALL = (12, 4, 16)
TRUE = (256, 8, 264)

ROW_COUNTS = (*range(1, 9), 16, 32)


def route(size, dtype, rows, live=None, top_p=None, shared=True, levels=None):
    """With `levels`, scores take so few values that most of them tie."""
    count, top_k, columns = size
    logits = normal(rows, rows, columns if shared else count, scale=2)
    if levels is not None:
        logits = mx.clip(mx.round(logits), -levels, levels)
    return (
        logits.astype(dtype),
        None if live is None else mx.array(live).reshape(-1),
        count,
        top_k,
        shared,
        top_p,
    )


def experts(name, rows, hidden=128, inner=64, count=12, top_k=4, live=None, top_p=None):
    """The bank's last entry is the shared expert."""
    ids, weights = reference.route(*route((count, top_k, count + 1), F32, rows, live, top_p))
    gate_up, down = (
        formatted(name, 1, count + 1, 2 * inner, hidden),
        formatted(name, 2, count + 1, hidden, inner),
    )
    return normal(3, rows, hidden, dtype=FORMATS[name][0]), ids, weights, gate_up, down


def true_experts(rows, name="bf16-4bit"):
    """Nine slots on a bank of three. Most weights are 0, which keeps many rows cheap."""
    x, _, _, gate_up, down = experts(name, rows, 2048, 512, count=2, top_k=1)
    rng = np.random.default_rng(rows)
    weights = rng.uniform(0.2, 1, (rows, 9)) * (rng.uniform(size=(rows, 9)) < 1 / rows)
    weights[-1, -1] = 0.5
    return x, mx.array(rng.integers(3, size=(rows, 9), dtype=np.int32)), mx.array(weights), gate_up, down


def experts_in_numpy(x, ids, weights, gate_up, down):
    total = mx.zeros_like(x)
    for expert in range(down.weight.shape[0]):
        out = linear_in_numpy(gated_linear_in_numpy(x, gate_up.take(expert)), down.take(expert))
        total += out * mx.where(ids == expert, weights, 0).sum(axis=1, keepdims=True)
    return total


ROUTES = {
    **{name: partial(route, SMALL, dtype, 5) for name, dtype in DTYPES.items()},
    "dead-rows": partial(route, SMALL, F32, 8, live=3),
    "dead-rows-of-two-streams": partial(route, SMALL, F32, 5, live=[2, 2, 2, 4, 4]),
    "dead-rows-of-three-streams": partial(route, SMALL, F32, 9, live=[1, 1, 5, 5, 5, 8, 8, 8, 8]),
    "no-shared": partial(route, SMALL, F32, 3, shared=False),
    "coreset": partial(route, SMALL, F32, 8, top_p=0.9),
    "coreset-leaves-slots-empty": partial(route, SMALL, F32, 2, top_p=0.5),
    "coreset-ties": partial(route, TRUE, BF16, 1, top_p=0.7, levels=1),
    "ties": partial(route, TRUE, BF16, 8, levels=3),
    **{
        f"true-{rows}": partial(route, TRUE, BF16, rows, live=rows - rows // 3) for rows in (*ROW_COUNTS, 203)
    },
    **{f"true-coreset-{rows}": partial(route, TRUE, BF16, rows, top_p=0.9) for rows in (*ROW_COUNTS, 27)},
}

CASES = [
    # Whatever the logits' type, the weights are worked out in float32.
    *(Case(name, "route", build, dtype=F32) for name, build in ROUTES.items()),
    *(
        Case(name, "experts", partial(experts, name, 3, inner=128))
        for name in ("f16-4bit-g32", "f32-4bit-g128", "f32-3bit-g32", "f16-8bit", "f32-dense", "bf16-dense")
    ),
    *(Case(f"small-{rows}", "experts", partial(experts, "bf16-4bit", rows)) for rows in (1, 2, 32, 33)),
    Case("dead-rows", "experts", partial(experts, "bf16-4bit", 8, live=3, top_p=0.5)),
    Case("few-slots-per-expert", "experts", partial(experts, "bf16-4bit", 40, count=64)),
    Case("sorted-unused-experts", "experts", partial(experts, "f32-6bit", 70, live=66, top_p=0.5)),
    *(
        Case(f"{name}-{rows}", "experts", partial(experts, name, rows), served_by=("metal", "cpu"))
        for name in ("bf16-nvfp4", "f32-nvfp4", "f32-mxfp4")
        for rows in (1, 33)
    ),
    Case("true-nvfp4", "experts", partial(true_experts, 2, "bf16-nvfp4"), oracle=experts_in_numpy),
    Case("sorted-dense", "experts", partial(experts, "f32-dense", 40)),
    Case("true-bank", "experts", partial(experts, "bf16-4bit", 120, 64, 64, count=256, top_k=8)),
    *(
        Case(f"true-{rows}", "experts", partial(true_experts, rows), oracle=experts_in_numpy)
        for rows in ROW_COUNTS
    ),
]
