"""Prompt lookup: when the latest tokens have occurred before, copy what followed them then."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

SHORTEST_MATCH = 3
LONGEST_MATCH = 16
"""Longer matches are taken to be no likelier to continue than this one."""

CANDIDATES = 256
"""Only this many of the latest places are compared."""

PRIOR_TRIALS = 4
MEMORY = 0.98


@dataclass(frozen=True)
class Copy:
    """Draft tokens copied from earlier in the conversation."""

    tokens: list[int]
    matched: int  # how many tokens before it are the same in both places


def find_copy(history: npt.NDArray[np.int32], most: int) -> Copy | None:
    """What followed the longest earlier occurrence of the history's end; of equals, the latest."""
    if history.size <= SHORTEST_MATCH:
        return None
    ends = np.flatnonzero(history[SHORTEST_MATCH - 1 : -1] == history[-1]) + SHORTEST_MATCH - 1
    ends = ends[history[ends - 1] == history[-2]][::-1][:CANDIDATES]
    if not ends.size:
        return None
    back = np.arange(min(LONGEST_MATCH, history.size))
    earlier = ends[:, None] - back
    lengths = ((earlier >= 0) & (history[earlier] == history[-1 - back])).cumprod(axis=1).sum(axis=1)
    end, matched = ends[lengths.argmax()], int(lengths.max())
    if matched < SHORTEST_MATCH:
        return None
    # A source that runs into the present repeats itself.
    return Copy((history[end + 1 : end + 1 + most].tolist() * most)[:most], matched)


class CopyRates:
    """How often a match of each length has gone on for one more token."""

    def __init__(self) -> None:
        self._trials = np.full(LONGEST_MATCH + 1, float(PRIOR_TRIALS))
        self._hits = PRIOR_TRIALS * np.interp(np.arange(LONGEST_MATCH + 1), [3, 8, 16], [0.3, 0.6, 0.85])

    def acceptance_rates(self, copy: Copy) -> npt.NDArray[np.float64]:
        """For each token, that it is right if those before it are."""
        lengths = np.minimum(copy.matched + np.arange(len(copy.tokens)), LONGEST_MATCH)
        return np.asarray(self._hits[lengths] / self._trials[lengths])

    def learn(self, copy: Copy, depth: int, right: bool) -> None:
        length = min(copy.matched + depth, LONGEST_MATCH)
        self._trials[length] = MEMORY * self._trials[length] + 1
        self._hits[length] = MEMORY * self._hits[length] + right
