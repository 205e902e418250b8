"""Lets the model's own drafter read a prompt that it will not draft for."""

import mlx.core as mx

from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.segment import Passes
from clover_serve.model.state import DrafterState

from .base import Drafter, TargetRows


class PrefillOnlyDrafter(Drafter):
    """The prompt's restore points then hold its notes. Without them, a later request that resumes there in a
    drafting mode would draft blind. It does not follow the reply, which would slow every cycle."""

    def __init__(self, speaker: Drafter, listener: Drafter) -> None:
        self.speaker, self.listener = speaker, listener
        self._heard = 0

    def propose(self, seq: Sequence) -> Passes[Chain]:
        return self.speaker.propose(seq)

    def wait_for_guess(self) -> None:
        self.speaker.wait_for_guess()

    def attach(self, seq: Sequence) -> None:
        self._heard = seq.prefilled
        self.speaker.attach(seq)
        self.listener.attach(seq)

    def drafter_state(self, length: int) -> DrafterState:
        return self.listener.drafter_state(length) if length == self._heard else {}

    def absorb_chunk(self, rows: TargetRows, start: int, horizon: int) -> None:
        self._heard = start + rows.tokens.size
        self.speaker.absorb_chunk(rows, start, horizon)
        self.listener.absorb_chunk(rows, start, horizon)

    def absorb_step(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        return self.speaker.absorb_step(seq, rows, kept)
