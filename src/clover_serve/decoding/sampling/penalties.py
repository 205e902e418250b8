"""Which tokens the penalties count: a window over the last ones, and none that continues a quote of the prompt."""

from functools import cache

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.kernels.reference.sampling import NO_TOKEN, QUOTE_LENGTH, Lookback, quote_hash
from .params import NO_PENALTIES, ResolvedParams
from .phases import Phase

Tokens = npt.NDArray[np.int32]

QUOTE_BITS = 2**23
"""A prompt of 128K tokens sets 1.6% of these, so that share of other tokens passes for a quote too."""


class PenaltyScope:
    """The part of one sequence's history that its penalties count.

    That is the reply, or with `repeat_last_n` a window that slides over prompt and reply. In either case
    `</think>` counts exactly if the reply holds it, since its bonus reads the counts to know.
    """

    def __init__(self, settings: ResolvedParams, vocabulary: int, think_end_id: int | None) -> None:
        self._settings, self._vocabulary = settings, vocabulary
        self._think_end = NO_TOKEN if think_end_id is None else think_end_id
        self._window_start = 0
        self._lookback = no_lookback()
        if settings.spares_quotes:
            self._lookback = self._lookback._replace(quotes=quote_table(np.array(settings.prompt, np.uint32)))

    def count(self, history: Tokens, phase: Phase) -> mx.array:
        """How often each token stands in scope."""
        settings = self._settings
        reply = history[len(settings.prompt) :]
        if settings.window is None:
            return self._count(reply[uncounted_reasoning(settings, phase) :])
        self._window_start = max(history.size - settings.window, 0)
        window = history[self._window_start :]
        return self._count(np.append(window[window != self._think_end], reply[reply == self._think_end]))

    def count_reasoning(self, history: Tokens, phase: Phase) -> mx.array | None:
        """What the request's own penalties count besides, if they need a pass of their own."""
        settings = self._settings
        if not penalizes_twice(settings, phase):
            return None
        return self._count(history[len(settings.prompt) :][: uncounted_reasoning(settings, phase)])

    def slide(self, counts: mx.array, history: Tokens) -> mx.array:
        """The counts, less the tokens that have left the window since the last call."""
        if (size := self._settings.window) is None:
            return counts
        start, self._window_start = self._window_start, max(history.size - size, 0)
        left = history[start : self._window_start]
        left = left[left != self._think_end]
        return counts.at[mx.array(left)].add(-1) if left.size else counts

    def lookback(self, history: Tokens, fed: mx.array) -> Lookback:
        """What a verify of `fed`, which starts with the history's last token, needs of the history."""
        lookback = self._lookback
        if self._settings.spares_quotes:
            before = [NO_TOKEN] * QUOTE_LENGTH + history[-QUOTE_LENGTH:-1].tolist()
            lookback = lookback._replace(before=mx.array(before[2 - QUOTE_LENGTH :]))
        if (size := self._settings.window) is None or fed.size == 1:
            return lookback
        places = history.size - size + np.arange(min(size, MAX_DECODE_TOKENS))
        known = history[np.maximum(places, 0)]
        leaving = mx.array(np.where((places < 0) | (known == self._think_end), NO_TOKEN, known))
        if size < MAX_DECODE_TOKENS:  # the drafts leave so short a window themselves
            drafts = mx.where(fed[1:] == self._think_end, NO_TOKEN, fed[1:])
            leaving = mx.concatenate([leaving, drafts, lookback.leaving])[:MAX_DECODE_TOKENS]
        return lookback._replace(leaving=leaving)

    def _count(self, tokens: Tokens) -> mx.array:
        return mx.array(np.bincount(tokens, minlength=self._vocabulary).astype(np.int32))


def uncounted_reasoning(settings: ResolvedParams, phase: Phase) -> int:
    """How many of the reply's first tokens the default penalties no longer count: those before `</think>`."""
    if settings.default_penalties == NO_PENALTIES or settings.window is not None:
        return 0
    return max(phase.answer_start - 1, 0)


def penalizes_twice(settings: ResolvedParams, phase: Phase) -> bool:
    """Whether the request's own penalties need counts of their own, as they still count the reasoning."""
    return settings.own_penalties != NO_PENALTIES and uncounted_reasoning(settings, phase) > 0


@cache
def no_lookback() -> Lookback:
    """One that changes nothing. It has every request's shapes, so that all share their compiled rules."""
    before, leaving = mx.array([NO_TOKEN] * (QUOTE_LENGTH - 2)), mx.array([NO_TOKEN] * MAX_DECODE_TOKENS)
    return Lookback(before, leaving, quote_table(np.zeros(0, np.uint32)))


def quote_table(prompt: npt.NDArray[np.uint32]) -> mx.array:
    """A bit set that holds the hash of each run of QUOTE_LENGTH tokens in the prompt."""
    runs = max(prompt.size - QUOTE_LENGTH + 1, 0)
    bits = quote_hash([prompt[at : at + runs] for at in range(QUOTE_LENGTH)]) % QUOTE_BITS
    words = np.zeros(QUOTE_BITS // 32, np.uint32)
    np.bitwise_or.at(words, bits // 32, np.uint32(1) << bits % 32)
    return mx.array(words)
