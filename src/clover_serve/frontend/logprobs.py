"""Picks out the logprobs of the tokens that spell a reply's answer, without its reasoning, its calls or its end."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from clover_serve.core import Logprobs


class ScoredToken(NamedTuple):
    """A token of the reply, with its log-probability and its alternatives."""

    token: int
    logprobs: Logprobs


class AnswerScores:
    """Holds each token's score until the parser has settled whether its text is part of the answer."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[range, ScoredToken]] = deque()  # each with its place in the reply's text
        self._end = 0

    def add(self, scored: ScoredToken, text: str, *, unfinished: bool) -> None:
        """`unfinished`: the token ends inside a character, which a later token's text will hold."""
        self._waiting.append((range(self._end, self._end + len(text) + unfinished), scored))
        self._end += len(text)

    def take(self, offsets: Iterable[int]) -> Iterator[ScoredToken]:
        """The tokens that hold the characters at these places. Those before them are dropped."""
        for offset in offsets:
            while self._waiting and self._waiting[0][0].start <= offset:
                place, scored = self._waiting.popleft()
                if offset in place:
                    yield scored
