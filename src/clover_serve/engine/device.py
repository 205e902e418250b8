"""Sets up the device, and says how much memory it has."""

import logging
import os

import mlx.core as mx

from .. import machine
from ..core import Precision
from ..kernels.backend import on_gpu

log = logging.getLogger(__name__)


def configure(dtype: Precision) -> None:
    """Before MLX's first work. What the user has set in the environment stands."""
    if dtype == "float32":
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 or a CUDA card would round float32 products
    if mx.metal.is_available():
        machine.raise_mac_limits()


def device_name() -> str:
    return str(mx.device_info().get("device_name") or machine.chip())


def memory_limit() -> int:
    """What the weights, sequences and scratch may take together."""
    if not on_gpu():
        return machine.free_memory() + mx.get_active_memory()
    info = mx.device_info()
    return int(info.get("max_recommended_working_set_size") or info["total_memory"])


def wire_memory() -> None:
    """Keep MLX's buffers resident, or macOS pages the weights out whenever the GPU idles."""
    if mx.metal.is_available() and on_gpu():
        try:
            mx.set_wired_limit(memory_limit())
        except (ValueError, RuntimeError) as error:
            log.warning(
                "Could not wire the model's memory (%s). The first tokens after a pause will be slower.",
                error,
            )
