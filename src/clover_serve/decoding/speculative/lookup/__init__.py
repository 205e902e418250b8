"""Prompt lookup: drafting by copying from earlier in the conversation, in whatever form the reply needs."""

from .copier import Copier, Copy
from .index import HistoryIndex
from .rates import CopyRates
from .spellings import Ciphers, Spellings, TextCodec, Tokens

__all__ = ["Copier", "Copy", "PromptLookup", "TextCodec"]

KEPT_PROMPTS = 6
"""The indexes of this many recent prompts are kept, so that a follow-up indexes only its new tokens."""


class PromptLookup:
    """What all of a model's replies share: its vocabulary, how copies have fared, and recent prompts' indexes."""

    def __init__(self, codec: TextCodec | None = None) -> None:
        self.rates = CopyRates()
        self._spellings = Spellings(codec or Ciphers())
        self._recent: list[HistoryIndex] = []

    def copier(self, history: Tokens) -> Copier:
        """A copier for the reply that goes on from this history."""
        index = self._start(history)
        index.extend(history.copy(), lag=0)
        self._recent = [*self._recent, index][-KEPT_PROMPTS:]
        return Copier(index.fork(history.size), self.rates)

    def _start(self, history: Tokens) -> HistoryIndex:
        """The index of a recent prompt that this history mostly goes on from, or an empty one."""
        for index in reversed(self._recent):
            if (shared := index.shared(history)) > 0.9 * index.indexed:
                self._recent.remove(index)
                return index.fork(shared)
        return HistoryIndex(self._spellings)
