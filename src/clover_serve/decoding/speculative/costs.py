"""What a cycle takes on this machine."""

from collections.abc import Callable

import numpy as np

from .calibration import Floats

LEARNING_RATE = 0.1
FORGETTING = 0.999
"""Corrections fade, or a width that once looked dear would never be tried again."""

MOST_SAVED = 0.95
"""Of a cycle's fixed time. The rest is each stream's own: its state, its cache and its sampling."""


class Costs:
    """A table of cycles' times, measured at start-up and corrected while serving."""

    def __init__(self, verify: Floats, draft: float) -> None:
        """`verify[rows - 1, live - 1]` is the seconds of a cycle without the drafter's pass."""
        self._verify, self._draft = verify, draft
        self.streams = 1
        # With experts on demand: the seconds of reading that a live row causes now, and a drafter's pass.
        self.reads: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)
        self._extra_row = max(float(verify[-1, -1] - verify[0, 0]) / max(len(verify) - 1, 1), 0.0)
        self._correction = np.zeros(3)  # seconds per cycle, per live draft, and per pass of the drafter

    @property
    def verify(self) -> Floats:
        """What a cycle adds to a pass. Streams that share it split the part that no row causes."""
        seconds = self._verify + self._correction[0] + self._correction[1] * np.arange(len(self._verify))
        shared = max(float(seconds[0, 0] - self._extra_row - self._correction[1]), 0.0)
        return np.asarray(seconds - shared * self._saved + self.reads()[0] * np.arange(1, len(seconds) + 1))

    @property
    def plain(self) -> float:
        return float(self.verify[0, 0])

    @property
    def draft(self) -> float:
        """A drafter's pass is taken to divide into a shared part and its rows as the widest verify does."""
        shared = max(self._verify[0, 0] - self._extra_row, 0.0) / self._verify[-1, -1]
        return float((self._draft + self._correction[2]) * (1 - shared * self._saved) + self.reads()[1])

    @property
    def _saved(self) -> float:
        return min(1 - 1 / self.streams, MOST_SAVED)

    def observe(self, rows: int, live: int, drafted: bool, seconds: float) -> None:
        features = np.array([1.0, live - 1, drafted])
        expected = self._verify[rows - 1, live - 1] + drafted * self._draft + features @ self._correction
        expected += np.dot(self.reads(), (live, drafted))
        # A new trace or a stall says nothing about the next cycle.
        error = min(seconds - expected, expected / 2)
        step = LEARNING_RATE * error * features / (features @ features)
        lowest = -0.7 * np.array([self._verify.min(), self._extra_row * 0.4, self._draft])
        self._correction = np.maximum(FORGETTING * self._correction + step, lowest)
