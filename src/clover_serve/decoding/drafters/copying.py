"""Drafts by copying: when the latest tokens have occurred before, offer what followed them then."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

SHORTEST_MATCH = 3
LONGEST_MATCH = 16
"""Longer matches are taken to be no likelier to continue than this one."""

PRIOR_TRIALS = 4
MEMORY = 0.98


@dataclass(frozen=True)
class Copy:
    tokens: list[int]
    matched: int  # how many tokens before it are the same in both places


def find_copy(history: npt.NDArray[np.int32], most: int) -> Copy | None:
    """What followed the longest earlier occurrence of the history's end; of equals, the latest."""
    ends, matched = np.flatnonzero(history[:-1] == history[-1]), 1
    while ends.size and matched < min(LONGEST_MATCH, history.size):
        longer = ends[ends >= matched]
        longer = longer[history[longer - matched] == history[-1 - matched]]
        if not longer.size:
            break
        ends, matched = longer, matched + 1
    if matched < SHORTEST_MATCH:
        return None
    # A source that runs into the present repeats itself.
    return Copy(np.resize(history[ends[-1] + 1 :][:most], most).tolist(), matched)


class CopyOdds:
    """How often a match of each length has gone on for one more token."""

    def __init__(self) -> None:
        self._trials = np.full(LONGEST_MATCH + 1, float(PRIOR_TRIALS))
        self._hits = PRIOR_TRIALS * np.interp(np.arange(LONGEST_MATCH + 1), [3, 8, 16], [0.3, 0.6, 0.85])

    def chances(self, copy: Copy) -> npt.NDArray[np.float64]:
        """For each token, that it is right if those before it are."""
        lengths = np.minimum(copy.matched + np.arange(len(copy.tokens)), LONGEST_MATCH)
        return np.asarray(self._hits[lengths] / self._trials[lengths])

    def learn(self, copy: Copy, depth: int, right: bool) -> None:
        length = min(copy.matched + depth, LONGEST_MATCH)
        self._trials[length] = MEMORY * self._trials[length] + 1
        self._hits[length] = MEMORY * self._hits[length] + right
