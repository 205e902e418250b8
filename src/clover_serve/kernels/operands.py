"""The records that operations take. Weights other than matrices and codebooks are float32."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

MAX_DECODE_TOKENS = 32
"""The most rows of a verify or a preview. Longer segments are prefills."""

TAPE_ROWS = 8
"""A tape has room for at least this many rows, so that verifies of up to 8 rows share one state shape."""

MAX_STREAMS = 5
"""The most streams of a batched operation. The recurrence binds eight of Metal's 31 buffers, and four for each."""

Offsets = tuple[int, ...]
"""The row at which each stream of a batched operation starts, and then the number of rows."""


@dataclass(eq=False)
class Matrix:
    """A weight matrix [out, in], or a bank of them [experts, out, in], in one of three forms.

    - Dense.
    - MLX affine: a value is scale * code + bias.
    - FP4: a value is row scale * scale * code. Codes are 4-bit floats, and scales 8-bit ones. That is NVFP4
      in groups of 16, and MXFP4 in groups of 32. NVFP4's second scale belongs to a whole matrix; kept for
      each row, it survives the joining and picking of rows. MXFP8 is held as MXFP4 is, with codes of
      8 bits; only stock MLX multiplies it.

    The `cpu` back end may *interleave* a quantized matrix in place. Its arrays keep their shapes, but each *panel*
    of neighbouring rows then holds all its rows' first 32-bit words, then all their second words, and so on.
    """

    weight: mx.array  # floats, or codes packed into uint32 from the low bits up
    scales: mx.array | None = None  # [..., out, in / group_size], in any float type; uint8 for FP4
    biases: mx.array | None = None
    bits: int = 0
    group_size: int = 0
    row_scales: mx.array | None = None  # [..., out, 1] float32; FP4 always has them, and nothing else does
    panel_rows: int = 0  # if it is interleaved

    @property
    def mode(self) -> str:
        """MLX's name for the form of a quantized matrix."""
        return (
            "affine" if self.row_scales is None else "nvfp4" if self.group_size == 16 else f"mxfp{self.bits}"
        )

    @property
    def out_features(self) -> int:
        return int(self.weight.shape[-2])

    @property
    def in_features(self) -> int:
        return int(self.weight.shape[-1] * 32 // self.bits if self.bits else self.weight.shape[-1])

    @property
    def arrays(self) -> list[mx.array]:
        return [
            array for array in (self.weight, self.scales, self.biases, self.row_scales) if array is not None
        ]

    def with_arrays(self, arrays: list[mx.array]) -> "Matrix":
        """A matrix of the same format, made of other arrays, which are not interleaved."""
        if not self.bits:
            return Matrix(arrays[0])
        weight, scales, last = arrays
        if self.row_scales is None:
            return Matrix(weight, scales, last, self.bits, self.group_size)
        return Matrix(weight, scales, None, self.bits, self.group_size, last)

    def take(self, rows: slice | mx.array) -> "Matrix":
        """Some rows, or some experts of a bank."""
        if not self.panel_rows or self.weight.ndim == 3:
            return replace(
                self.with_arrays([array[rows] for array in self.arrays]), panel_rows=self.panel_rows
            )
        panels, lanes = mx.divmod(mx.arange(self.out_features)[rows], self.panel_rows)
        return self.with_arrays(
            [self._panels(array)[panels, :, lanes].view(array.dtype) for array in self.arrays]
        )

    def row_major(self) -> "Matrix":
        """As MLX's own operations take it. Of an interleaved matrix, that is a copy."""
        if not self.panel_rows:
            return self
        words = (self._panels(array).swapaxes(1, 2).reshape(*array.shape[:-1], -1) for array in self.arrays)
        return self.with_arrays(
            [own.view(array.dtype) for own, array in zip(words, self.arrays, strict=True)]
        )

    def _panels(self, array: mx.array) -> mx.array:
        """One of an interleaved matrix's arrays, as uint32 [panels, words, rows]."""
        words = array.view(mx.uint32)
        return words.reshape(-1, words.shape[-1], self.panel_rows)

    def dense(self, dtype: mx.Dtype) -> mx.array:
        if self.panel_rows:
            return self.row_major().dense(dtype)
        if self.scales is not None and self.row_scales is not None:
            values = mx.dequantize(self.weight, self.scales, mode=self.mode, dtype=mx.float32)
            return (values * self.row_scales).astype(dtype)
        if self.scales is None or self.biases is None:
            return self.weight.astype(dtype)
        scales, biases = self.scales.astype(mx.float32), self.biases.astype(mx.float32)
        return mx.dequantize(self.weight, scales, biases, self.group_size, self.bits).astype(dtype)


Projection = tuple[Matrix, ...]
"""Matrices that read the same input. Loading joins them into one, unless their formats differ."""


@dataclass(frozen=True)
class DeltaWeights:
    """A Gated DeltaNet layer between its two projections.

    The input projection's columns are [q | k | v | b | a | z]. The first three, `channels` in all, go
    through the convolution.
    """

    conv: mx.array  # [taps, channels]; the last tap is the current row
    decay_rate: mx.array  # [value heads], exp(A_log)
    dt_bias: mx.array  # [value heads]
    norm: mx.array  # [value dim]
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    eps: float

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def tape_columns(self) -> int:
        """All that the recurrence reads: every column but z."""
        return self.channels + 2 * self.value_heads

    @property
    def history(self) -> int:
        """How many earlier rows the convolution reads."""
        return int(self.conv.shape[0]) - 1


@dataclass(frozen=True)
class PreviewWeights:
    """What Clover adds to a DeltaNet layer for its preview pass."""

    conv_right: mx.array  # [taps, channels]; tap j reads row t + j + 1
    logit_scale: mx.array  # [value heads]
    history_bias: mx.array  # [value heads]
    history_c: mx.array  # [value heads]
    history_decay: bool


class Recurrent(NamedTuple):
    """A DeltaNet layer's state, apart from the count of tape rows that were kept.

    The memory cannot be rewound, so a verify does not write its rows into it. It leaves their projections
    on the tape, and the next pass starts by folding in those that were accepted.
    """

    memory: mx.array  # [value heads, value dim, key dim] float32, as it stood before the tape's rows
    tape: mx.array  # [history + room, tape columns]: the convolution's history, the rows, then zeros


@dataclass(frozen=True)
class HeadWeights:
    """An attention layer's heads: how its projection is cut into them, normed and rotated."""

    query_norm: mx.array  # [head dim]
    key_norm: mx.array  # [head dim]
    periods: mx.array  # [rotated dims / 2]; pair j turns by position / periods[j]
    query_heads: int
    kv_heads: int
    gated: bool  # each query head is followed by its output gate
    eps: float


@dataclass(frozen=True)
class Codebooks:
    """DFlash2's selector: how well one token follows another."""

    predecessor: mx.array  # [vocabulary, rank], in any float type
    successor: mx.array


class SamplingArrays(NamedTuple):
    """A request's sampling settings, as arrays so that new values need no new trace."""

    filters: mx.array  # float32 [4]: temperature, top-k (0: off), top-p, min-p
    penalties: mx.array  # float32 [3]: presence, frequency, repetition
    seed: mx.array  # uint32 [2]
