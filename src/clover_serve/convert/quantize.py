"""Affine quantization in MLX's format, with each group's scale and bias found by search.

Rounding from a group's least and greatest value spends two codes on those two alone. A grid that is a little
narrower, or merely shifted, fits the rest better. So several grids are tried, each is scored by the error that
a least-squares fit of its codes would leave, and the best is refined.

Inside, a block is `[group size, groups]`: numpy's loops then run along the groups, which are many.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
FloatType = Literal["BF16", "F16", "F32"]  # as safetensors names them

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
BLOCK = 2**17  # values at a time: few enough for the cache, and enough that threads seldom want the GIL
THREADS = min(os.cpu_count() or 1, 4)

CUTS = (0.0, 0.35, 0.7)
"""What a trial grid leaves off either end of the range, in steps. Each pair is tried."""

REFINEMENTS = 2


@dataclass(frozen=True)
class Quantized:
    """A matrix in MLX's affine format.

    A value is scale * code + bias. The floats are exact in the type that they were rounded to.
    """

    weight: NDArray[np.uint32]  # [..., in * bits / 32]
    scales: Floats  # [..., in / group size]
    biases: Floats
    squared_error: float  # summed over all values
    squared_norm: float


class Grid(NamedTuple):
    """A quantization grid for each group, and the squared error that it leaves."""

    scale: Floats
    bias: Floats
    error: Floats

    def or_better(self, other: "Grid") -> "Grid":
        better = other.error < self.error
        return Grid(*(np.where(better, new, old) for new, old in zip(other, self, strict=True)))


def quantize(values: NDArray[Any], bits: int, group_size: int = 64, stored: FloatType = "BF16") -> Quantized:
    """Quantize along the last axis. Raises ValueError if a value is not finite, or too large for `stored`."""
    if bits not in BITS or group_size not in GROUP_SIZES or values.shape[-1] % group_size:
        raise ValueError(f"cannot put rows of {values.shape[-1]} in {bits}-bit groups of {group_size}")
    groups, step = values.reshape(-1, group_size), BLOCK // group_size
    blocks = [groups[start : start + step] for start in range(0, len(groups), step)]
    with ThreadPoolExecutor(THREADS) as pool:
        parts = list(pool.map(partial(_quantize_block, bits=bits, stored=stored), blocks))
    shape = (*values.shape[:-1], -1)
    return Quantized(
        np.concatenate([part.weight for part in parts]).reshape(shape),
        np.concatenate([part.scales for part in parts]).reshape(shape),
        np.concatenate([part.biases for part in parts]).reshape(shape),
        sum(part.squared_error for part in parts),
        sum(part.squared_norm for part in parts),
    )


def search_grids(
    values: Floats, importance: Floats, bits: int, group_size: int, stored: FloatType
) -> tuple[Floats, Floats]:
    """The scales and biases for [rows, width], where each column's squared error counts by its importance."""
    by_group = importance.reshape(-1, group_size)
    weights, step = (by_group / by_group.mean(axis=1, keepdims=True)).T, max(BLOCK // len(importance), 1)

    def search(start: int) -> Grid:
        rows = values[start : start + step]
        return _Block(rows.reshape(-1, group_size), bits, np.tile(weights, len(rows))).best_grid(stored)

    with ThreadPoolExecutor(THREADS) as pool:
        scales, biases, _ = zip(*pool.map(search, range(0, len(values), step)), strict=True)
    return np.concatenate(scales).reshape(len(values), -1), np.concatenate(biases).reshape(len(values), -1)


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Each row as one little-endian stream, with the first code in the lowest bits."""
    if bits == 4:  # the usual width, at a thirtieth of the cost
        pairs: NDArray[np.uint16] = np.ascontiguousarray(codes).view("<u2")
        return (pairs | pairs >> 4).astype(np.uint8).view(np.uint32)
    # Neighbours are merged pairwise, until each 64-bit word holds its eight codes in its lowest bytes.
    words = np.ascontiguousarray(codes).view("<u8")
    for lane, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        low = words & np.uint64(mask)
        words = low | (words ^ low) >> np.uint64(lane * (8 - bits))
    filled = words.view(np.uint8).reshape(-1, 8)[:, :bits]
    return np.ascontiguousarray(filled).reshape(*codes.shape[:-1], -1).view(np.uint32)


def rounded(values: Floats, stored: FloatType) -> Floats:
    """The nearest values that the type can hold, with ties to even."""
    if stored == "BF16":
        raw = values.view(np.uint32)
        return ((raw + 0x7FFF + (raw >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if stored == "F16" else values


def _quantize_block(groups: NDArray[Any], bits: int, stored: FloatType) -> Quantized:
    block = _Block(groups, bits)
    grid = block.best_grid(stored)
    codes = block.codes(grid.scale, grid.bias).astype(np.uint8)
    error, norm = (
        float(sums.sum(dtype=np.float64)) for sums in (grid.error, _dot(block.values, block.values))
    )
    return Quantized(pack(codes.T, bits), grid.scale, grid.bias, error, norm)


class _Block:
    """Some thousands of groups, as `[group size, groups]`, and the search for their grids."""

    @np.errstate(all="ignore")
    def __init__(self, groups: NDArray[Any], bits: int, weights: Floats | None = None) -> None:
        """`weights` are those of the values' squared errors, with a mean of 1 in each group."""
        values = np.ascontiguousarray(groups.T, dtype=np.float32)
        self.values, self.top, self.weights = values, 2**bits - 1, weights
        self.mean = self.weighted(values).mean(axis=0)
        self.centred = values - self.mean
        self.spread = _dot(self.weighted(self.centred), self.centred)
        self.least = values.min(axis=0)
        self.range = values.max(axis=0) - self.least
        self._scratch = np.empty_like(values)

    @np.errstate(all="ignore")  # NaN and overflow end up in the error, which is checked
    def best_grid(self, stored: FloatType) -> Grid:
        grid = self.storable(self.search(), stored)
        if not np.isfinite(grid.error).all():
            raise ValueError("a value is NaN, infinite or too large")
        return grid

    def weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights

    @np.errstate(over="ignore")
    def codes(self, scale: Floats, bias: Floats) -> Floats:
        """The nearest code for each value. Valid until the next call."""
        codes = np.subtract(self.values, bias, out=self._scratch)
        codes *= 1 / np.maximum(scale, np.float32(1e-30))
        np.rint(codes, out=codes)
        return np.clip(codes, np.float32(0), np.float32(self.top), out=codes)

    def fit(self, scale: Floats, bias: Floats) -> Grid:
        """The least-squares line through the codes that this grid gives."""
        codes = self.codes(scale, bias)
        mean_code = self.weighted(codes).mean(axis=0)
        codes -= mean_code
        weighted = self.weighted(codes)
        covariance = _dot(weighted, self.centred)
        slope: Floats = np.divide(covariance, np.maximum(_dot(weighted, codes), 1e-3), dtype=np.float32)
        return Grid(slope, self.mean - slope * mean_code, self.spread - slope * covariance)

    def search(self) -> Grid:
        best = None
        for below in CUTS:
            for above in CUTS:
                step = self.range / np.float32(self.top + below + above)
                trial = self.fit(step, self.least + np.float32(below) * step)
                best = trial if best is None else best.or_better(trial)
        assert best is not None
        for _ in range(REFINEMENTS):
            best = self.fit(best.scale, best.bias)
        return best

    def storable(self, best: Grid, stored: FloatType) -> Grid:
        """A grid that the type can hold. At 8 bits, rounding to bf16 moves the top code by most of a step."""
        scale = rounded(best.scale, stored)
        same_middle = best.bias + (best.scale - scale) * np.float32(self.top / 2)
        grid = self.measured(scale, rounded(same_middle, stored))
        least = rounded(self.least, stored)
        whole_range = rounded((self.range + self.least - least) / np.float32(self.top), stored)
        return grid.or_better(self.measured(np.abs(whole_range), least))

    def measured(self, scale: Floats, bias: Floats) -> Grid:
        residual = self.codes(scale, bias)
        residual *= scale
        residual += bias
        residual -= self.values
        return Grid(scale, bias, _dot(self.weighted(residual), residual))


def _dot(left: Floats, right: Floats) -> Floats:
    products: Floats = np.einsum("ij,ij->j", left, right)
    return products
