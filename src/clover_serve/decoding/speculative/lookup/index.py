"""A history's text, and a hash table of where each run of words or tokens last occurred in it."""

import copy
from functools import cache
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .spellings import Spellings, Tokens

TABLE_BITS, CHECK_BITS = 19, 7
"""The top bits of a run's 32-bit hash choose its slot. The next few are stored there too, to tell a collision."""

TOKEN_RUNS, WORD_RUNS = (8, 3), (8, 4, 2)
"""The lengths of the runs that are indexed. Words are the same in every form; tokens also match digits and signs."""

WINDOW = 8
WORDS_WITHIN = 48
"""How many tokens back a run of words may start."""

LAG = 128
"""A reply's tokens are indexed in batches of this many."""

_FACTORS: list[int] = (np.random.default_rng(0).integers(2**32, size=WINDOW) | 1).tolist()
_SLOT_SHIFT, _CHECK_SHIFT, _CHECK_MASK = 32 - TABLE_BITS, 32 - TABLE_BITS - CHECK_BITS, 2**CHECK_BITS - 1


class Occurrence(NamedTuple):
    """Where the history's last few tokens or words ended before. A length of 0 means nowhere."""

    place: int
    length: int


def _hashes(values: npt.NDArray[np.uint32], runs: tuple[int, ...]) -> npt.NDArray[np.uint32]:
    """[values, runs]: the hash of each run that ends at each value."""
    padded = np.concatenate([np.zeros(WINDOW, np.uint32), values])
    latest_first = np.ndarray((values.size, WINDOW), np.uint32, padded, offset=4 * WINDOW, strides=(4, -4))
    return np.asarray(latest_first @ _factors(runs))


@cache
def _factors(runs: tuple[int, ...]) -> npt.NDArray[np.uint32]:
    return np.array(
        [[factor * (back < run) for run in runs] for back, factor in enumerate(_FACTORS)], np.uint32
    )


class HistoryIndex:
    """The text of a history that only grows, with its index. Places are offsets in `text`.

    An occurrence is a hint, which may be wrong: check it against the text.
    """

    def __init__(self, spellings: Spellings) -> None:
        self.spellings = spellings
        self.tokens: Tokens = np.zeros(0, dtype=np.int32)
        self.text = bytearray()
        self.indexed = 0  # how many of the tokens
        self._starts = np.zeros(1, dtype=np.int32)  # of each indexed token, and of the next
        self._table = np.zeros(2**TABLE_BITS, dtype=np.uint32)

    def shared(self, tokens: Tokens) -> int:
        """How many of these tokens the index starts with."""
        size = min(tokens.size, self.indexed)
        return int(np.append(tokens[:size] == self.tokens[:size], False).argmin())

    def fork(self, size: int) -> "HistoryIndex":
        """A copy that holds only this many of the indexed tokens."""
        fork = copy.copy(self)
        fork.tokens, fork.text, fork.indexed = self.tokens[:size], self.text[: self._starts[size]], size
        fork._starts, fork._table = self._starts.copy(), self._table.copy()
        return fork

    def extend(self, history: Tokens, lag: int = LAG) -> list[int]:
        """Add the history's new tokens, and return them. Up to `lag` tokens may stay out of the index."""
        new: list[int] = history[self.tokens.size :].tolist()
        self.tokens = history
        self.text += self.spellings.decode(new)
        if history.size - self.indexed > lag:
            self._catch_up(history.size - lag // 4)  # the very latest would find only themselves
        return new

    def _catch_up(self, size: int) -> None:
        done, first = self.indexed, max(self.indexed - WORDS_WITHIN, 0)
        if size >= self._starts.size:
            self._starts = np.resize(self._starts, 2 * size)
        lengths = self.spellings.lengths[self.tokens[done:size]]
        self._starts[done + 1 : size + 1] = self._starts[done] + lengths.cumsum()
        tokens, ends = self.tokens[first:size], self._starts[first + 1 : size + 1]
        words = self.spellings.words[tokens]
        for values, places, runs in (
            (tokens.astype(np.uint32), ends, TOKEN_RUNS),
            (words[words > 0], ends[words > 0], WORD_RUNS),
        ):
            hashes, shifted = _hashes(values, runs), places.astype(np.uint32)[:, None] << CHECK_BITS
            self._table[hashes >> _SLOT_SHIFT] = shifted | hashes >> _CHECK_SHIFT & _CHECK_MASK
        self.indexed = size

    def occurrences(self) -> list[Occurrence]:
        """The longest indexed run of the history's last tokens, and that of its last words."""
        latest_first = self.tokens[: -WORDS_WITHIN - 1 : -1].tolist()
        words = filter(None, map(self.spellings.words.item, latest_first))
        found = []
        for values, runs in ((latest_first, TOKEN_RUNS), (words, WORD_RUNS)):
            hashes, longest = list(accumulate(map(mul, _FACTORS, values))), Occurrence(0, 0)
            for run in runs:
                if run <= len(hashes):
                    entry = self._table.item((hashes[run - 1] & 0xFFFFFFFF) >> _SLOT_SHIFT)
                    if entry and not (entry ^ hashes[run - 1] >> _CHECK_SHIFT) & _CHECK_MASK:
                        longest = Occurrence(entry >> CHECK_BITS, run)
                        break
            found.append(longest)
        return found

    def tokens_at(self, place: int, most: int) -> list[int]:
        """The tokens from a place on, if an indexed one starts there."""
        first = int(self._starts[: self.indexed].searchsorted(np.int32(place)))
        return self.tokens[first : first + most].tolist() if self._starts[first] == place else []
