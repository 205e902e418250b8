"""Prompt lookup: when the latest tokens have occurred before, copy what followed them then."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

SHORTEST_MATCH = 3
LONG_MATCH = 16
"""From this length on, a copy may fill a verify of COPY_ROWS. It is also how far back all candidates are compared."""

LONGEST_MATCH = 256
"""Lines of code are often alike, so a short look back would take one for another."""

COPY_ROWS = 16
CANDIDATES = 256
"""Only this many of the latest places with the shortest match are compared further."""

LENGTHS = (*range(SHORTEST_MATCH, LONG_MATCH + 1), 32, 64)
"""Matches from each of these lengths up to the next share a rate."""

PRIOR_RATES = {3: 0.3, 8: 0.6, 16: 0.88, 64: 0.97}
PRIOR_TRIALS = 4
MEMORY = 0.98

Tokens = npt.NDArray[np.int32]
Places = npt.NDArray[np.intp]


@dataclass(frozen=True)
class Copy:
    """Draft tokens copied from earlier in the conversation."""

    tokens: list[int]
    matched: int  # how many tokens before it are the same in both places


def find_copy(history: Tokens, most: int) -> Copy | None:
    """What followed the longest earlier occurrence of the history's end; of equals, the latest."""
    if history.size <= SHORTEST_MATCH:
        return None
    ends = np.flatnonzero(history[SHORTEST_MATCH - 1 : -1] == history[-1]) + SHORTEST_MATCH - 1
    for back in range(1, SHORTEST_MATCH):
        ends = ends[history[ends - back] == history[-1 - back]]
    if not ends.size:
        return None
    ends = ends[::-1][:CANDIDATES]
    lengths = match_lengths(history, ends, LONG_MATCH)
    if lengths.max() == LONG_MATCH:
        ends = ends[lengths == LONG_MATCH]
        lengths = match_lengths(history, ends, LONGEST_MATCH)
    end = ends[lengths.argmax()]
    # A source that runs into the present repeats itself.
    return Copy((history[end + 1 : end + 1 + most].tolist() * most)[:most], int(lengths.max()))


def match_lengths(history: Tokens, ends: Places, most: int) -> Places:
    """How many of the tokens up to each end are the history's last ones."""
    back = np.arange(min(most, history.size))
    earlier = ends[:, None] - back
    same = (earlier >= 0) & (history[earlier] == history[-1 - back])
    return np.asarray(np.logical_and.accumulate(same, axis=1).sum(axis=1))


class CopyRates:
    """How often a match of each length has gone on for one more token."""

    def __init__(self) -> None:
        self._slot = np.searchsorted(LENGTHS, np.arange(LONGEST_MATCH + COPY_ROWS), side="right") - 1
        self._trials = np.full(len(LENGTHS), float(PRIOR_TRIALS))
        self._hits = PRIOR_TRIALS * np.interp(LENGTHS, list(PRIOR_RATES), list(PRIOR_RATES.values()))

    def acceptance_rates(self, copy: Copy) -> npt.NDArray[np.float64]:
        """For each token, that it is right if those before it are."""
        slots = self._slot[copy.matched : copy.matched + len(copy.tokens)]
        return np.asarray(self._hits[slots] / self._trials[slots])

    def learn(self, copy: Copy, depth: int, right: bool) -> None:
        slot = self._slot[copy.matched + depth]
        self._trials[slot] = MEMORY * self._trials[slot] + 1
        self._hits[slot] = MEMORY * self._hits[slot] + right
