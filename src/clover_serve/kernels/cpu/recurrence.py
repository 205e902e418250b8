"""Gated DeltaNet. One C function serves all three operations."""

from ctypes import CDLL, byref

import mlx.core as mx

from clover_serve.kernels.operands import TAPE_ROWS, DeltaWeights, PreviewWeights, Recurrent
from .arrays import address, checked, finish, float_type, require, zeros
from .structs import delta_struct, preview_struct


def delta_step(
    library: CDLL,
    projected: mx.array,
    state: Recurrent,
    kept: mx.array,
    weights: DeltaWeights,
    certain: bool = False,
) -> tuple[mx.array, Recurrent]:
    out, inputs = operands(projected, state, kept, weights)
    room = TAPE_ROWS if certain else max(TAPE_ROWS, projected.shape[0])
    memory = zeros(state.memory.shape, mx.float32)
    tape = zeros((weights.history + room, weights.tape_columns), projected.dtype)
    finish(library.delta(address(out), address(memory), address(tape), *inputs, None, certain))
    return out, Recurrent(memory, tape)


def delta_chunk(
    library: CDLL, projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent]:
    return delta_step(library, projected, state, kept, weights, certain=True)


def delta_preview(
    library: CDLL,
    projected: mx.array,
    state: Recurrent,
    kept: mx.array,
    weights: DeltaWeights,
    preview: PreviewWeights,
) -> mx.array:
    struct = preview_struct(preview)
    require(struct.channels == weights.channels and struct.heads == weights.value_heads)
    out, inputs = operands(projected, state, kept, weights)
    finish(library.delta(address(out), None, None, *inputs, byref(struct), False))
    return out


def operands(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, tuple[object, ...]]:
    """An output to fill, and the arguments that the operations share."""
    struct, kind, dtype = delta_struct(weights), float_type(projected, 2), projected.dtype
    (rows, width), columns, history = projected.shape, weights.tape_columns, weights.history
    values, room = weights.value_heads * weights.value_dim, state.tape.size // columns - history
    require(width == columns + values)
    memory = checked(state.memory, mx.float32, weights.value_heads, weights.value_dim, weights.key_dim)
    tape = (checked(state.tape, dtype, history + room, columns), room, checked(kept, mx.int32, 1))
    return zeros((rows, values), dtype), (address(projected), kind, rows, memory, *tape, byref(struct))
