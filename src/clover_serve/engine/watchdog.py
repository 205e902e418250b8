"""The watchdog, which tells a stuck engine from a slow one."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

LEAST_PATIENCE = 120.0
"""Seconds. No pass on a GPU comes near this."""

SLOWDOWN = 10
"""A slow machine gets this many times its slowest work so far, which starts with the warm-up's many passes."""


class Watchdog:
    """A timer of the engine thread's current piece of work. Any thread may read `stalled`."""

    def __init__(self) -> None:
        self._started: float | None = None
        self.slowest = 0.0

    @property
    def stalled(self) -> bool:
        started = self._started
        return started is not None and monotonic() - started > max(LEAST_PATIENCE, SLOWDOWN * self.slowest)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._started = started = monotonic()
        try:
            yield
        finally:
            self._started, self.slowest = None, max(self.slowest, monotonic() - started)
