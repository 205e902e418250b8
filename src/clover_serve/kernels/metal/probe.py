"""A probe of whether a virtual Mac's GPU has simdgroup matrices, as every real Apple GPU does."""

import mlx.core as mx

from .launch import LANES, KernelFactory, Launcher

VIRTUAL_GPU = "Apple Paravirtual device"
MATRIX_KERNELS = ("attend",)
"""The operations that need them."""


def lacks_matrices(device: str, factory: KernelFactory = mx.fast.metal_kernel) -> bool:
    """Only a virtual GPU is excused. On a real one, a failure is a fault of ours."""
    if device != VIRTUAL_GPU:
        return False
    x = mx.arange(64.0).reshape(8, 8) % 5  # small integers, which any precision holds
    try:
        (square,) = Launcher(factory)(
            "matrix_probe",
            inputs={"x": x},
            outputs={"square": (x.shape, x.dtype)},
            template={"SIDE": 8},
            groups=(1, 1, 1),
            threads=LANES,
        )
        return not mx.array_equal(square, (x[:, :, None] * x).sum(axis=1))
    except (RuntimeError, ValueError):
        return True
