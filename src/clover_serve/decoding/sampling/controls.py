"""The controls on the device: penalties, a ban on the mask token, and rising bonuses for `</think>` and for ending."""

import hashlib
import struct
from functools import cache
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import SamplingArrays
from clover_serve.kernels.reference.sampling import NO_TOKEN, Lookback
from .fences import MOST_MARKS
from .filters import filter_values
from .params import NO_PENALTIES, GenerationConfig, ResolvedParams
from .penalties import no_lookback, penalizes_twice
from .phases import Phase

PHASE_ENDS = MOST_MARKS + 2  # with two tags


class RampArrays(NamedTuple):
    """A Ramp on the device. Its start is a position in the sequence, not in the reply."""

    bonus: mx.array
    start: mx.array
    window: mx.array

    def at(self, positions: mx.array) -> mx.array:
        return self.bonus * mx.clip((positions - self.start) / self.window, 0.0, 1.0)


class SamplingMetadata(NamedTuple):
    """One request's sampling settings in one phase, as arrays, so that new values need no new trace."""

    greedy: bool
    sampling: SamplingArrays
    ending: RampArrays
    think_end: RampArrays
    phase_ends: mx.array  # int32 [PHASE_ENDS]: tokens after which a verify accepts no further draft
    filters: tuple[mx.array | None, ...]  # the values for FILTERS
    lookback: Lookback  # set anew for each verify
    ramping: bool = True  # False if the host knows that no row has reached a bonus

    @classmethod
    def of(cls, settings: ResolvedParams, phase: Phase = Phase()) -> "SamplingMetadata":  # noqa: B008 (it is immutable)
        if penalizes_twice(settings, phase):
            penalties = settings.default_penalties if phase.penalized else NO_PENALTIES
        else:
            penalties = settings.penalties if phase.penalized else settings.own_penalties
        bonus, start, window = settings.ending
        ending_ramp = (0 if phase.thinking or phase.in_call else bonus, phase.answer_start + start, window)
        sampling = SamplingArrays(
            filters=floats(settings.temperature, settings.top_k, settings.top_p, settings.min_p),
            penalties=floats(*penalties),
            seed=seed_words(settings.seed),
        )
        ending, think_end = (
            RampArrays(floats(bonus), floats(len(settings.prompt) - 1 + start), floats(window))
            for bonus, start, window in (ending_ramp, settings.think_end)
        )
        ends = mx.array([*phase.ends] + [NO_TOKEN] * (PHASE_ENDS - len(phase.ends)))
        greedy = settings.temperature == 0
        return cls(greedy, sampling, ending, think_end, ends, filter_values(settings), no_lookback())

    def reseeded(self, *address: int) -> "SamplingMetadata":
        return self._replace(sampling=self.sampling._replace(seed=seed_words(*address)))


def floats(*values: float) -> mx.array:
    return mx.array([float(value) for value in values])


def after_first(rows: int) -> mx.array:
    """A mask of every row but the first. It is made from a list, as `arange` would be a launch in each cycle."""
    return mx.array([False] + [True] * (rows - 1))


def seed_words(*address: int) -> mx.array:
    """The two words that key the sampling noise, from a seed of any size."""
    digest = hashlib.blake2b(repr(address).encode(), digest_size=8).digest()
    return mx.array(list(struct.unpack("<2I", digest)), dtype=mx.uint32)


class LogitsProcessor:
    """Applies the penalties and bonuses, as each kind of pass needs them."""

    def __init__(self, kernels: Kernels, defaults: GenerationConfig, mask_id: int | None) -> None:
        self.kernels = kernels
        self.think_end_id = defaults.think_end_id
        ids = sorted(
            {0, *defaults.ending_ids, *(i for i in (defaults.think_end_id, mask_id) if i is not None)}
        )
        self._ids = mx.array(ids, dtype=mx.int32)
        self._ends = floats(*(i in defaults.ending_ids for i in ids))
        self._ends_thinking = floats(*(i == defaults.think_end_id for i in ids))
        self._banned = banned = floats(*(-mx.inf if i == mask_id else 0 for i in ids))
        self._bans_only = cache(lambda rows: mx.contiguous(mx.tile(banned, (rows, 1))))

    def causal(
        self,
        logits: mx.array,
        positions: mx.array,
        counts: mx.array,
        metadata: SamplingMetadata,
        fed: mx.array,
    ) -> mx.array:
        """A verify's logits, each row as plain decoding would see it had the drafts before it been accepted.

        That holds as far as a draft that `ends_bonus`.
        """
        return self._apply(logits, positions, counts, metadata, fed, mx.array(True))

    def ends_bonus(self, drafts: mx.array, metadata: SamplingMetadata) -> mx.array:
        """Which drafts are a `</think>` that would end its own bonus."""
        think_end = NO_TOKEN if self.think_end_id is None else self.think_end_id
        return (metadata.think_end.bonus != 0) & (drafts == think_end)

    def frozen(
        self, logits: mx.array, positions: mx.array, counts: mx.array, metadata: SamplingMetadata
    ) -> mx.array:
        """Logits as in DiffuSpace's speculation: all rows share the counts, and one gets the `</think>` bonus."""
        first_on_ramp = positions == mx.maximum(positions[:1], metadata.think_end.start + 1)
        return self._apply(logits, positions, counts, metadata, None, first_on_ramp)

    def in_block(
        self,
        logits: mx.array,
        positions: mx.array,
        counts: mx.array,
        metadata: SamplingMetadata,
        block: list[int],
    ) -> mx.array:
        """A diffusion block's logits: all rows share the counts, and get the `</think>` bonus until one holds it."""
        return self._apply(
            logits, positions, counts, metadata, None, mx.array(self.think_end_id not in block)
        )

    def penalize_only(
        self, logits: mx.array, counts: mx.array, fed: mx.array | None, penalties: mx.array
    ) -> mx.array:
        """The logits with penalties and no bonuses. They keep their type, so that what follows needs no new trace."""
        bonuses = mx.zeros((logits.shape[0], self._ids.size))
        return self.kernels.penalize(logits, counts, fed, penalties, self._ids, bonuses).astype(logits.dtype)

    def _apply(
        self,
        logits: mx.array,
        positions: mx.array,  # of the tokens that the rows predict
        counts: mx.array,
        metadata: SamplingMetadata,
        fed: mx.array | None,
        nudged: mx.array,
    ) -> mx.array:
        if metadata.ramping:
            bonuses = self._banned + metadata.ending.at(positions[:, None]) * self._ends
        else:
            bonuses = self._bans_only(logits.shape[0])
        if metadata.ramping and self.think_end_id is not None:
            nudged = nudged.reshape(-1, 1) & (counts[self.think_end_id : self.think_end_id + 1] == 0)
            bonuses = bonuses + nudged * metadata.think_end.at(positions[:, None]) * self._ends_thinking
        penalties, lookback = metadata.sampling.penalties, None if fed is None else metadata.lookback
        return self.kernels.penalize(logits, counts, fed, penalties, self._ids, bonuses, lookback)
