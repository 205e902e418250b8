"""Runs Metal kernels on the CPU, and fails where a GPU would refuse them or quietly misbehave.

`kernel` asks MLX for the source that it would give to Metal. `rules` and `compiler` build that text as C++
against the headers in `include/`, `instrument` adds the memory checks, and `execution` runs the grid.

It is stricter than a GPU: every output element must be written, and a whole simdgroup must reach each simd
operation. It is no judge of speed, register pressure or the last bits of `fast::` functions. Races are
found in threadgroup memory only, and a thread's own array is checked only where it is indexed by name.

Two things that Metal accepts do not compile here. Outside thread memory, a struct must be copied field by
field, and a bfloat or vector needs a cast to be an arm of `?:`, as in `live ? T(x[i]) : T(0)`.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import pytest

from clover_serve.engine.device import device_name
from clover_serve.kernels.metal.probe import lacks_matrices
from tests.support.emulator.errors import CompileError, KernelFault
from tests.support.emulator.kernel import metal_kernel

__all__ = ["CompileError", "KernelFault", "kernel_factory", "metal_kernel"]


def kernel_factory() -> Callable[..., Any]:
    """Real Metal where there is one, and the emulator elsewhere."""
    if not mx.metal.is_available():
        return metal_kernel
    return skipping_matrices if lacks_matrices(device_name()) else mx.fast.metal_kernel


def skipping_matrices(**definition: Any) -> Any:
    """For a hosted runner whose virtual GPU has none."""
    if "simdgroup_matrix" in definition["source"]:
        pytest.skip("this virtual GPU has no simdgroup matrices")
    return mx.fast.metal_kernel(**definition)
