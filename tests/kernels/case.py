"""What the `cases_*.py` files are made of."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Matrix

DTYPES = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}


@dataclass(frozen=True)
class Case:
    id: str
    operation: str
    build: Callable[[], tuple]  # the positional arguments: seeded, and not zeros
    served_by: tuple[str, ...] = ("metal",)  # tuned back ends that may not decline it
    dtype: mx.Dtype | None = None  # sets the tolerance; by default the type of the first float argument
    # Stands in for `reference` where that would take too long. It is given the arguments in float32.
    oracle: Callable[..., object] | None = None


def normal(seed: int, *shape: int, dtype: mx.Dtype = mx.float32, scale: float = 1.0) -> mx.array:
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return mx.array(values * np.float32(scale)).astype(dtype)


def fp4_matrix(seed: int, *shape: int, group_size: int) -> Matrix:
    """Scales are as large as in real NVFP4, where row scales bring them down. A few are tiny or negative."""
    *outer, width = shape
    rng = np.random.default_rng(seed)
    codes = rng.integers(2**32, size=(*outer, width // 8), dtype=np.uint32)
    size = (*outer, width // group_size)
    if group_size == 16:
        scales = np.where(rng.random(size) < 0.8, rng.integers(104, 127, size), rng.integers(0, 255, size))
        scales[scales == 127] = 0  # not a number
    else:
        scales = rng.integers(132, 137, size)
    row_scales = mx.array(rng.uniform(0.3, 1.7, (*outer, 1)) * width**-0.5 / 600)
    return Matrix(mx.array(codes), mx.array(scales.astype(np.uint8)), None, 4, group_size, row_scales)


def matrix(seed: int, *shape: int, dtype: mx.Dtype, bits: int = 4, group_size: int = 64) -> Matrix:
    """Random weights whose products keep their input's scale. Dense if `bits` is 0; FP4 if `dtype` is uint8."""
    *outer, width = shape
    if dtype == mx.uint8:
        return fp4_matrix(seed, *shape, group_size=group_size)
    if not bits:
        return Matrix(normal(seed, *shape, dtype=dtype, scale=width**-0.5))
    rng = np.random.default_rng(seed)
    codes = rng.integers(2**32, size=(*outer, width * bits // 32), dtype=np.uint32)
    size = (*outer, width // group_size)
    span = rng.uniform(2, 5, size) * rng.choice([-1, 1], size) * width**-0.5
    scales, biases = span / (2**bits - 1), -span * rng.uniform(0.4, 0.6, size)
    return Matrix(
        mx.array(codes), mx.array(scales).astype(dtype), mx.array(biases).astype(dtype), bits, group_size
    )
