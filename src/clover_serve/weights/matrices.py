"""Joins matrices, so that one launch does the work of several. No value changes."""

from collections.abc import Sequence
from itertools import groupby

import mlx.core as mx

from clover_serve.kernels.operands import Matrix, Projection

DRAFTER_BITS, DRAFTER_GROUP = 4, 64


def format_of(matrix: Matrix) -> tuple[object, ...]:
    return matrix.bits, matrix.group_size, *(str(array.dtype) for array in matrix.arrays)


def concatenate(matrices: Sequence[Matrix], axis: int = -2) -> Matrix:
    parts = zip(*(matrix.arrays for matrix in matrices), strict=True)
    return matrices[0].with_arrays([mx.concatenate(list(arrays), axis=axis) for arrays in parts])


def join(*matrices: Matrix) -> Projection:
    """Stack the rows of neighbours that have one format."""
    return tuple(concatenate(list(run)) for _, run in groupby(matrices, key=format_of))


def join_gate_up(gate: Matrix, up: Matrix) -> Matrix:
    """These two must be one matrix, so if their formats differ both move to one that holds either."""
    if format_of(gate) != format_of(up):
        if gate.biases is not None and up.biases is not None:
            group_size = min(gate.group_size, up.group_size)
            gate, up = widen(gate, group_size), widen(up, group_size)
        else:
            gate, up = Matrix(gate.dense(mx.float32)), Matrix(up.dense(mx.float32))
    return concatenate([gate, up])


def widen(matrix: Matrix, group_size: int) -> Matrix:
    """The same codes in 8 bits each, in groups no larger than before."""
    weight, scales, biases = matrix.arrays
    codes = matrix.with_arrays([weight, mx.ones_like(scales), mx.zeros_like(biases)]).dense(mx.uint8)
    scales, biases = (
        mx.repeat(array, matrix.group_size // group_size, axis=-1) for array in (scales, biases)
    )
    return Matrix(codes.view(mx.uint32), scales, biases, 8, group_size)


def stack_experts(experts: Sequence[Matrix]) -> Matrix:
    """They must have one format."""
    parts = zip(*(expert.arrays for expert in experts), strict=True)
    return experts[0].with_arrays([mx.stack(list(arrays)) for arrays in parts])


def append_expert(bank: Matrix, expert: Matrix) -> Matrix:
    return concatenate([bank, stack_experts([expert])], axis=0)


def fits_bank(bank: Matrix, expert: Matrix) -> bool:
    return format_of(bank) == format_of(expert) and bank.weight.shape[1:] == expert.weight.shape


def pad_rows(matrix: Matrix) -> Matrix:
    """Add rows of zeros up to a multiple of 8, which MLX's fast matrix-vector kernel needs."""
    padding = [(0, -matrix.out_features % 8), (0, 0)]
    return matrix.with_arrays([mx.pad(array, padding) for array in matrix.arrays])


def quantize_for_drafting(matrix: Matrix) -> Matrix:
    if matrix.bits or matrix.in_features % DRAFTER_GROUP:
        return matrix
    weight, scales, biases = mx.quantize(matrix.weight, DRAFTER_GROUP, DRAFTER_BITS)
    return Matrix(weight, scales, biases, DRAFTER_BITS, DRAFTER_GROUP)
