"""Operations that treat every row alike."""

import mlx.core as mx

from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.operands import Matrix


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def swiglu(gate_up: mx.array) -> mx.array:
    gate, up = mx.split(gate_up.astype(mx.float32), 2, axis=-1)
    return (silu(gate) * up).astype(gate_up.dtype)


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """The result is float32."""
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps)


def embed(ids: mx.array, table: Matrix, dtype: mx.Dtype) -> mx.array:
    """The rows `ids` (int32) of the table."""
    return table.take(ids).dense(dtype)


def linear(x: mx.array, matrix: Matrix) -> mx.array:
    """x times the matrix's transpose, in x's type."""
    matrix = matrix.row_major()
    if matrix.scales is None:
        return (x @ matrix.weight.T).astype(x.dtype)
    wide = x.astype(accumulator_type(x, matrix))
    product = mx.quantized_matmul(
        wide, matrix.weight, matrix.scales, matrix.biases, True, matrix.group_size, matrix.bits, matrix.mode
    )
    if matrix.row_scales is not None:
        product = product * matrix.row_scales.T
    return product.astype(x.dtype)


def accumulator_type(x: mx.array, matrix: Matrix) -> mx.Dtype:
    """MLX's CPU products add up in their input's type, which is too coarse at 16 bits.

    And before its row scales, an FP4 product can be too large for float16.
    """
    overflows = matrix.row_scales is not None and x.dtype == mx.float16
    return x.dtype if on_gpu() and not overflows else mx.float32


def gated_linear(x: mx.array, gate_up: Matrix) -> mx.array:
    """silu(gate x) * (up x). The matrix holds the gate's rows, then up's."""
    return swiglu(linear(x, gate_up))


def precise_linear(x: mx.array, matrix: Matrix) -> mx.array:
    """`linear` in float32, for a result that rounding would change too much: a router's logits."""
    return linear(x.astype(mx.float32), matrix)


def router_linear(x: mx.array, matrix: Matrix) -> mx.array:
    """`linear` for a router that is not quantized, as in an imported GGUF: a dense matrix with few outputs."""
    return linear(x, matrix)


def add_norm(x: mx.array, update: mx.array | None, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    """Add a sublayer's output to the residual stream. Returns the sum, and the sum normed.

    The stream may be float32 where the update is not. The normed rows then have the update's type.
    """
    total, dtype = (x, x.dtype) if update is None else (x + update, update.dtype)
    return total, rms_norm(total, weight, eps).astype(dtype)
