"""The parts of a reply that the `agent` controls treat differently: reasoning, answer, fenced code and tool calls.

The host works the phase out from the tokens that it has read. A verify accepts no draft past a token that may change
the phase, so all the rows of a cycle share one, and the reply does not depend on what drafted it.
"""

from typing import NamedTuple

from .fences import FenceTracker
from .params import NO_PENALTIES, ResolvedParams


class Phase(NamedTuple):
    """Where a reply stands. Under the `checkpoint` controls it is always the default."""

    thinking: bool = False
    answer_start: int = 0  # how many tokens the reasoning took, with its `</think>`
    in_call: bool = False
    penalized: bool = True  # whether the model's default penalties are on
    ends: frozenset[int] = frozenset()  # the tokens that may change how later ones are sampled


class PhaseTracker:
    """Follows a reply's tokens, and knows the phase of the next one."""

    def __init__(self, settings: ResolvedParams) -> None:
        self._settings, self._tags = settings, settings.tags
        self._length = 0
        self._fences: FenceTracker | None = None
        self.phase = Phase()
        if tags := self._tags:
            self._begin(Phase(tags.thinking), tags.fences.prefill if tags.fences else b"")

    @property
    def undecided(self) -> bool:
        """Whether any token at all may change the phase."""
        return self._fences is not None and self._fences.undecided and not self.phase.in_call

    def add(self, token: int) -> None:
        tags, phase, fences = self._tags, self.phase, self._fences
        if tags is None:
            return
        self._length += 1
        if token == tags.think_end and phase.thinking:
            self._begin(Phase(answer_start=self._length), b"")
        elif token == (tags.call_end if phase.in_call else tags.call_start):
            self._enter(phase._replace(in_call=not phase.in_call))
        elif fences and not phase.in_call:
            fences.add(token)
            if fences.inside == phase.penalized:
                self._enter(phase)

    def _begin(self, phase: Phase, prefill: bytes) -> None:
        """Start the reasoning or the answer. A grammar leaves the reasoning free, so there the penalties stay."""
        settings, tags = self._settings, self._tags
        assert tags is not None
        self._prose = phase.thinking or not (tags.code or settings.grammar is not None)
        self._fences = None
        if tags.fences and self._prose and settings.default_penalties != NO_PENALTIES:
            self._fences = FenceTracker(tags.fences, prefill)
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        settings, tags, fences = self._settings, self._tags, self._fences
        assert tags is not None
        ends: set[int | None] = set()
        if settings.default_penalties != NO_PENALTIES or settings.ending.bonus:
            ends.add(tags.think_end if phase.thinking else None)
            ends.add(tags.call_end if phase.in_call else tags.call_start)
        if fences and not phase.in_call:
            ends |= fences.marks
        self.phase = phase._replace(
            penalized=self._prose and not phase.in_call and not (fences and fences.inside),
            ends=frozenset(token for token in ends if token is not None),
        )
