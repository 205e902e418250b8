"""The autotuner's record, `kernel-times.json`: for each machine and bucket, the seconds with each variant.

Format 1 has an operation's name where format 2 has a bucket's. Such an entry still opens, and covers all its buckets.
"""

import hashlib
import json
import logging
from importlib.metadata import version
from pathlib import Path

from clover_serve import __version__
from clover_serve.kernels.buckets import TUNED
from clover_serve.kernels.check import signature
from clover_serve.model.target import Target
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home
from clover_serve.util.json_fields import JsonFields

log = logging.getLogger(__name__)

FORMAT = 2

Times = dict[str, dict[str, float]]  # bucket -> variant -> seconds


def machine_key(device: str, target: Target) -> str:
    """It is stored, so a new field of these types must be left out, as the CPU's layout is."""
    shapes = signature((target.layers[0].mlp, target.config.attention, target.config.delta), "panel_rows")
    digest = hashlib.sha256(repr((shapes, str(target.dtype), target.kv_bits)).encode()).hexdigest()[:12]
    return f"{device}, MLX {version('mlx')}, clover-serve {__version__}, shapes {digest}"


def record_file() -> Path:
    return clover_home() / "kernel-times.json"


def load_times() -> dict[str, Times]:
    """A record that cannot be read is only measured again."""
    try:
        record = JsonFields.read(record_file()).values
        if record["format"] not in (1, FORMAT):
            return {}
        return {
            key: {
                bucket: {variant: float(seconds[variant]) for variant in (TUNED, *seconds)}
                for bucket, seconds in times.items()
            }
            for key, times in record["machines"].items()
        }
    except (CloverError, ValueError, OverflowError, KeyError, TypeError, AttributeError):
        return {}


def save_times(key: str, times: Times) -> None:
    """The file is read again first, as another model's server may have added to it."""
    try:
        with atomic_write(record_file()) as file:
            record = {"format": FORMAT, "machines": load_times() | {key: times}}
            file.write(json.dumps(record, indent=1).encode())
    except OSError as error:
        log.warning("Could not save the kernel timings (%s); the next start will measure them again.", error)
