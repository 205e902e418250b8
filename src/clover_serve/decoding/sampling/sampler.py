"""The sampler: it draws tokens and accepts drafts, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import MAX_STREAMS
from clover_serve.model.segment import split_rows
from clover_serve.model.state import int32
from .controls import LogitsProcessor, SamplingMetadata
from .filters import apply_filters

THRESHOLD_SCALE = 0.6
"""The threshold rule accepts a draft whose probability is at least this, times exp(-entropy)."""

MOST_BATCHED_ROWS = 8
"""A wider verify draws by itself. Such verifies are rare in company, and each width needs traces of its own."""


class Chain(NamedTuple):
    """The rows of a verify."""

    tokens: mx.array  # int32 [rows]: the anchor, then the drafts
    live: mx.array  # int32 [1]: how many rows count. The device may choose fewer than the host made room for


class Acceptance(NamedTuple):
    """What a verify adds to the reply."""

    tokens: mx.array  # int32 [rows]; the first `size` continue the reply
    size: mx.array  # int32 [1]: the accepted drafts, and one token of the target's own
    anchor: mx.array  # int32 [1]: that last token
    counts: mx.array  # int32 [vocabulary]: the penalties' counts, with these tokens added


class RuleInputs(NamedTuple):
    """What an acceptance rule takes, in order."""

    logits: mx.array  # [rows, vocabulary]
    chain: Chain
    position: mx.array  # int32 [1]: the anchor's
    counts: mx.array  # int32 [vocabulary]: what the penalties count
    metadata: SamplingMetadata


Rule = Callable[[mx.array, Chain, mx.array, mx.array, SamplingMetadata], Acceptance]


class Sampler:
    """The acceptance rules, for all sequences. Each is pure, so that it can be compiled."""

    def __init__(self, kernels: Kernels, controls: LogitsProcessor) -> None:
        self.kernels = kernels
        self.controls = controls

    def draw(self, logits: mx.array, positions: mx.array, metadata: SamplingMetadata) -> mx.array:
        """One token for each row of logits, which the controls have already adjusted."""
        logits = apply_filters(logits, metadata.filters)
        return self.kernels.draw(logits, positions, None if metadata.greedy else metadata.sampling)

    def exact(
        self, logits: mx.array, chain: Chain, position: mx.array, counts: mx.array, metadata: SamplingMetadata
    ) -> Acceptance:
        """The lossless rule: keep a draft if it is the very token that plain decoding would draw there."""
        positions = following(position, logits.shape[0])
        drawn = self.kernels.replayed(self._draw_causal)(logits, positions, counts, metadata, chain.tokens)
        return self._match(drawn, chain, counts, metadata)

    def _draw_causal(
        self,
        logits: mx.array,
        positions: mx.array,
        counts: mx.array,
        metadata: SamplingMetadata,
        fed: mx.array,
    ) -> mx.array:
        return self.draw(self.controls.causal(logits, positions, counts, metadata, fed), positions, metadata)

    def batches(self, rule: Rule, rows: int) -> bool:
        """Whether `exact_batch` should serve a verify that shares its pass. It saves launches, which only a GPU has."""
        return (
            rule == self.exact
            and rows <= MOST_BATCHED_ROWS
            and {"draw", "draw_batch"} <= self.kernels.tuned.keys()
        )

    def exact_batch(self, verifies: list[RuleInputs]) -> list[Acceptance]:
        """The exact rule for several streams, with one draw for as many as a launch can take."""
        adjust, match = self.kernels.compiled(self._adjust), self.kernels.compiled(self._match)
        group, rest = verifies[:MAX_STREAMS], verifies[MAX_STREAMS:]
        samplings = tuple(None if each.metadata.greedy else each.metadata.sampling for each in group)
        # Only the draw asks whether a stream is greedy, so both kinds can share the other traces.
        group = [each._replace(metadata=each.metadata._replace(greedy=False)) for each in group]
        logits = tuple(adjust(*each) for each in group)
        drawn = self.kernels.draw_batch(logits, tuple(each.position for each in group), samplings)
        parts = zip(split_rows(drawn, [own.shape[0] for own in logits]), group, strict=True)
        accepted = [match(own, each.chain, each.counts, each.metadata) for own, each in parts]
        return accepted + self.exact_batch(rest) if rest else accepted

    def _adjust(
        self, logits: mx.array, chain: Chain, position: mx.array, counts: mx.array, metadata: SamplingMetadata
    ) -> mx.array:
        """The logits that the exact rule draws from."""
        logits = self.controls.causal(
            logits, following(position, logits.shape[0]), counts, metadata, chain.tokens
        )
        return apply_filters(logits, metadata.filters)

    def _match(
        self, drawn: mx.array, chain: Chain, counts: mx.array, metadata: SamplingMetadata
    ) -> Acceptance:
        """The acceptance of the drafts that equal the drawn tokens."""
        drafts = chain.tokens[1:, None]
        accepted = (drafts == drawn[:-1, None]) & ~self.controls.ends_bonus(drafts, metadata)
        return finalize(drawn, leading(accepted, chain, metadata), counts)

    def threshold(
        self, logits: mx.array, chain: Chain, position: mx.array, counts: mx.array, metadata: SamplingMetadata
    ) -> Acceptance:
        """DiffuSpace's lossy rule: keep a draft that is likely enough, given how unsure the target is."""
        positions = following(position, logits.shape[0])
        logits = self.controls.frozen(logits, positions, counts, metadata)
        count = leading(self.plausible(logits[:-1], chain.tokens[1:])[:, None], chain, metadata)
        drafts = mx.roll(chain.tokens, -1)
        tokens = mx.where(ordinals(drafts.size) < count, drafts, self.draw(logits, positions, metadata))
        return finalize(tokens, count, counts)

    def plausible(self, logits: mx.array, drafts: mx.array) -> mx.array:
        """For each draft, whether the threshold rule accepts it."""
        p = mx.softmax(logits, axis=-1)
        entropy = -(p * mx.log(mx.maximum(p, 1e-12))).sum(axis=-1)
        return pick(p, drafts) >= THRESHOLD_SCALE * mx.exp(-entropy)

    def uncontrolled(
        self, logits: mx.array, chain: Chain, position: mx.array, counts: mx.array, metadata: SamplingMetadata
    ) -> Acceptance:
        """The exact rule with no bonuses. DiffuSpace's speculation draws its first token so."""
        off = metadata.ending._replace(bonus=mx.array([0.0]))
        return self.exact(logits, chain, position, counts, metadata._replace(ending=off, think_end=off))


def ordinals(rows: int) -> mx.array:
    return int32(*range(1, rows + 1))


def following(position: mx.array, rows: int) -> mx.array:
    """The next `rows` positions."""
    return position + ordinals(rows)


def leading(accepted: mx.array, chain: Chain, metadata: SamplingMetadata) -> mx.array:
    """How many tokens a verify gives: up to the first draft that is rejected, dead, or ends the phase.

    `accepted` is a column, [drafts, 1]. A reshape here would split the fused comparisons into two launches.
    """
    live = chain.live
    if accepted.size == 0:
        return live
    goes_on = accepted & (chain.tokens[1:, None] != metadata.phase_ends)
    return mx.where(goes_on, live, mx.minimum(ordinals(accepted.size)[:, None], live)).min().reshape(1)


def finalize(tokens: mx.array, count: mx.array, counts: mx.array) -> Acceptance:
    """The acceptance of the first `count` tokens."""
    kept = (ordinals(tokens.size) <= count).astype(mx.int32)
    return Acceptance(tokens, count, tokens[count - 1], counts.at[tokens].add(kept))


def pick(values: mx.array, tokens: mx.array) -> mx.array:
    """Each row's value for its token."""
    return mx.take_along_axis(values, tokens[:, None], axis=-1).squeeze(-1)


def probability(kernels: Kernels, logits: mx.array, tokens: mx.array) -> mx.array:
    return mx.exp(pick(logits, tokens) - kernels.logsumexp(logits))
