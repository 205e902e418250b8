"""One request on its way through the target."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from clover_serve.core import Image
from clover_serve.model.positions import ImageEmbeddings, lag_at
from clover_serve.model.segment import (
    ALL_ROWS,
    Batched,
    ForwardOutput,
    Kind,
    Launch,
    Passes,
    PrefillLimits,
    Segment,
)
from clover_serve.model.state import DrafterState, RestorePoint, int32
from clover_serve.model.target import Target
from .output import LogprobArrays, PendingCycle, SequenceOutput, to_list
from .sampling.constraints import MASK_SECONDS, Allowed, LogitConstraints
from .sampling.controls import SamplingMetadata, after_first, floats
from .sampling.penalties import PenaltyScope
from .sampling.sampler import Acceptance, Chain, Rule, RuleInputs, Sampler


class Sequence:
    """A running request's model state and sampling state.

    The state holds every token but the newest, the anchor, which is sampled but not yet fed.
    With pipelining the device runs a cycle ahead of `reply`. So positions and counts are arrays here, and the
    host knows the anchor's position only within bounds.
    """

    counts: mx.array  # int32 [vocabulary]: what the penalties count

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        constraints: LogitConstraints,
        reply: SequenceOutput,
        context: int,
        prefill_limits: PrefillLimits,
    ) -> None:
        self.target = target
        self.kernels = target.kernels
        self.sampler = sampler
        self.constraints = constraints
        self.reply = reply  # not empty if the request was preempted
        self.settings = reply.settings
        self.prefill_limits = prefill_limits
        self.state = target.new_state(context, reply.history.size)
        self.anchor = int32(int(reply.history[-1]))
        self.alone = True  # whether it had its last verify's pass to itself
        self.preview: object = None  # a draft that reads the target's KV caches, while it may be running
        self._scope = PenaltyScope(self.settings, target.config.vocabulary, sampler.controls.think_end_id)
        self._phase = reply.phases.phase
        self.metadata = SamplingMetadata.of(self.settings, self._phase)
        self._count()

        self.prefilled = 0  # how much of the history the prefill has behind it
        self.drafter_state: DrafterState = {}  # from its restore point, until its drafter has read it
        self.restore_positions: list[int] = []  # rising; where the prefill has yet to leave a point
        self.points: list[RestorePoint] = []  # new ones, until the cache takes them
        self.get_drafter_state: Callable[[int], DrafterState] = lambda length: {}
        self.encoded: dict[bytes, mx.array] = {}  # by digest: the images that the prefill has reached

    def restore(self, point: RestorePoint) -> None:
        """Start from a restore point, before the decoder runs. The caches must hold its keys and values."""
        self.state.restore(point)
        self.drafter_state = point.drafter_state
        self.reach(point.length)

    def reach(self, length: int) -> None:
        """Note that this much of the history is in the state."""
        self.prefilled, self.state.lag = length, lag_at(self.settings.images, length)
        ahead = {span.image.digest for span in self.settings.images if span.start < length < span.end}
        self.encoded = {digest: rows for digest, rows in self.encoded.items() if digest in ahead}

    def embeddings(self, start: int, stop: int) -> ImageEmbeddings | None:
        embeddings = ImageEmbeddings(self.settings.images, start, stop, self.encoded)
        return embeddings if embeddings.own else None

    @property
    def unencoded_images(self) -> list[Image]:
        """The images whose rows the prefill has yet to be given."""
        ahead = (span.image for span in self.settings.images if span.end > self.prefilled)
        return [image for image in ahead if image.digest not in self.encoded]

    def last_point(self) -> RestorePoint:
        """Where the sequence stands. Drafts that were accepted after the reply's end are left out.

        No cycle may be unread.
        """
        [length], [kept] = to_list(self.state.length), to_list(self.state.kept)
        excess = min(max(length - self.min_position, 0), kept)
        return RestorePoint(
            length - excess, self.state.recurrent, kept - excess, self.get_drafter_state(length - excess)
        )

    @property
    def min_position(self) -> int:
        return len(self.settings.prompt) + len(self.reply.tokens) - 1

    @property
    def max_position(self) -> int:
        return self.min_position + self.reply.max_unread

    def segment(
        self, kind: Kind, tokens: mx.array, start: int, logit_rows: slice | mx.array | None
    ) -> Segment:
        return Segment(self.target, self.state, kind, tokens, start, logit_rows)

    def verify(self, chain: Chain) -> Segment:
        unread, settled = self.reply.max_unread, self.preview is None
        start = self.min_position + unread
        return Segment(
            self.target,
            self.state,
            "decode",
            chain.tokens,
            start,
            ALL_ROWS,
            chain.live,
            settled=settled and not unread,
        )

    def behind_anchor(self, filler: int, rows: int) -> mx.array:
        return mx.where(after_first(rows), filler, self.anchor)

    def update_controls(self) -> None:
        """Bring the sampling state up to the reply. No cycle may be unread."""
        reply, before = self.reply, self._phase
        self._phase = phase = reply.phases.phase
        if phase is not before:
            self.metadata = SamplingMetadata.of(self.settings, phase)
        if phase.answer_start != before.answer_start:
            self._count()
        self.counts = self._scope.slide(self.counts, reply.history)
        if phase.thinking and reply.loops.budget:
            self.constraints.tighten(reply.loops.budget)

    def _count(self) -> None:
        self.counts = self._scope.count(self.reply.history, self._phase)
        self._reasoning_counts = self._scope.count_reasoning(self.reply.history, self._phase)

    def constrain(self, logits: mx.array, allowed: Allowed | None, fed: mx.array | None = None) -> mx.array:
        """Apply what only some requests ask for, and the compiled rules therefore leave out."""
        logits = self.constraints.apply(logits, allowed)
        if self._reasoning_counts is None:
            return logits
        counts, penalties = self.counts + self._reasoning_counts, floats(*self.settings.own_penalties)
        return self.sampler.controls.penalize_only(logits, counts, fed, penalties)

    def accept(
        self, rule: Rule, output: ForwardOutput, chain: Chain, position: mx.array
    ) -> Passes[Acceptance]:
        """The graph that chooses a verify's tokens."""
        inputs = self.rule_inputs(output, chain, position)
        if output.alone or not self.sampler.batches(rule, chain.tokens.size):
            return self.kernels.compiled(rule)(*inputs)
        acceptance: Acceptance = yield Batched(self.sampler.exact_batch, inputs)
        return acceptance

    def rule_inputs(self, output: ForwardOutput, chain: Chain, position: mx.array) -> RuleInputs:
        """A verify's logits and settings. They depend on the whole history, so no cycle may be unread."""
        self.update_controls()
        allowed = self._allowed(output, chain)
        if allowed is not None and (unmasked := chain.tokens.size - len(allowed)):
            chain = chain._replace(live=mx.minimum(chain.live, len(allowed)))
            allowed = np.pad(allowed, [(0, unmasked), (0, 0)], constant_values=True)
        if self.reply.phases.undecided:
            chain = chain._replace(live=int32(1))
        logits = self.constrain(output.logits, allowed, chain.tokens)
        lookback = self._scope.lookback(self.reply.history, chain.tokens)
        end = len(self.reply.tokens) + len(logits)
        # Compiled, the ramps cost little, and skipping them would need traces of its own.
        ramping = self.kernels.compiling or end > self.settings.tokens_without_bonus
        metadata = self.metadata._replace(lookback=lookback, ramping=ramping)
        return RuleInputs(logits, chain, position, self.counts, metadata)

    def _allowed(self, output: ForwardOutput, chain: Chain) -> Allowed | None:
        """The tokens that a grammar or a budget allows in each row. The device verifies while the host finds them."""
        reply = self.reply
        self.constraints.follow(reply.tokens)
        if not self.constraints.binds(len(reply.tokens) + chain.tokens.size):
            return None
        drafts = to_list(chain.tokens)[1:]
        return self.constraints.allowed(reply.tokens, drafts, MASK_SECONDS)

    def before_verify(self, chain: Chain) -> object:
        """What must be computed before a verify starts, beside the last cycle.

        A preview reads the KV caches that the verify writes. A grammar needs the drafts on the host.
        """
        reply, preview, self.preview = self.reply, self.preview, None
        guided = self.constraints.binds(len(reply.tokens) + reply.max_unread + chain.tokens.size)
        return (preview, chain.tokens) if guided else preview

    def advance(
        self, output: ForwardOutput, chain: Chain, acceptance: Acceptance, drafter_arrays: object = None
    ) -> Passes[None]:
        """Start the device on an acceptance, and on whatever else outlives it: lazy state would grow without end."""
        wants_scores = self.settings.logprobs is not None
        scores = LogprobArrays.of(self.kernels, output.logits, acceptance.tokens) if wants_scores else None
        self.anchor, self.counts, self.alone = acceptance.anchor, acceptance.counts, output.alone
        self.reply.expect(PendingCycle(acceptance.tokens, acceptance.size, chain.live, scores, output.alone))
        yield Launch((acceptance, scores, self.state.arrays, drafter_arrays))
        if not self.kernels.pipelined:
            yield from self.reply.collect()
