"""The device's settings, its memory limits and its faults."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx

from clover_serve.core import Precision
from clover_serve.kernels.backend import on_gpu
from clover_serve.util import machine

log = logging.getLogger(__name__)

CACHE_THRESHOLD = 0.95
"""From this share of Metal's working set, MLX releases cached buffers before each fresh allocation."""

WIRED_SLACK = 16 * 2**20
"""Metal counts MLX's heap too, and whole pages for small buffers. Without this, some weight would be left out."""

HOST_BYTES = 800 * 10**6
"""What the process takes after planning, outside the plan: the token trie, the kernels' buffers and request bodies."""

_spare_streams: list[mx.Stream] = []
_ballast: list[mx.array] = []


def configure(dtype: Precision, wired: bool) -> None:
    """Before MLX's first work. What the user has set in the environment stands."""
    if dtype == "float32":
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 or a CUDA card would round float32 products
    if mx.metal.is_available():
        machine.raise_mac_limits(wired)


def device_name() -> str:
    return str(mx.device_info().get("device_name") or machine.chip())


def memory_limit() -> int:
    """What the weights, sequences and scratch may take together, beside the interpreter and HOST_BYTES."""
    if not on_gpu():
        free = machine.free_memory() + mx.get_active_memory()
        return free - min(HOST_BYTES, free // 4)
    info = mx.device_info()
    if working_set := int(info.get("max_recommended_working_set_size", 0)):
        # The rest of a Mac's memory has room for the host, unless iogpu.wired_limit_mb has given it away.
        return min(working_set, int(info.get("memory_size", sys.maxsize)) - 3 * HOST_BYTES)
    return int(info["total_memory"])


def on_metal() -> bool:
    return mx.metal.is_available() and on_gpu()


def memory_threshold() -> int:
    """What they may take without slowing the allocator."""
    return int(CACHE_THRESHOLD * memory_limit()) if on_metal() else sys.maxsize


def limit_memory(nbytes: int) -> None:
    """Beyond this, MLX gives up its cached buffers and waits for work in flight. Its default is more than fits."""
    if on_metal():
        mx.set_memory_limit(nbytes)


def wire_weights() -> None:
    """Keep what has been read resident, or macOS pages it out whenever the GPU idles.

    Nothing else is wired, as buffers that keep entering and leaving a residency set have panicked macOS. MLX wires
    any new buffer that fits under the limit, so what is left of the slack is filled with ballast of halving sizes.
    """
    if on_metal():
        mx.clear_cache()
        try:
            mx.set_wired_limit(min(mx.get_active_memory() + WIRED_SLACK, memory_limit()))
            for halvings in range((WIRED_SLACK // 256).bit_length()):
                _ballast.append(mx.zeros(WIRED_SLACK >> halvings, mx.uint8))
                mx.eval(_ballast[-1])
        except (ValueError, RuntimeError) as error:
            log.warning(
                "Could not wire the model's memory (%s). The first tokens after idling will be slower.",
                error,
            )


@contextmanager
def reused_cpu_stream() -> Iterator[None]:
    """Lend this thread a CPU stream. MLX would make it a new one, whose worker thread never ends."""
    try:
        stream = _spare_streams.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # one that has failed is not lent again
            mx.synchronize(stream)
            _spare_streams.append(stream)


def free_spare_buffers() -> None:
    """Give the system the buffers that MLX and the heap keep for reuse."""
    mx.clear_cache()
    machine.trim_heap()


def release_memory() -> None:
    """At the engine's end. Nothing that comes later is wired."""
    drain()
    _ballast.clear()
    free_spare_buffers()
    if on_metal():
        mx.set_wired_limit(0)


def gpu_fault(error: BaseException) -> str | None:
    """What to tell users, if the error is a failed command buffer. Its results then count as computed, wrongly."""
    if "Command buffer execution failed" not in (text := str(error)):
        return None
    if "Impacting Interactivity" in text:
        return f"macOS stopped the GPU's work for the desktop's sake. Letting the display sleep avoids that. {text}"
    return f"The GPU failed. {text}"


def drain() -> None:
    """After a fault, let the work in flight end, so that its errors do not reach the next request."""
    with suppress(RuntimeError):
        mx.synchronize()
