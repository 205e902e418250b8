"""The parts of a reply that the `agent` controls treat differently: reasoning, answer and tool calls.

The host works the phase out from the tokens that it has read. A verify accepts no draft past a change of phase,
so all the rows of a cycle share one, and the reply does not depend on what drafted it.
"""

from typing import NamedTuple

import numpy as np

from clover_serve.core import ReplyTags
from clover_serve.kernels.operands import MAX_STEP_ROWS

LONGEST_PERIOD = 256
LEAST_REPEATS = 4
SHORTEST_LOOP = 64
"""Tokens are a loop if they repeat a run of up to LONGEST_PERIOD, that often and for this long."""

LOOP_CHECK_INTERVAL = 16


class Phase(NamedTuple):
    """Where a reply stands. Under the `checkpoint` controls it is always the default."""

    thinking: bool = False
    answer_start: int = 0  # how many tokens the reasoning took, with its `</think>`
    in_call: bool = False
    penalized: bool = True  # whether the model's default penalties are on


class PhaseTracker:
    """Follows one reply, which may only grow, and knows the phase of its next token."""

    def __init__(self, tags: ReplyTags | None, grammar: bool) -> None:
        self._tags, self._grammar = tags, grammar
        self.followed = 0
        self.phase = Phase()
        self.penalties_return: int | None = None  # at this token of the reply, as a loop was found
        if tags:
            self._enter(Phase(tags.thinking))

    def follow(self, reply: list[int]) -> None:
        for token in reply[self.followed :]:
            self.followed += 1
            if self._tags:
                self._read_tag(token, self._tags)
                self._watch_for_loop(reply)

    def _read_tag(self, token: int, tags: ReplyTags) -> None:
        phase = self.phase
        if token == tags.think_end and phase.thinking:
            self._enter(Phase(answer_start=self.followed))
        elif token == (tags.call_end if phase.in_call else tags.call_start):
            self._enter(phase._replace(in_call=not phase.in_call))

    def _enter(self, phase: Phase) -> None:
        """A grammar leaves the reasoning free, so there the penalties stay."""
        self.phase = phase._replace(penalized=not (phase.in_call or (self._grammar and not phase.thinking)))
        self._entered, self.penalties_return = self.followed, None

    def _watch_for_loop(self, reply: list[int]) -> None:
        """The penalties return a whole verify later, so that no cycle can have run past that token."""
        length = self.followed
        if length == self.penalties_return:
            self.phase, self.penalties_return = self.phase._replace(penalized=True), None
        elif not (self.phase.penalized or self.penalties_return or length % LOOP_CHECK_INTERVAL):
            start = max(self._entered, length - LEAST_REPEATS * LONGEST_PERIOD)
            if ends_in_loop(reply[start:length]):
                self.penalties_return = length + MAX_STEP_ROWS


def ends_in_loop(tokens: list[int]) -> bool:
    newest_first = np.array(tokens[::-1])
    periods = np.flatnonzero(newest_first[1 : LONGEST_PERIOD + 1] == newest_first[:1]) + 1
    for period in periods.tolist():
        span = max(LEAST_REPEATS * period, SHORTEST_LOOP)
        if span <= len(tokens) and np.array_equal(newest_first[: span - period], newest_first[period:span]):
            return True
    return False
