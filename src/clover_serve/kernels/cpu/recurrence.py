"""Gated DeltaNet. One C function serves all its operations."""

from ctypes import CDLL, byref
from itertools import pairwise

import mlx.core as mx

from clover_serve.kernels.operands import TAPE_ROWS, DeltaWeights, Offsets, PreviewWeights, Recurrent
from .arrays import Address, address, checked, finish, float_type, require, zeros
from .recycling import Recycler, recycler
from .structs import delta_struct, once_per_operand, preview_struct


@once_per_operand
def memories(weights: DeltaWeights) -> Recycler:
    return recycler(weights.value_heads, weights.value_dim, weights.key_dim)


def delta_batch(
    library: CDLL,
    projected: mx.array,
    offsets: Offsets,
    states: tuple[Recurrent, ...],
    kept: mx.array,
    weights: DeltaWeights,
    certain: bool = False,
) -> tuple[mx.array, list[Recurrent]]:
    """Each stream's rows are reached by address, as slicing them would be a hand-over to MLX's thread."""
    struct, kind, out = delta_struct(weights), float_type(projected, 2), output(projected, weights)
    (total, width), size = projected.shape, projected.itemsize
    require(len(offsets) == len(states) + 1 and offsets[0] == 0 and offsets[-1] == total)
    source, target, counts = address(projected), address(out), checked(kept, mx.int32, len(states))
    after = []
    for index, (first, end) in enumerate(pairwise(offsets)):
        require(first < end <= total)
        before = state_operands(states[index], projected.dtype, weights)
        room = TAPE_ROWS if certain else max(TAPE_ROWS, end - first)
        tape = zeros((weights.history + room, weights.tape_columns), projected.dtype)
        after.append(Recurrent(memories(weights).take(), tape))
        results = (byref(target, first * out.shape[1] * size), *map(address, after[-1]))
        rows = (byref(source, first * width * size), kind, end - first)
        finish(
            library.delta(*results, *rows, *before, byref(counts, 4 * index), byref(struct), None, certain)
        )
    return out, after


def delta_step(
    library: CDLL,
    projected: mx.array,
    state: Recurrent,
    kept: mx.array,
    weights: DeltaWeights,
    certain: bool = False,
) -> tuple[mx.array, Recurrent]:
    out, [after] = delta_batch(library, projected, (0, projected.shape[0]), (state,), kept, weights, certain)
    return out, after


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
    struct, kind, out = preview_struct(preview), float_type(projected, 2), output(projected, weights)
    require(struct.channels == weights.channels and struct.heads == weights.value_heads)
    rows = (address(projected), kind, projected.shape[0])
    before = (*state_operands(state, projected.dtype, weights), checked(kept, mx.int32, 1))
    finish(
        library.delta(
            address(out), None, None, *rows, *before, byref(delta_struct(weights)), byref(struct), False
        )
    )
    return out


def output(projected: mx.array, weights: DeltaWeights) -> mx.array:
    (rows, width), values = projected.shape, weights.value_heads * weights.value_dim
    require(width == weights.tape_columns + values)
    return zeros((rows, values), projected.dtype)


def state_operands(state: Recurrent, dtype: mx.Dtype, weights: DeltaWeights) -> tuple[Address, Address, int]:
    """The memory, the tape, and the rows that the tape has room for."""
    columns, history = weights.tape_columns, weights.history
    room = state.tape.size // columns - history
    memory = checked(state.memory, mx.float32, weights.value_heads, weights.value_dim, weights.key_dim)
    return memory, checked(state.tape, dtype, history + room, columns), room
