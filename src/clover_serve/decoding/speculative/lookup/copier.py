"""Finding the text that a reply copies, and following it through the reply's changes."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .forms import LOOK_BACK, Form, common_suffix, find_form
from .index import WORDS_WITHIN, HistoryIndex
from .rates import CopyRates, Features
from .source import CopySource
from .spellings import NOT_LETTERS, Tokens

BYTES_PER_TOKEN, LETTERS_PER_TOKEN = 4, 2.5
"""A match is measured in the text, and counted in tokens at these rates."""

SHORTEST_MATCH = 2
PROMISING_MATCH, PROMISING_WORDS = 8, 4
SETTLED_MATCH = 12
"""From this length on, no better source is sought."""

NEARBY = 600
"""How many bytes from the place where a copy broke off it may resume."""

RESUME_WITHIN, RESUME_SOON = 1000, 30
"""For how many bytes of the reply that place is remembered, and for how many a return to it is likely."""

NEARBY_BONUS = 3
"""A match there is worth as much as one elsewhere that is longer by this many tokens."""

_WORD_REST = re.compile(rb"[ \t]?\w*")


@dataclass(frozen=True)
class Copy:
    """Draft tokens copied from earlier in the conversation."""

    tokens: list[int]
    rates: list[float]  # for each, the chance that it is right if those before it are


class Break(NamedTuple):
    """Where a reply left a source that it had copied for a while."""

    source: int
    reply: int
    form: Form | None


class Copier:
    """One reply's prompt lookup. It follows the history that it is shown, which may only grow."""

    def __init__(self, index: HistoryIndex, rates: CopyRates) -> None:
        self._index, self._rates, self._text = index, rates, index.text
        self._reply_start = len(index.text)
        self._source: CopySource | None = None
        self._matched = 0  # tokens that match before the source's place
        self._copied = 0  # those of them since it was found
        self._breaks: dict[bool, Break] = {}  # the latest, by whether its source was in the reply
        self._last_break = -RESUME_SOON
        self._searched = False  # whether `_offer` is known for the history as it stands
        self._offer: Copy | None = None
        self._features: list[Features] = []  # of the offer's tokens

    @property
    def promising(self) -> bool:
        """Whether a good copy is likely after the next few tokens, whatever they are. This costs no search."""
        if self._source and self._matched >= PROMISING_MATCH:
            return True
        if len(self._text) - self._last_break < RESUME_SOON:
            return True
        tokens, words = self._index.occurrences()
        return tokens.length >= PROMISING_MATCH or words.length >= PROMISING_WORDS

    def follow(self, history: Tokens) -> None:
        if history.size == self._index.tokens.size:
            return
        start, new = len(self._text), self._index.extend(history)
        if self._offer:
            self._grade(self._offer, new)
        self._offer, self._searched = None, False
        if source := self._source:
            end = start + source.follow(bytes(self._text[start:]))
            copied = len(new) * (end - start) // max(len(self._text) - start, 1)
            self._matched, self._copied = self._matched + copied, self._copied + copied
            if end < len(self._text):
                self._source = None
                if self._matched >= PROMISING_MATCH:
                    place, self._last_break = source.place, end
                    self._breaks[place > self._reply_start] = Break(place, end, source.form)

    def copy(self, most: int) -> Copy | None:
        """Up to this many tokens from the best source."""
        if self._searched:
            return self._offer
        self._searched = True
        if self._source is None or self._matched < SETTLED_MATCH:
            self._search()
        if self._source and (tokens := self._tokens(self._source, most)):
            context = [0, 0, *self._index.tokens[-3:].tolist()][-3:] + tokens
            ends_line = self._index.spellings.ends_line
            rates, self._features = self._rates.predict(context, ends_line, self._matched, self._copied)
            self._offer = Copy(tokens[: len(rates)], rates)
        return self._offer

    def _tokens(self, source: CopySource, most: int) -> list[int]:
        """The source's own tokens if its form changes nothing in them, and else its rewritten text, encoded."""
        spellings = self._index.spellings
        if own := self._index.tokens_at(source.place, most):
            text = spellings.decode(own)
            if source.peek(len(text)) == text:
                return (own * most)[:most]  # a source that runs into the present repeats itself
        tokens = spellings.encode(source.peek(most * (BYTES_PER_TOKEN + 1)))[:most]
        spellings.decode(tokens)  # enters any new ones in its tables
        return tokens

    def _grade(self, copy: Copy, written: list[int]) -> None:
        """The reply does not depend on its drafts, so it grades even a copy that was never verified."""
        graded = zip(copy.tokens, written, copy.rates, self._features, strict=False)
        for offered, token, rate, features in graded:
            self._rates.learn(features, (offered == token) - rate)
            if offered != token:
                break

    def _search(self) -> None:
        """Take the source with the longest match that also fits what the reply wrote after that match."""
        text, ranked = self._text, []
        least = self._matched + NEARBY_BONUS if self._source else SHORTEST_MATCH - 1
        for (place, end), left in self._matches().items():
            if 0 < place < end and (length := self._length(place, end, left is not None)) >= 0:
                ranked.append((length + NEARBY_BONUS * (left is not None), place, end, length, left))
        for worth, place, end, length, left in sorted(ranked, reverse=True):
            if worth <= least:
                return
            source = CopySource(text, place, find_form(text, place, end) or (left.form if left else None))
            if source.follow(bytes(text[end:])) == len(text) - end:
                if self._source is None or source.place != self._source.place:
                    self._copied = 0
                self._source, self._matched = source, length
                return

    def _matches(self) -> dict[tuple[int, int], Break | None]:
        """Pairs of places, in a source and in the reply, that the same text may lead up to.

        They come from the index, from the latest text, which it lacks, and from near a break, which is then given.
        """
        text, spellings = self._text, self._index.spellings
        recent, end = self._index.tokens[-WORDS_WITHIN:].tolist(), len(text)
        word_end = end
        while len(recent) > 1 and not spellings.words[recent[-1]]:
            word_end -= spellings.lengths.item(recent.pop())
        word, phrase = spellings.decode(recent[-1:]).lstrip(), spellings.decode(recent[-3:]).lstrip()

        tokens, words = self._index.occurrences()
        matches: dict[tuple[int, int], Break | None] = {
            (tokens.place, end): None,
            (words.place, word_end): None,
        }
        if (place := text.rfind(phrase, max(end - NEARBY, 0), word_end - 1)) >= 0:
            matches[place + len(phrase), word_end] = None
        for left in self._breaks.values():
            if end - left.reply < RESUME_SOON:  # perhaps one word was changed
                matches[_word_end(text, left.source), _word_end(text, left.reply)] = left
            for needle in (phrase, word) if left.reply < word_end <= left.reply + RESUME_WITHIN else ():
                if (place := text.find(needle, left.source, left.source + NEARBY)) >= 0:
                    matches[place + len(needle), word_end] = left
                    break
        return matches

    def _length(self, place: int, end: int, resumes: bool) -> int:
        """A match's length in tokens, whatever lies between its letters. -1 if the index's hint was wrong."""
        text = self._text
        theirs, ours = text[max(place - LOOK_BACK, 0) : place], text[max(end - LOOK_BACK, 0) : end]
        if not (same := common_suffix(theirs, ours)) and not resumes:
            return -1
        letters = common_suffix(theirs.translate(None, NOT_LETTERS), ours.translate(None, NOT_LETTERS))
        return int(max((same + len(text) - end) / BYTES_PER_TOKEN, letters / LETTERS_PER_TOKEN))


def _word_end(text: bytearray, place: int) -> int:
    found = _WORD_REST.match(text, place)
    return found.end() if found else place
