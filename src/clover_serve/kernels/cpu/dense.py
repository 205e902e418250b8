"""Matrix products, and the small operations that treat every row alike."""

from ctypes import CDLL, byref, c_float

import mlx.core as mx

from clover_serve.kernels.operands import Matrix
from .arrays import FLOAT_TYPES, MAX_WIDTH, address, checked, finish, float_type, require, zeros
from .structs import matrix_struct


def embed(library: CDLL, ids: mx.array, table: Matrix, dtype: mx.Dtype) -> mx.array:
    struct, rows = matrix_struct(table), ids.size
    require(rows and table.weight.ndim == 2 and struct.inputs <= MAX_WIDTH and dtype in FLOAT_TYPES)
    require(not table.panel_rows)
    out = zeros((rows, struct.inputs), dtype)
    finish(library.embed(address(out), FLOAT_TYPES[dtype], checked(ids, mx.int32, rows), rows, byref(struct)))
    return out


def linear(library: CDLL, x: mx.array, matrix: Matrix, gated: bool = False) -> mx.array:
    struct, kind = matrix_struct(matrix), float_type(x, 2)
    rows, width = x.shape
    require(width == struct.inputs and matrix.weight.ndim == 2 and not (gated and struct.outputs % 2))
    out = zeros((rows, struct.outputs // 2 if gated else struct.outputs), x.dtype)
    finish(library.linear(address(out), address(x), kind, rows, byref(struct), gated))
    return out


def gated_linear(library: CDLL, x: mx.array, gate_up: Matrix) -> mx.array:
    return linear(library, x, gate_up, gated=True)


def precise_linear(library: CDLL, x: mx.array, matrix: Matrix) -> mx.array:
    struct, kind = matrix_struct(matrix), float_type(x, 2)
    rows, width = x.shape
    require(width == struct.inputs and matrix.weight.ndim == 2)
    out = zeros((rows, struct.outputs), mx.float32)
    finish(library.precise_linear(address(out), address(x), kind, rows, byref(struct)))
    return out


def experts(
    library: CDLL, x: mx.array, ids: mx.array, weights: mx.array, gate_up: Matrix, down: Matrix
) -> mx.array:
    first, second, kind = matrix_struct(gate_up), matrix_struct(down), float_type(x, 2)
    rows, width = x.shape
    require(width == first.inputs and first.outputs == 2 * second.inputs and first.experts == second.experts)
    slots = ids.size // rows
    routes = (checked(ids, mx.int32, rows, slots), checked(weights, mx.float32, rows, slots), slots)
    out = zeros((rows, second.outputs), x.dtype)
    finish(library.experts(address(out), address(x), kind, rows, *routes, byref(first), byref(second)))
    return out


def row_shape(x: mx.array) -> tuple[int, int, int]:
    """The type, rows and width of activations that a kernel holds one row at a time."""
    kind = float_type(x, 2)
    rows, width = x.shape
    require(width <= MAX_WIDTH)
    return kind, rows, width


def add_norm(
    library: CDLL, x: mx.array, update: mx.array | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    kind, rows, width = row_shape(x)
    like = x if update is None else update
    added = None if update is None else checked(update, update.dtype, rows, width)
    require(x.dtype in (like.dtype, mx.float32))
    total, normed = x if update is None else zeros((rows, width), x.dtype), zeros((rows, width), like.dtype)
    norm = (checked(weight, mx.float32, width), c_float(eps))
    inputs = (address(x), kind, added, float_type(like, 2), rows, width)
    library.add_norm(address(total), address(normed), *inputs, *norm)
    return total, normed


def conv_in(library: CDLL, u: mx.array, projection: mx.array, base: mx.array) -> tuple[mx.array, mx.array]:
    kind, rows, width = row_shape(u)
    projected = linear(library, u, Matrix(projection))
    groups, odd = divmod(projected.shape[1], 4)
    require(not odd and width % groups == 0)
    out, later = zeros(u.shape, u.dtype), zeros((rows, 2, groups), mx.float32)
    inputs = (address(u), address(projected), kind, rows, width, checked(base, mx.float32, 2, 2, width))
    library.conv_in(address(out), address(later), *inputs, groups)
    return out, later


def conv_out_norm(
    library: CDLL,
    x: mx.array,
    update: mx.array,
    adjust: mx.array,
    base: mx.array,
    weight: mx.array,
    eps: float,
) -> tuple[mx.array, mx.array]:
    kind, rows, width = row_shape(x)
    groups = adjust.size // (2 * rows)
    require(groups and width % groups == 0)
    inputs = (address(x), checked(update, x.dtype, rows, width), kind, rows, width)
    kernel = (checked(adjust, mx.float32, rows, 2, groups), groups, checked(base, mx.float32, 2, 2, width))
    norm = (checked(weight, mx.float32, width), c_float(eps))
    total, normed = zeros(x.shape, x.dtype), zeros(x.shape, x.dtype)
    library.conv_out_norm(address(total), address(normed), *inputs, *kernel, *norm)
    return total, normed
