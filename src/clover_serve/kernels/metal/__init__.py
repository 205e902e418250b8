"""Kernels for Apple's GPUs. Each module lays out the launches of the sources in `shaders/`."""

from functools import partial

import mlx.core as mx

from clover_serve.kernels.backend import Backend, Operation
from . import attention, dense, drafting, moe, recurrence, sampling
from .launch import KernelFactory, Launcher


def backend(factory: KernelFactory = mx.fast.metal_kernel) -> Backend:
    """Nothing is compiled, and Metal is not needed, until a result is evaluated."""
    launch = Launcher(factory)
    operations: dict[str, Operation] = {
        operation.__name__: partial(operation, launch)
        for module in (attention, dense, drafting, moe, recurrence, sampling)
        for operation in module.OPERATIONS
    }
    variants: dict[str, dict[str, Operation]] = {
        name: {variant: partial(kernel, launch) for variant, kernel in named.items()}
        for module in (attention, dense, recurrence)
        for name, named in module.VARIANTS.items()
    }
    return Backend("metal", operations, variants=variants)
