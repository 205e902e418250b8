"""What the decoding loop asks of a drafter. Each instance serves one sequence."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.segment import ForwardOutput, Launch, Passes, join_rows
from clover_serve.model.state import DrafterState, int32


class TargetRows(NamedTuple):
    """Rows that the target has computed, as a drafter may read them."""

    tokens: mx.array  # int32 [rows]
    final: mx.array  # [rows, hidden]: after the last norm
    aux_hidden: mx.array | None  # [rows, aux layers * hidden]

    @classmethod
    def of(cls, tokens: mx.array, output: ForwardOutput) -> "TargetRows":
        assert output.final is not None
        return cls(tokens, output.final, output.aux_hidden)

    @classmethod
    def joined(cls, runs: list["TargetRows"]) -> "TargetRows":
        aux_hidden = [run.aux_hidden for run in runs if run.aux_hidden is not None]
        tokens, final = join_rows([run.tokens for run in runs]), join_rows([run.final for run in runs])
        return cls(tokens, final, join_rows(aux_hidden) if aux_hidden else None)

    def between(self, start: int, end: int) -> "TargetRows":
        aux_hidden = None if self.aux_hidden is None else self.aux_hidden[start:end]
        return TargetRows(self.tokens[start:end], self.final[start:end], aux_hidden)


class Drafter:
    """A source of draft tokens. This base class proposes none, which is plain decoding."""

    reads_final_rows = False  # whether `on_prefill` needs them. If not, the target may compute only the last

    def propose(self, seq: Sequence) -> Passes[Chain]:
        """The rows to verify next."""
        yield from ()
        return Chain(seq.anchor, int32(1))

    def attach(self, seq: Sequence) -> None:
        """Told where the sequence starts: at `seq.prefilled`, with any `seq.drafter_state` that was saved there."""

    def drafter_state(self, length: int) -> DrafterState:
        """What `attach` would need at `length`, which the drafter has just reached."""
        return {}

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        """Told of the prompt's rows. It will neither draft nor save its state before the position `horizon`."""

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        """Told of each verify, before `kept` of its rows are committed. Returns its own arrays, for evaluation."""
        return None


class DraftBlock(NamedTuple):
    """A drafter's tokens for one cycle, possibly not yet computed."""

    tokens: mx.array  # int32 [1 + drafts]: the anchor, then the drafts
    confidence: mx.array  # float32 [drafts]: the drafter's own probability for each, given those before it


class BlockDrafter(Drafter, ABC):
    """A drafter that drafts a whole block at a time, and proposes its first `width` rows."""

    def __init__(self, width: int) -> None:
        self.width = width

    def propose(self, seq: Sequence) -> Passes[Chain]:
        draft = yield from self.queue_draft(seq)
        return Chain(draft.tokens[: self.width], int32(self.width))

    def queue_draft(self, seq: Sequence) -> Passes[DraftBlock]:
        """The device drafts while the host reads the last cycle's tokens and builds the next verify."""
        draft = yield from self.draft(seq)
        yield Launch(draft)
        return draft

    @abstractmethod
    def draft(self, seq: Sequence) -> Passes[DraftBlock]: ...
