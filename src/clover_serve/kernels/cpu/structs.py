"""The operands as C structs. Weights outlive many calls, so each is checked and described only once."""

import copy
import ctypes
import weakref
from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx

from clover_serve.kernels.operands import DeltaWeights, HeadWeights, Matrix, PreviewWeights
from .arrays import MAX_WIDTH, Address, checked, float_type, require

Operand = TypeVar("Operand")
Struct = TypeVar("Struct")

MAX_HEAD_DIM = 512
MAX_MEMORY_DIM = 256


class CStruct(ctypes.Structure):
    """A C struct of pointers, then numbers. It keeps the arrays that it points to alive."""

    def __init__(self, addresses: list[Address | None], *numbers: float) -> None:
        super().__init__(*(None if at is None else ctypes.addressof(at) for at in addresses), *numbers)
        self.addresses = addresses


def layout(pointers: str, integers: str, floats: str = "") -> list[tuple[str, type]]:
    kinds = ((pointers, ctypes.c_void_p), (integers, ctypes.c_int), (floats, ctypes.c_float))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class MatrixStruct(CStruct):
    """`Matrix` in panel.h."""

    _fields_ = layout("weight scales biases row_scales", "experts outputs inputs bits group panel_rows type")


class DeltaStruct(CStruct):
    """`DeltaWeights` in recurrence.c."""

    _fields_ = layout("conv decay_rate dt_bias norm", "taps key_heads key_dim value_heads value_dim", "eps")


class PreviewStruct(CStruct):
    """`PreviewWeights` in recurrence.c."""

    _fields_ = layout("conv_right logit_scale history_bias history_c", "taps channels heads history_decay")


class HeadStruct(CStruct):
    """`Heads` in attention.c."""

    _fields_ = layout("query_norm key_norm periods", "dim pairs query_heads kv_heads gated", "eps")


def once_per_operand(describe: Callable[[Operand], Struct]) -> Callable[[Operand], Struct]:
    """Remember each operand's struct for as long as the operand lives."""
    structs: dict[int, Struct] = {}

    def remembered(operand: Operand) -> Struct:
        struct = structs.get(id(operand))
        if struct is None:
            struct = structs[id(operand)] = describe(operand)
            weakref.finalize(operand, structs.pop, id(operand), None)
        return struct

    return remembered


def pinned(array: mx.array, dtype: mx.Dtype, *shape: int) -> Address:
    """A handle of our own on the same memory, which assigning to `array` cannot take away."""
    return checked(copy.copy(array), dtype, *shape)


@once_per_operand
def matrix_struct(matrix: Matrix) -> CStruct:
    weight, bits, group = matrix.weight, matrix.bits, matrix.group_size
    require(weight.ndim in (2, 3) and weight.size)
    *rows, _ = weight.shape
    experts, width = weight.shape[0] if weight.ndim == 3 else 1, matrix.in_features
    require(experts <= MAX_WIDTH and (width <= MAX_WIDTH or not bits))
    sizes = (experts, matrix.out_features, width, bits, group, matrix.panel_rows)
    if matrix.scales is not None and matrix.row_scales is not None:
        require(bits == 4 and group in (16, 32) and width % 32 == 0)
        codes = pinned(weight, mx.uint32, *rows, width // 8)
        scales = pinned(matrix.scales, mx.uint8, *rows, width // group)
        return MatrixStruct([codes, scales, None, pinned(matrix.row_scales, mx.float32, *rows, 1)], *sizes)
    if matrix.scales is None or matrix.biases is None:
        require(not bits)
        dense = pinned(weight, weight.dtype, *weight.shape)
        return MatrixStruct([dense, None, None, None], *sizes, float_type(weight, weight.ndim))
    require(bits in (2, 3, 4, 5, 6, 8) and group in (32, 64, 128) and width % group == 0)
    codes = pinned(weight, mx.uint32, *rows, width * bits // 32)
    scales, biases = (
        pinned(array, matrix.scales.dtype, *rows, width // group) for array in matrix.arrays[1:]
    )
    return MatrixStruct([codes, scales, biases, None], *sizes, float_type(matrix.scales, weight.ndim))


@once_per_operand
def delta_struct(weights: DeltaWeights) -> CStruct:
    heads, key_dim, value_dim = weights.value_heads, weights.key_dim, weights.value_dim
    require(0 < key_dim <= MAX_MEMORY_DIM and 0 < value_dim <= MAX_MEMORY_DIM)
    require(0 < weights.key_heads <= heads and heads % weights.key_heads == 0 and weights.history > 0)
    taps = weights.history + 1
    conv = pinned(weights.conv, mx.float32, taps, weights.channels)
    rate, bias = (pinned(array, mx.float32, heads) for array in (weights.decay_rate, weights.dt_bias))
    norm = pinned(weights.norm, mx.float32, value_dim)
    return DeltaStruct(
        [conv, rate, bias, norm], taps, weights.key_heads, key_dim, heads, value_dim, weights.eps
    )


@once_per_operand
def preview_struct(preview: PreviewWeights) -> CStruct:
    float_type(preview.conv_right, 2)
    shape, heads = preview.conv_right.shape, preview.logit_scale.size
    scalars = (preview.logit_scale, preview.history_bias, preview.history_c)
    arrays = [
        pinned(preview.conv_right, mx.float32, *shape),
        *(pinned(a, mx.float32, heads) for a in scalars),
    ]
    return PreviewStruct([*arrays], *shape, heads, preview.history_decay)


@once_per_operand
def head_struct(heads: HeadWeights) -> CStruct:
    dim, pairs = heads.key_norm.size, heads.periods.size
    require(0 < 2 * pairs <= dim <= MAX_HEAD_DIM and heads.query_heads > 0 and heads.kv_heads > 0)
    query_norm, key_norm = (pinned(norm, mx.float32, dim) for norm in (heads.query_norm, heads.key_norm))
    sizes = (dim, pairs, heads.query_heads, heads.kv_heads, heads.gated)
    return HeadStruct([query_norm, key_norm, pinned(heads.periods, mx.float32, pairs)], *sizes, heads.eps)
