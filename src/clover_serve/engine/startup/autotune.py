"""The autotuner: once per machine it times the Metal kernels that stock MLX might beat, and keeps the faster."""

import hashlib
import json
import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from clover_serve import __version__
from clover_serve.core import Mode
from clover_serve.decoding.causal import first_token
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.engine.device import device_name
from clover_serve.kernels.check import signature
from clover_serve.model.segment import run_alone
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home
from .warmup import DummyDrafter, Warmup

log = logging.getLogger(__name__)

FORMAT = 1
CONTEXT = 3500
"""Nearly a full cache of the smallest size: stock attention reads all of a cache, ours only what it holds."""

MARGIN = 0.97
"""Stock MLX must win by more than timing noise."""

AUTOTUNED: dict[str, Mode] = {
    "experts": "causal",
    "delta_step": "causal",
    "attend": "causal",
    "gated_linear": "dflash",
    "delta_preview": "spec",
}
"""Each is timed within whole cycles of a mode that uses it. Alone, with its weights cached, a kernel misleads."""

Times = dict[str, dict[str, float]]  # operation -> seconds a cycle with "tuned" and with "stock"


def autotune_kernels(warmup: Warmup) -> Times:
    kernels, key = warmup.kernels, machine_key(warmup)
    everything = load_times()
    times = everything.setdefault(key, {})
    candidates = [
        name for name, mode in AUTOTUNED.items() if name in kernels.tuned and mode in warmup.modes.available
    ]
    if untimed := [name for name in candidates if name not in times]:
        log.info("Timing the kernels against stock MLX. This happens once: later starts reuse the times.")
        timer = cycle_timer(warmup)
        times.update((name, time_both(warmup, name, timer)) for name in untimed)
        save_times(everything)
    for name in candidates:
        if times[name]["stock"] < MARGIN * times[name]["tuned"]:
            kernels.disable(name, "stock MLX is faster on this machine")
    return times


def cycle_timer(warmup: Warmup) -> Callable[[Mode], float]:
    modes = warmup.modes
    seq = warmup.sequence(min(CONTEXT, max(modes.context - 600, 8)))
    drafters: dict[Mode, Drafter] = {"causal": DummyDrafter(4, 4)}
    drafters |= {source: modes.drafter(source, seq, modes.adaptive_rows(source)) for source in modes.widths}
    run_alone(first_token(seq, drafters.get("dflash", Drafter()), modes.sampler.exact))
    return lambda mode: warmup.seconds(seq, drafters[mode])


def time_both(warmup: Warmup, name: str, timer: Callable[[Mode], float]) -> dict[str, float]:
    """Tuned, stock, then tuned again, since a GPU speeds up as it warms."""
    kernels, mode = warmup.kernels, AUTOTUNED[name]
    before = timer(mode)
    tuned = kernels.tuned.pop(name)
    try:
        kernels.forget_traces()
        stock = timer(mode)
    finally:
        kernels.tuned[name] = tuned
        kernels.forget_traces()
    return {"tuned": min(before, timer(mode)), "stock": stock}


def machine_key(warmup: Warmup) -> str:
    target = warmup.modes.target
    shapes = signature((target.layers[0].mlp, target.config.attention, target.config.delta))
    digest = hashlib.sha256(repr((shapes, str(target.dtype), target.kv_bits)).encode()).hexdigest()[:12]
    return f"{device_name()}, MLX {version('mlx')}, clover-serve {__version__}, shapes {digest}"


def record_file() -> Path:
    return clover_home() / "kernel-times.json"


def load_times() -> dict[str, Times]:
    """A record that cannot be read is only measured again."""
    try:
        record = json.loads(record_file().read_bytes())
        if record["format"] != FORMAT:
            return {}
        return {
            key: {
                name: {side: float(pair[side]) for side in ("tuned", "stock")} for name, pair in times.items()
            }
            for key, times in record["machines"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def save_times(everything: dict[str, Times]) -> None:
    try:
        with atomic_write(record_file()) as file:
            file.write(json.dumps({"format": FORMAT, "machines": everything}, indent=1).encode())
    except OSError as error:
        log.warning("Could not save the kernel timings (%s); the next start will measure them again.", error)
