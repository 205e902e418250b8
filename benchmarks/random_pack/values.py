"""Random values. They follow from the seed and the parameter's name, so every format gets the same ones."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from .plan import GROUP, Parameter


@dataclass(frozen=True)
class RandomQuantized:
    """A random quantized matrix.

    A value is scale * (code - middle code). That is both an MLX affine group and two Q4_0 blocks.
    """

    codes: np.ndarray  # uint8 [..., columns * bits / 8], the first code in the low bits
    scales: np.ndarray  # float32 [..., columns / GROUP], exact in bfloat16 and in float16
    bits: int

    @property
    def biases(self) -> np.ndarray:
        return self.scales * np.float32(-(2 ** (self.bits - 1)))


def draw(parameter: Parameter, seed: int) -> np.ndarray | RandomQuantized:
    """Codes and scales, or float32 values that are exact in bfloat16."""
    rng = np.random.default_rng([seed, zlib.crc32(parameter.name.encode())])
    if parameter.bits is None:
        return _cut(rng.standard_normal(parameter.shape, np.float32) * parameter.std + parameter.mean)
    *rows, columns = parameter.shape
    words = rng.bit_generator.random_raw(math.prod(parameter.shape) * parameter.bits // 64)
    # Uniform codes average half a step below the middle; scales of either sign keep that from adding up.
    jitter = rng.random((*rows, columns // GROUP), np.float32) - 0.5
    scales = (jitter + np.copysign(np.float32(0.75), jitter)) * (parameter.std * 12**0.5 / 2**parameter.bits)
    return RandomQuantized(words.view(np.uint8).reshape(*rows, -1), _cut(scales), parameter.bits)


def bfloat16_bits(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _cut(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
