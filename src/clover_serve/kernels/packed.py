"""The format of keys and values under `--kv-bits`.

One head of one token is a row of uint32 words: its codes, from the low bits up, then a *grid* for each group of
64 codes. A grid is two bfloat16 numbers, a scale in the low half and a bias in the high half, and a code stands
for scale * code + bias. So a row needs nothing from outside itself, and a row of zeros reads as zeros.
"""

import mlx.core as mx

from clover_serve.util.errors import CloverError
from .operands import Matrix

GROUP = 64  # as in packed.h, for Metal and for C


def packed_width(dim: int, bits: int) -> int:
    """The words in a row. Raises CloverError if heads of that size cannot be packed."""
    if dim < GROUP or dim.bit_count() != 1:
        raise CloverError(
            f"--kv-bits needs a head size that is a power of two, {GROUP} or more, and this model's is {dim}. "
            "Leave the flag out."
        )
    return dim * bits // 32 + dim // GROUP


def packed_bits(rows: mx.array) -> int:
    """The width of the codes, or 0 if the array is not packed keys and values."""
    if rows.dtype != mx.uint32 or rows.ndim != 5:
        return 0
    # A group takes 9 words or 17, and the number of groups is a power of two.
    return 4 if rows.shape[-1] % 9 == 0 else 8


def pack(x: mx.array, bits: int) -> mx.array:
    """Round float32 [..., head dim]. Each grid is rounded outwards, so that it spans its whole group."""
    groups, top = x.reshape(*x.shape[:-1], -1, GROUP), 2**bits - 1
    bias = outwards(mx.minimum(groups.min(axis=-1, keepdims=True), 0))
    scale = outwards((groups.max(axis=-1, keepdims=True) - bias) * (1 / top))
    codes = mx.minimum(mx.round((groups - bias) / mx.where(scale > 0, scale, 1)), top).astype(mx.uint32)
    shifted = codes.reshape(*x.shape[:-1], -1, 32 // bits) << mx.arange(0, 32, bits, dtype=mx.uint32)
    grids = bias.view(mx.uint32) | scale.view(mx.uint32) >> 16
    return mx.concatenate([shifted.sum(axis=-1), grids.squeeze(-1)], axis=-1)


def outwards(x: mx.array) -> mx.array:
    """The nearest float32 that bfloat16 can hold and that is no closer to zero."""
    return ((x.view(mx.uint32) + 0xFFFF) >> 16 << 16).view(mx.float32)


def as_matrix(rows: mx.array) -> Matrix:
    """The same numbers in MLX's affine format, with float32 scales and biases."""
    bits = packed_bits(rows)
    groups = rows.shape[-1] // packed_width(GROUP, bits)
    codes, grids = rows[..., :-groups], rows[..., -groups:]
    return Matrix(codes, (grids << 16).view(mx.float32), (grids >> 16 << 16).view(mx.float32), bits, GROUP)


def unpacked(rows: mx.array, dtype: mx.Dtype) -> mx.array:
    """Keys and values as floats, whether or not they were packed."""
    return as_matrix(rows).dense(dtype) if packed_bits(rows) else rows
