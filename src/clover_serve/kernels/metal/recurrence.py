"""Gated DeltaNet. A step or a preview is one launch, which reads the memory once, into registers."""

import math

import mlx.core as mx

from clover_serve.kernels.operands import MAX_STEP_ROWS, TAPE_ROWS, DeltaWeights, PreviewWeights, Recurrent
from clover_serve.kernels.reference.recurrence import PREVIEW_REFERENCE_ROWS
from .launch import LANES, Launcher, ceil_div, float_bits

HEAD_DIMS = (32, 64, 96, 128)
"""A simdgroup holds a head at four channels a lane."""

TAPE_GROUPS = 8
"""Threadgroups that write a step's tape, beside those that run the heads."""

SIMDGROUPS = 8


def delta_step(
    launch: Launcher, projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent] | None:
    if not served(projected, state, weights):
        return None
    rows, dtype = projected.shape[0], projected.dtype
    out, memory, tape = launch(
        "delta_step",
        inputs={**window(projected, state, kept, weights), "memory": state.memory, "norm": weights.norm},
        outputs={
            "out": (out_shape(rows, weights), dtype),
            "new_memory": (state.memory.shape, mx.float32),
            "new_tape": ((weights.history + max(rows, TAPE_ROWS), weights.tape_columns), dtype),
        },
        template={**layout(dtype, weights), "ROOM": TAPE_ROWS, "TAPE_GROUPS": TAPE_GROUPS},
        groups=(weights.value_heads + TAPE_GROUPS, 1, 1),
        threads=2 * weights.value_dim,
        headers=["delta", "delta_memory"],
    )
    return out, Recurrent(memory, tape)


def delta_preview(
    launch: Launcher,
    projected: mx.array,
    state: Recurrent,
    kept: mx.array,
    weights: DeltaWeights,
    preview: PreviewWeights,
) -> mx.array | None:
    rows = projected.shape[0]
    if not served(projected, state, weights) or rows > MAX_STEP_ROWS:
        return None
    return launch(
        "delta_preview",
        inputs={
            **window(projected, state, kept, weights),
            "memory": state.memory,
            "norm": weights.norm,
            "conv_right": preview.conv_right,
            "logit_scale": preview.logit_scale,
            "history_bias": preview.history_bias,
            "history_c": preview.history_c,
        },
        outputs={"out": (out_shape(rows, weights), projected.dtype)},
        template={
            **layout(projected.dtype, weights),
            "RIGHT": preview.conv_right.shape[0],
            "DECAY": int(preview.history_decay),
            "REFERENCE_ROWS": PREVIEW_REFERENCE_ROWS,
        },
        groups=(weights.value_heads, 1, 1),
        threads=2 * weights.value_dim,
        headers=["delta", "delta_memory"],
    )[0]


def delta_chunk(
    launch: Launcher, projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent] | None:
    """MLX's chunked recurrence between two launches of ours. The tape's rows go through it first.

    It takes q, k and v in the activations' type, and keeps the gates, its sums and the memory in float32.
    """
    if not served(projected, state, weights):
        return None
    rows, dtype, heads = projected.shape[0], projected.dtype, weights.value_heads
    steps = state.tape.shape[0] - weights.history + rows
    key_shape = (1, steps, weights.key_heads, weights.key_dim)
    q, k, v, decay, beta, tape = launch(
        "delta_prepare",
        inputs=window(projected, state, kept, weights),
        outputs={
            "q": (key_shape, dtype),
            "k": (key_shape, dtype),
            "v": ((1, steps, heads, weights.value_dim), dtype),
            "decay": ((1, steps, heads), mx.float32),
            "beta": ((1, steps, heads), mx.float32),
            "new_tape": ((weights.history + TAPE_ROWS, weights.tape_columns), dtype),
        },
        template={**layout(dtype, weights), "ROOM": TAPE_ROWS, "SIMDGROUPS": SIMDGROUPS},
        groups=(heads, ceil_div(steps, SIMDGROUPS) + 1, 1),
        threads=SIMDGROUPS * LANES,
        headers=["delta"],
    )
    reads, memory = mx.fast.gated_delta_update(q, k, v, decay, beta, state.memory[None])
    together = math.gcd(heads, SIMDGROUPS)
    (out,) = launch(
        "delta_finish",
        inputs={"reads": reads, "projected": projected, "norm": weights.norm},
        outputs={"out": (out_shape(rows, weights), dtype)},
        template={**layout(dtype, weights), "SIMDGROUPS": together},
        groups=(heads // together, rows, 1),
        threads=together * LANES,
        headers=["delta"],
    )
    return out, Recurrent(memory.squeeze(0), tape)


def served(projected: mx.array, state: Recurrent, weights: DeltaWeights) -> bool:
    return (
        weights.key_dim in HEAD_DIMS
        and weights.value_dim in HEAD_DIMS
        and weights.tape_columns % 4 == 0
        and state.tape.dtype == projected.dtype
        and 0 < projected.size < 2**31
    )


def window(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> dict[str, mx.array]:
    """What a kernel needs to work out any step's q, k, v and gates."""
    return {
        "projected": projected,
        "tape": state.tape,
        "kept": kept,
        "conv": weights.conv,
        "decay_rate": weights.decay_rate,
        "dt_bias": weights.dt_bias,
    }


def layout(dtype: mx.Dtype, weights: DeltaWeights) -> dict[str, int | mx.Dtype]:
    return {
        "T": dtype,
        "HK": weights.key_heads,
        "DK": weights.key_dim,
        "HV": weights.value_heads,
        "DV": weights.value_dim,
        "TAPS": weights.history + 1,
        "EPS": float_bits(weights.eps),
    }


def out_shape(rows: int, weights: DeltaWeights) -> tuple[int, int]:
    return rows, weights.value_heads * weights.value_dim


OPERATIONS = (delta_step, delta_chunk, delta_preview)
