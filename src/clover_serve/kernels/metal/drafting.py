"""DFlash2's convolutions and selector, a launch each."""

import mlx.core as mx

from clover_serve.kernels.operands import Codebooks, SamplingArrays
from .launch import LANES, Launcher, ceil_div, float_bits

THREADS = 256

# The selector's edges must fit in threadgroup memory.
MAX_DRAFTS = 16
MAX_CANDIDATES = 16


def conv_in(
    launch: Launcher, u: mx.array, projection: mx.array, base: mx.array
) -> tuple[mx.array, mx.array] | None:
    rows, features = u.shape
    groups = projection.shape[0] // 4
    if features % 8:
        return None
    filtered, adjust = launch(
        "conv_in",
        inputs={"normed": u, "projection": projection, "base": base},
        outputs={"filtered": (u.shape, u.dtype), "adjust": ((rows, 2, groups), mx.float32)},
        template={"T": u.dtype, "FEATURES": features, "GROUPS": groups},
        groups=(ceil_div(rows * LANES, THREADS), groups, 1),
        threads=THREADS,
    )
    return filtered, adjust


def conv_out_norm(
    launch: Launcher,
    x: mx.array,
    update: mx.array,
    adjust: mx.array,
    base: mx.array,
    weight: mx.array,
    eps: float,
) -> tuple[mx.array, mx.array]:
    rows, features = x.shape
    summed, normed = launch(
        "conv_out_norm",
        inputs={"x": x, "update": update, "adjust": adjust, "base": base, "weight": weight},
        outputs={"summed": (x.shape, x.dtype), "normed": (x.shape, x.dtype)},
        template={
            "T": x.dtype,
            "FEATURES": features,
            "GROUPS": adjust.shape[2],
            "THREADS": THREADS,
            "EPS": float_bits(eps),
        },
        groups=(rows, 1, 1),
        threads=THREADS,
    )
    return summed, normed


def select_chain(
    launch: Launcher,
    anchor: mx.array,
    columns: mx.array,
    logits: mx.array,
    vocabulary: mx.array,
    hidden: mx.array,
    codebooks: Codebooks,
    counts: mx.array,
    position: mx.array,
    sampling: SamplingArrays,
) -> tuple[mx.array, mx.array] | None:
    drafts, candidates = columns.shape
    rank = hidden.shape[1]
    if drafts > MAX_DRAFTS or candidates > MAX_CANDIDATES or rank % 8:
        return None
    chain, shares = launch(
        "select_chain",
        headers=["tokens"],
        inputs={
            "anchor": anchor,
            "columns": columns,
            "logits": logits,
            "vocabulary": vocabulary,
            "hidden": hidden,
            "predecessor": codebooks.predecessor,
            "successor": codebooks.successor,
            "counts": counts,
            "start": position,
            "filters": sampling.filters,
            "penalties": sampling.penalties,
            "seed": sampling.seed,
        },
        outputs={"chain": ((drafts + 1,), mx.int32), "shares": ((drafts,), mx.float32)},
        template={"RANK": rank, "MAX_DRAFTS": MAX_DRAFTS},
        groups=(1, 1, 1),
        threads=THREADS,
    )
    return chain, shares


OPERATIONS = (conv_in, conv_out_norm, select_chain)
