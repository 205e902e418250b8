"""Gated DeltaNet. A step or a preview is one launch, which reads the memory once, into registers."""

import math

import mlx.core as mx

from clover_serve.kernels.operands import (
    MAX_DECODE_TOKENS,
    MAX_STREAMS,
    TAPE_ROWS,
    DeltaWeights,
    Offsets,
    PreviewWeights,
    Recurrent,
)
from clover_serve.kernels.reference.recurrence import PREVIEW_REFERENCE_ROWS
from .launch import LANES, Launcher, Output, ceil_div, float_bits

HEAD_DIMS = (32, 64, 96, 128)
"""A simdgroup holds a head at four channels a lane."""

TAPE_GROUPS = 8
"""Threadgroups that write a step's tape, beside those that run the heads."""

LIGHT_TAPE_GROUPS = 2  # for each 32 of a head's width
SIMDGROUPS = 8


def delta_step(
    launch: Launcher, projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent] | None:
    result = delta_batch(launch, projected, (0, projected.shape[0]), (state,), kept, weights)
    return result and (result[0], result[1][0])


def delta_batch(
    launch: Launcher,
    projected: mx.array,
    offsets: Offsets,
    states: tuple[Recurrent, ...],
    kept: mx.array,
    weights: DeltaWeights,
) -> tuple[mx.array, list[Recurrent]] | None:
    """Each stream keeps buffers of its own, so joining or leaving a pass moves no state."""
    if len(states) > MAX_STREAMS or not served(projected, states[0], weights):
        return None
    dtype, history, columns = projected.dtype, weights.conv.shape[0] - 1, states[0].tape.shape[1]
    inputs = {
        "projected": projected,
        "offsets": mx.array(offsets),
        "kept": kept,
        "conv": weights.conv,
        "decay_rate": weights.decay_rate,
        "dt_bias": weights.dt_bias,
        "norm": weights.norm,
    }
    outputs: dict[str, Output] = {"out": ((offsets[-1], weights.value_heads * weights.value_dim), dtype)}
    for stream, (memory, tape) in enumerate(states):
        room = max(offsets[stream + 1] - offsets[stream], TAPE_ROWS)
        inputs[f"memory{stream}"], inputs[f"tape{stream}"] = memory, tape
        outputs[f"new_memory{stream}"] = memory.shape, mx.float32
        outputs[f"new_tape{stream}"] = (history + room, columns), dtype
    out, *new = launch(
        "delta_step",
        inputs=inputs,
        outputs=outputs,
        template={
            **layout(dtype, weights),
            "ROOM": TAPE_ROWS,
            "TAPE_GROUPS": TAPE_GROUPS,
            "STREAMS": len(states),
        },
        groups=(weights.value_heads + TAPE_GROUPS, len(states), 1),
        threads=2 * weights.value_dim,
        headers=["delta", "delta_memory"],
        streams=len(states),
    )
    return out, list(map(Recurrent, new[::2], new[1::2]))


def delta_step_light(
    launch: Launcher, projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent] | None:
    """A head of 128 is split among four threadgroups, whose threads hold 16 values of the memory and not 64.

    That fills a GPU of more cores than heads. The norm spans the head, so it takes a second launch.
    """
    if not served(projected, state, weights):
        return None
    rows, dtype, heads = projected.shape[0], projected.dtype, weights.value_heads
    reads, memory, tape = launch(
        "delta_step_light",
        inputs={**window(projected, state, kept, weights), "memory": state.memory},
        outputs={
            "reads": ((1, rows, heads, weights.value_dim), mx.float32),
            "new_memory": (state.memory.shape, mx.float32),
            "new_tape": ((weights.history + max(rows, TAPE_ROWS), weights.tape_columns), dtype),
        },
        template={**layout(dtype, weights), "ROOM": TAPE_ROWS, "TAPE_GROUPS": LIGHT_TAPE_GROUPS},
        groups=(heads + LIGHT_TAPE_GROUPS, weights.value_dim // 32, 1),
        threads=SIMDGROUPS * LANES,
        headers=["delta"],
    )
    return gated_norm(launch, reads, projected, weights), Recurrent(memory, tape)


def delta_preview(
    launch: Launcher,
    projected: mx.array,
    state: Recurrent,
    kept: mx.array,
    weights: DeltaWeights,
    preview: PreviewWeights,
) -> mx.array | None:
    rows = projected.shape[0]
    if not served(projected, state, weights) or rows > MAX_DECODE_TOKENS:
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
    return gated_norm(launch, reads, projected, weights), Recurrent(memory.squeeze(0), tape)


def gated_norm(launch: Launcher, reads: mx.array, projected: mx.array, weights: DeltaWeights) -> mx.array:
    """The output, from the last rows of what the queries read."""
    rows, dtype, heads = projected.shape[0], projected.dtype, weights.value_heads
    together = math.gcd(heads, SIMDGROUPS)
    return launch(
        "delta_finish",
        inputs={"reads": reads, "projected": projected, "norm": weights.norm},
        outputs={"out": (out_shape(rows, weights), dtype)},
        template={**layout(dtype, weights), "SIMDGROUPS": together},
        groups=(heads // together, rows, 1),
        threads=together * LANES,
        headers=["delta"],
    )[0]


def served(projected: mx.array, state: Recurrent, weights: DeltaWeights) -> bool:
    return (
        weights.key_dim in HEAD_DIMS
        and weights.value_dim in HEAD_DIMS
        and state.tape.shape[1] % 4 == 0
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
        "TAPS": weights.conv.shape[0],
        "EPS": float_bits(weights.eps),
    }


def out_shape(rows: int, weights: DeltaWeights) -> tuple[int, int]:
    return rows, weights.value_heads * weights.value_dim


OPERATIONS = (delta_step, delta_batch, delta_chunk, delta_preview)
VARIANTS = {"delta_step": {"light": delta_step_light}}
