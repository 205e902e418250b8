"""The baseline for `edit_replay`: prompt lookup that matches tokens verbatim, as earlier releases did."""

import numpy as np

from clover_serve.decoding.speculative.lookup import Copy

SHORTEST, PROMISING, LONGEST, CANDIDATES = 3, 8, 256, 256
LENGTHS = (*range(SHORTEST, 17), 32, 64)


class VerbatimLookup:
    """Copies what followed the longest earlier occurrence of the history's end. It serves one reply at a time."""

    def __init__(self) -> None:
        self.trials = np.full(len(LENGTHS), 4.0)
        self.hits = 4 * np.interp(LENGTHS, (3, 8, 16, 64), (0.3, 0.6, 0.88, 0.97))

    def copier(self, prompt: np.ndarray) -> "VerbatimLookup":
        self.history, self.offered, self.found, self.promising = prompt, [], False, False
        return self

    def follow(self, history: np.ndarray) -> None:
        if history.size == self.history.size:
            return
        for (offered, cell), token in zip(self.offered, history[self.history.size :], strict=False):
            self.trials[cell] = 0.98 * self.trials[cell] + 1
            self.hits[cell] = 0.98 * self.hits[cell] + (offered == token)
            if offered != token:
                break
        ends = np.flatnonzero(history[SHORTEST - 1 : -1] == history[-1]) + SHORTEST - 1
        for back in range(1, SHORTEST):
            ends = ends[history[ends - back] == history[-1 - back]]
        self.history, self.offered, self.found, self.promising = history, [], ends.size > 0, False
        if self.found:
            ends, backs = ends[::-1][:CANDIDATES], np.arange(min(LONGEST, history.size))
            earlier = ends[:, None] - backs
            lengths = np.logical_and.accumulate(
                (earlier >= 0) & (history[earlier] == history[-1 - backs]), 1
            ).sum(1)
            self.start, self.matched = ends[lengths.argmax()] + 1, lengths.max()
            self.promising = self.matched >= PROMISING

    def copy(self, most: int) -> Copy | None:
        if not self.found:
            return None
        tokens = (self.history[self.start : self.start + most].tolist() * most)[:most]
        cells = np.searchsorted(LENGTHS, self.matched + np.arange(most), side="right") - 1
        self.offered = list(zip(tokens, cells, strict=True))
        return Copy(tokens, (self.hits[cells] / self.trials[cells]).tolist())


class NoLookup(VerbatimLookup):
    """Finds nothing, which leaves the drafter alone."""

    def follow(self, history: np.ndarray) -> None:
        pass
