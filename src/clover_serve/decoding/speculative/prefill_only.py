"""A drafter that fills its KV cache during a prefill, and never drafts."""

import mlx.core as mx

from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.segment import Passes
from clover_serve.model.state import DrafterState
from .base import Drafter, TargetRows


class PrefillOnlyDrafter(Drafter):
    """A wrapper of `drafter` that also feeds the prompt to `prefilling`, so that a later request can draft.

    Without that, a request that resumed from this prompt's restore points would draft with no context.
    `prefilling` does not follow the reply, which would slow every cycle.
    """

    def __init__(self, drafter: Drafter, prefilling: Drafter) -> None:
        self.drafter, self.prefilling = drafter, prefilling
        self.reads_final_rows = drafter.reads_final_rows or prefilling.reads_final_rows
        self._absorbed = 0

    def propose(self, seq: Sequence) -> Passes[Chain]:
        return self.drafter.propose(seq)

    def attach(self, seq: Sequence) -> None:
        self._absorbed = seq.prefilled
        self.drafter.attach(seq)
        self.prefilling.attach(seq)

    def drafter_state(self, length: int) -> DrafterState:
        return self.prefilling.drafter_state(length) if length == self._absorbed else {}

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        self._absorbed = start + rows.tokens.size
        self.drafter.on_prefill(rows, start, horizon)
        self.prefilling.on_prefill(rows, start, horizon)

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        return self.drafter.on_verify(seq, rows, kept)
