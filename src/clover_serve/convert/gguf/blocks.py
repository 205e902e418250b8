"""Unpacks GGUF's blocks into codes and scales, for the types that MLX can hold without a change of value.

Each function takes blocks as rows of bytes. Of the results only the row-major order matters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from clover_serve.convert.quantize import Floats

Bytes = NDArray[Any]  # uint8, which NumPy's types lose in bit operations

IQ4_CODES = (np.array(quants.IQ4_NL.kvalues) + 128).astype(np.uint8)
"""IQ4's 16 levels are uneven, so MLX can hold them only as 8-bit codes."""


class Codes(NamedTuple):
    """Quantized values, unpacked: their codes, and the scale and bias of each group."""

    codes: Bytes  # one to a byte
    scales: NDArray[Any]  # float32, or FP4's bytes
    biases: Floats | None = None


def half(blocks: Bytes, at: int) -> Floats:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def nibbles(data: Bytes, run: int) -> Bytes:
    """Each run of bytes holds `run` values in its low nibbles, and the next `run` in its high ones."""
    runs = np.ascontiguousarray(data).reshape(len(data), -1, run)  # or numpy would loop run by run
    return np.concatenate([runs & 15, runs >> 4], axis=-1).reshape(len(data), -1)


def five_bit_codes(data: Bytes) -> Bytes:
    """32 top bits, then the nibbles."""
    codes: Bytes = nibbles(data[:, 4:], 16) | np.unpackbits(data[:, :4], axis=1, bitorder="little") << 4
    return codes


def centred(codes: Bytes, scales: Floats, zero: int) -> Codes:
    return Codes(codes, scales, scales * np.float32(-zero))


def k_quant(blocks: Bytes, codes: Bytes) -> Codes:
    """Eight 6-bit scales and eight 6-bit minimums. The last four of each borrow the first four's spare bits."""
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minimums = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return Codes(codes, half(blocks, 0) * scales, -half(blocks, 2) * minimums)


def q5_k(blocks: Bytes) -> Codes:
    top = np.unpackbits(blocks[:, None, 16:48], axis=1, bitorder="little").reshape(len(blocks), -1)
    return k_quant(blocks, nibbles(blocks[:, 48:], 32) | top << 4)


def iq4_xs(blocks: Bytes) -> Codes:
    high = (blocks[:, 2:4, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(blocks), -1)
    scales = (nibbles(blocks[:, 4:8], 1) | high << 4).astype(np.float32) - np.float32(32)
    return centred(IQ4_CODES[nibbles(blocks[:, 8:], 16)], half(blocks, 0) * scales, 128)


def nvfp4(blocks: Bytes) -> Codes:
    """To ggml a scale has no sign, and 0x7F is zero. To MLX that byte is not a number."""
    scales = blocks[:, :4] & 0x7F
    return Codes(nibbles(blocks[:, 4:], 8), np.where(scales == 0x7F, np.uint8(0), scales))


class BlockLayout(NamedTuple):
    """The MLX format that holds a GGUF type, and the function that unpacks the type's blocks."""

    mode: str
    bits: int
    group_size: int
    unpack: Callable[[Bytes], Codes]


LAYOUTS = {
    Type.Q4_0: BlockLayout("affine", 4, 32, lambda b: centred(nibbles(b[:, 2:], 16), half(b, 0), 8)),
    Type.Q4_1: BlockLayout("affine", 4, 32, lambda b: Codes(nibbles(b[:, 4:], 16), half(b, 0), half(b, 2))),
    Type.Q5_0: BlockLayout("affine", 5, 32, lambda b: centred(five_bit_codes(b[:, 2:]), half(b, 0), 16)),
    Type.Q5_1: BlockLayout(
        "affine", 5, 32, lambda b: Codes(five_bit_codes(b[:, 4:]), half(b, 0), half(b, 2))
    ),
    Type.Q8_0: BlockLayout("affine", 8, 32, lambda b: centred(b[:, 2:] ^ 128, half(b, 0), 128)),
    Type.Q4_K: BlockLayout("affine", 4, 32, lambda b: k_quant(b, nibbles(b[:, 16:], 32))),
    Type.Q5_K: BlockLayout("affine", 5, 32, q5_k),
    Type.IQ4_NL: BlockLayout(
        "affine", 8, 32, lambda b: centred(IQ4_CODES[nibbles(b[:, 2:], 16)], half(b, 0), 128)
    ),
    Type.IQ4_XS: BlockLayout("affine", 8, 32, iq4_xs),
    Type.MXFP4: BlockLayout("mxfp4", 4, 32, lambda b: Codes(nibbles(b[:, 1:], 16), b[:, :1])),
    Type.NVFP4: BlockLayout("nvfp4", 4, 16, nvfp4),
}
