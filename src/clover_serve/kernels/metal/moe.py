"""The mixture of experts: one launch to choose them, and two to run them on a few rows."""

import mlx.core as mx

from clover_serve.kernels.operands import MAX_DECODE_TOKENS, Matrix
from clover_serve.kernels.reference.moe import expert_linear, unscaled_expert_linear
from .dense import MATRIX_HEADERS, by_quads, matrix_format, matrix_inputs, readable, swiglu
from .launch import LANES, Launcher, ceil_div, float_bits

MAX_EXPERTS = 512  # their scores must fit in a simdgroup's registers
ROUTE_SIMDGROUPS = 8
UP_SIMDGROUPS = 4
DOWN_SIMDGROUPS = 2  # a single row has few outputs, and should still reach every core
SORT_THREADS = 256

SLOTS_PER_EXPERT = 4
"""With fewer on average, MLX multiplies sorted rows one by one too, and sorting them gains nothing."""


def route(
    launch: Launcher,
    logits: mx.array,
    live: mx.array | None,
    count: int,
    top_k: int,
    shared: bool,
    coreset_top_p: float | None,
) -> tuple[mx.array, mx.array] | None:
    rows, slots = logits.shape[0], top_k + shared
    if count > MAX_EXPERTS or slots > LANES or rows == 0:
        return None
    if coreset_top_p is not None and rows > MAX_DECODE_TOKENS:
        return None
    ids, shares = launch(
        "route",
        inputs={"logits": logits, "live": mx.array([rows]) if live is None else live},
        outputs={"ids": ((rows, slots), mx.int32), "shares": ((rows, slots), mx.float32)},
        template={
            "COUNT": count,
            "TOP_K": top_k,
            "SHARED": int(shared),
            "CORESET": int(coreset_top_p is not None),
            "TOP_P": float_bits(coreset_top_p or 0.0),
            "SIMDGROUPS": ROUTE_SIMDGROUPS,
        },
        groups=(ceil_div(rows, ROUTE_SIMDGROUPS), 1, 1),
        threads=ROUTE_SIMDGROUPS * LANES,
        headers=["route"],
    )
    return ids, shares


def experts(
    launch: Launcher, x: mx.array, ids: mx.array, weights: mx.array, gate_up: Matrix, down: Matrix
) -> mx.array | None:
    if not (readable(gate_up) and readable(down)) or ids.size == 0:
        return None
    many = x.shape[0] > MAX_DECODE_TOKENS and ids.size >= SLOTS_PER_EXPERT * down.weight.shape[0]
    return (sorted_experts if many else direct_experts)(launch, x, ids, weights, gate_up, down)


def direct_experts(
    launch: Launcher, x: mx.array, ids: mx.array, weights: mx.array, gate_up: Matrix, down: Matrix
) -> mx.array:
    """Each slot reads its own expert. Bound by memory, as long as few slots share one."""
    (rows, slots), inner, width = ids.shape, down.in_features, down.out_features
    (hidden,) = launch(
        "expert_up",
        inputs={"x": x, "ids": ids, "shares": weights, **matrix_inputs(gate_up)},
        outputs={"hidden": ((ids.size, inner), x.dtype)},
        template={
            "T": x.dtype,
            **matrix_format(gate_up),
            "WIDTH": inner,
            "SLOTS": slots,
            "SIMDGROUPS": UP_SIMDGROUPS,
        },
        groups=(ids.size, inner // (2 * UP_SIMDGROUPS), 1),
        threads=UP_SIMDGROUPS * LANES,
        headers=MATRIX_HEADERS,
    )
    return launch(
        "expert_down",
        inputs={"hidden": hidden, "ids": ids, "shares": weights, **matrix_inputs(down)},
        outputs={"out": ((rows, width), x.dtype)},
        template={**matrix_format(down), "WIDTH": width, "SLOTS": slots, "SIMDGROUPS": DOWN_SIMDGROUPS},
        groups=(rows, width // (4 * DOWN_SIMDGROUPS), 1),
        threads=DOWN_SIMDGROUPS * LANES,
        headers=MATRIX_HEADERS,
    )[0]


def sorted_experts(
    launch: Launcher, x: mx.array, ids: mx.array, weights: mx.array, gate_up: Matrix, down: Matrix
) -> mx.array:
    """With the slots in order of expert, MLX runs matrix products, on any neural accelerators."""
    rows, slots = ids.shape
    ordered, places = launch(
        "expert_sort",
        inputs={"ids": ids},
        outputs={"ordered": ((ids.size,), mx.uint32), "places": (ids.shape, mx.uint32)},
        template={"THREADS": SORT_THREADS},
        groups=(down.weight.shape[0], 1, 1),
        threads=SORT_THREADS,
    )
    shape = (ids.size, 1, x.shape[1])
    spread = by_quads(launch, "expert_spread", {"x": x, "places": places}, shape, x.dtype, rows, SLOTS=slots)
    # FP4's row scales are left to the kernel that follows each product, which spares a pass over its results.
    if gate_up.row_scales is None:
        hidden = swiglu(launch, expert_linear(spread, gate_up, ordered, in_order=True))
    else:
        product = unscaled_expert_linear(spread, gate_up, ordered, in_order=True)
        inputs = {"gate_up": product, "ordered": ordered, "row_scales": gate_up.row_scales}
        hidden = by_quads(launch, "scaled_swiglu", inputs, (ids.size, 1, down.in_features), x.dtype, ids.size)
    results = unscaled_expert_linear(hidden, down, ordered, in_order=True)
    collect, inputs = "expert_collect", {"results": results, "places": places, "shares": weights}
    if down.row_scales is not None:
        collect, inputs = "scaled_collect", inputs | {"ordered": ordered, "row_scales": down.row_scales}
    return by_quads(launch, collect, inputs, (rows, down.out_features), x.dtype, rows, SLOTS=slots)


OPERATIONS = (route, experts)
