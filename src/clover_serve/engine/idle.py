"""What the engine does with its memory when it is idle, or when other programs want it."""

import logging
import math
from collections.abc import Callable
from time import monotonic

from clover_serve.util import machine
from . import device
from .scheduler import Scheduler

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
SETTLE_SECONDS = 60.0
"""After this long without a request, MLX's spare buffers are freed, and a lasting disk cache is brought up to date."""

PATIENCE = {"normal": (math.inf, math.inf), "warning": (30.0, 300.0), "critical": (0.0, 10.0)}
"""By memory pressure: the idle seconds after which the prefix cache is given up, and then the model.

A large model can cause a warning by itself, and answering that at once would write to the disk at every turn.
"""


class Housekeeper:
    """The engine's chores. Its thread calls `work` after each step, and every so often while it is idle."""

    def __init__(self, scheduler: Scheduler, unload: Callable[[], None]) -> None:
        self._scheduler, self._unload = scheduler, unload
        self._busy = self._checked = monotonic()
        self._pressure: machine.Pressure = "normal"

    def work(self, idle: bool) -> None:
        now, scheduler, cache = monotonic(), self._scheduler, self._scheduler.cache
        if not idle:
            self._busy = now
        if due := now - self._checked >= CHECK_SECONDS:
            before, self._checked, self._pressure = self._pressure, now, machine.memory_pressure()
            if PATIENCE[self._pressure] < PATIENCE[before]:
                log.info(
                    "The machine is short of memory (%s), so the server will give some back.", self._pressure
                )
        seconds, (for_cache, for_model) = now - self._busy, PATIENCE[self._pressure]
        if seconds >= for_cache:
            scheduler.give_up_cache()
        elif seconds >= SETTLE_SECONDS and cache.disk and cache.disk.store.persistent:
            with scheduler.using_cache():
                cache.save_next()
        if due and seconds >= min(for_cache, SETTLE_SECONDS) and not cache.writing:
            device.free_spare_buffers()
            if seconds >= for_model:
                self._unload()
