"""The reply as the host knows it."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.core import MAX_LOGPROBS, FinishReason, Logprobs, Timings
from clover_serve.kernels import Kernels
from clover_serve.model.segment import Passes, Wait
from .sampling.loops import CHECK_INTERVAL, LoopGuard
from .sampling.params import ResolvedParams
from .sampling.phases import PhaseTracker
from .sampling.sampler import pick


class LogprobArrays(NamedTuple):
    """Log-probabilities of a few rows' raw logits."""

    chosen: mx.array  # [rows]
    top_ids: mx.array  # [rows, MAX_LOGPROBS]
    top: mx.array

    @classmethod
    def of(cls, kernels: Kernels, logits: mx.array, tokens: mx.array) -> "LogprobArrays":
        ids, values = kernels.shortlist(logits, min(MAX_LOGPROBS, logits.shape[1]))
        total = kernels.logsumexp(logits)
        return cls(pick(logits, tokens) - total, ids, values - total[:, None])

    def read(self, alternatives: int) -> list[Logprobs]:
        return [
            Logprobs(chosen, tuple(zip(ids[:alternatives], top, strict=False)))
            for chosen, ids, top in zip(*(to_list(array) for array in self), strict=True)
        ]


class PendingCycle(NamedTuple):
    """A cycle that the device may still be working on."""

    tokens: mx.array
    size: mx.array
    live: mx.array
    scores: LogprobArrays | None
    alone: bool


@dataclass(frozen=True)
class CycleResult:
    """The shape and duration of a finished cycle."""

    rows: int
    live: int
    seconds: float | None  # None if other requests took part of the time


def to_list(array: mx.array) -> list[Any]:
    values = array.tolist()
    assert isinstance(values, list)
    return values


class SequenceOutput:
    """A request's tokens so far, with their log-probabilities and timings. It outlives a preemption."""

    def __init__(self, settings: ResolvedParams) -> None:
        self.settings = settings
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the prompt's second token on
        self.were_drafts: list[bool] = []  # for each token
        self.block_progress: tuple[int | None, ...] | None = None  # diffusion's open block, until it is sent
        self.finish: FinishReason | None = None
        self.phases, self.loops = PhaseTracker(settings), LoopGuard(settings)
        self.cached = 0  # the prompt's tokens that were restored
        self.cycles = self.drafted = self.accepted = 0
        self.last_cycle: CycleResult | None = None
        self._first_n = 0  # the tokens that came with the prompt's pass
        self._unread: PendingCycle | None = None
        self._history = np.empty(len(settings.prompt) + settings.max_tokens, dtype=np.int32)
        self._history[: len(settings.prompt)] = settings.prompt
        self._started = self._prefilled = self._updated = time.perf_counter()

    @property
    def history(self) -> npt.NDArray[np.int32]:
        """The prompt, and the reply as far as it has been read."""
        return self._history[: len(self.settings.prompt) + len(self.tokens)]

    @property
    def unscored(self) -> range:
        """The prompt's rows that must still be computed, to score the token after each."""
        settings = self.settings
        return range(len(self.prompt_logprobs), len(settings.prompt) - 1 if settings.prompt_logprobs else 0)

    @property
    def max_unread(self) -> int:
        return 0 if self._unread is None else self._unread.tokens.size

    def expect(self, cycle: PendingCycle) -> None:
        assert self._unread is None
        self._unread = cycle

    def collect(self, arrays: object = None) -> Passes[None]:
        """Wait for any queued cycle and for these arrays, and add the cycle's tokens."""
        cycle, self._unread = self._unread, None
        if cycle is not None or arrays is not None:
            yield Wait((cycle, arrays))
        if cycle is None:
            return
        [count], [live] = to_list(cycle.size), to_list(cycle.live)
        logprobs = cycle.scores.read(self.settings.logprobs or 0) if cycle.scores else []
        before, first = self._updated, not self.tokens
        added = self.extend(to_list(cycle.tokens)[:count], logprobs, drafts=count - 1)
        if first:
            self.mark_prefilled()
            return
        self.last_cycle = CycleResult(
            cycle.tokens.size, live, self._updated - before if cycle.alone else None
        )
        self.cycles += 1
        self.drafted += live - 1
        self.accepted += min(count - 1, added)

    def extend(self, tokens: list[int], logprobs: list[Logprobs], drafts: int = 0) -> int:
        """Add tokens as far as a stop id, the limit or a loop's cut. Returns how many that was."""
        before = len(self.tokens)
        for token in tokens:
            if self.finish:
                break
            self._history[self.history.size] = token
            self.tokens.append(token)
            self.phases.add(token)
            if token in self.settings.stop_ids:
                self.finish = "stop"
            elif len(self.tokens) == self.settings.max_tokens or (
                len(self.tokens) % CHECK_INTERVAL == 0 and self.loops.cuts(self.history, self.phases.phase)
            ):
                self.finish = "length"
        added = len(self.tokens) - before
        self.logprobs += logprobs[:added]
        self.were_drafts += [index < drafts for index in range(added)]
        self._updated = time.perf_counter()
        return added

    def mark_started(self) -> None:
        """Start the prompt's clock, so that it leaves out the wait in the queue."""
        if not self.tokens:
            self._started = time.perf_counter()

    def mark_prefilled(self) -> None:
        self._first_n = len(self.tokens)
        self._prefilled = self._updated = time.perf_counter()

    @property
    def timings(self) -> Timings:
        return Timings(
            prompt_n=len(self.settings.prompt) - self.cached,
            prompt_ms=(self._prefilled - self._started) * 1000,
            predicted_n=len(self.tokens),
            predicted_ms=(self._updated - self._prefilled) * 1000,
            cycles=self.cycles,
            draft_n=self.drafted,
            draft_n_accepted=self.accepted,
            cache_n=self.cached,
            first_n=self._first_n,
        )
