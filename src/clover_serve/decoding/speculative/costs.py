"""What a cycle takes on this machine."""

from collections.abc import Callable

import numpy as np

from clover_serve.kernels.buckets import context_bucket
from .calibration import Floats

LEARNING_RATE = 0.1
FORGETTING = 0.999
"""Corrections fade, or a width that once looked dear would never be tried again."""

MOST_SAVED = 0.95
"""Of a cycle's fixed time. The rest is each stream's own: its state, its cache and its sampling."""

BLOCK_ROWS = 8
"""A drafter's pass is taken to divide into a shared part and its rows as a verify of this many does."""


class Costs:
    """A table of cycles' times, measured at start-up and corrected while serving."""

    def __init__(self, verify: Floats, draft: float, attention: Floats | None = None) -> None:
        """`verify[rows - 1, live - 1]` is the seconds of a cycle with no context, and without the drafter's pass.

        `attention` is a table like it, of the seconds that each token of context adds.
        """
        self._verify, self._draft = verify, draft
        self._attention = np.zeros_like(verify) if attention is None else attention
        self.streams = 1
        self.context = 0  # of the request that is being priced
        # With experts on demand: the seconds of reading that a live row causes now, and a drafter's pass.
        self.reads: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)

        block = min(BLOCK_ROWS, self.rows) - 1
        self._extra_row, self._attention_row = (
            max(float(table[block, block] - table[0, 0]) / max(block, 1), 0.0)
            for table in (verify, self._attention)
        )
        self._shared_draft = max(float(verify[0, 0]) - self._extra_row, 0.0) / float(verify[block, block])
        self._drafts = np.arange(self.rows)  # [live]
        self._dead = np.maximum(self._drafts[:, None] - self._drafts, 0)  # [rows, live]
        self._corrections: dict[int, Floats] = {}

    @property
    def rows(self) -> int:
        """Of the widest verify that has a price."""
        return len(self._verify)

    @property
    def _correction(self) -> Floats:
        """Seconds per cycle, live draft, dead row and drafter's pass. Each bucket of contexts learns its own."""
        return self._corrections.setdefault(context_bucket(self.context), np.zeros(4))

    @property
    def verify(self) -> Floats:
        """What a cycle adds to a pass. Streams that share it split the part that no row and no context causes."""
        per_cycle, per_draft, per_dead, _ = self._correction.tolist()
        read = self.reads()[0]
        shared = max(float(self._verify[0, 0]) + per_cycle - self._extra_row - per_draft, 0.0)
        by_live = (per_cycle + read - shared * self._saved) + (per_draft + read) * self._drafts
        return np.asarray(self._verify + self.context * self._attention + per_dead * self._dead + by_live)

    @property
    def plain(self) -> float:
        return float(self.verify[0, 0])

    @property
    def draft(self) -> float:
        seconds = self._draft + float(self._correction[3])
        return seconds * (1 - self._shared_draft * self._saved) + self.reads()[1]

    @property
    def _saved(self) -> float:
        return min(1 - 1 / self.streams, MOST_SAVED)

    def observe(self, rows: int, live: int, drafted: bool, seconds: float) -> None:
        features, correction = np.array([1.0, live - 1, rows - live, drafted]), self._correction
        cell, (row_reads, draft_reads) = (rows - 1, live - 1), self.reads()
        expected = self._verify[cell] + self.context * self._attention[cell] + live * row_reads
        expected += drafted * (self._draft + draft_reads) + features @ correction
        # A new trace or a stall says nothing about the next cycle.
        error = min(seconds - expected, expected / 2)
        step = LEARNING_RATE * error * features / (features @ features)
        plain = self._verify[0, 0] + self.context * self._attention[0, 0]
        attending = self.context * self._attention_row
        lowest = -0.7 * np.array([plain, 0.4 * (self._extra_row + attending), 0.4 * attending, self._draft])
        correction[:] = np.maximum(FORGETTING * correction + step, lowest)
