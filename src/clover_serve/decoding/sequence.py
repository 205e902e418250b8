"""One request on its way through the target."""

from dataclasses import dataclass

import mlx.core as mx

from ..model.segment import ALL_ROWS, Kind, Segment, Trace
from ..model.state import int32
from ..model.target import Target
from .controls import Steering, after_first
from .reply import Reply, Scores, Unread
from .sampler import Chain, Rule, Sampler, Verdict
from .settings import Settings


@dataclass(frozen=True)
class Chunking:
    """Limits on a prompt chunk. Attention's time and scratch memory grow with rows times context."""

    rows: int
    area: int

    def end(self, start: int, total: int) -> int:
        rows = min(self.rows, total - start)
        return start + max(min(rows, self.area // (start + rows)), 1)


class Sequence:
    """The state holds every token but the newest, the anchor, which is chosen but not yet fed.

    With pipelining the device runs a cycle ahead of `reply`. So positions and counts are arrays here, and the
    host knows the anchor's position only within bounds.
    """

    def __init__(
        self, target: Target, sampler: Sampler, settings: Settings, context: int, chunking: Chunking
    ) -> None:
        self.target = target
        self.kernels = target.kernels
        self.sampler = sampler
        self.settings = settings
        self.chunking = chunking
        self.steering = Steering.of(settings)
        self.reply = Reply(settings)
        self.state = target.new_state(context)
        self.anchor = int32(settings.prompt[-1])
        self.counts = mx.zeros(target.config.vocabulary, dtype=mx.int32)

    @property
    def least_position(self) -> int:
        return self.reply.history.size - 1

    @property
    def most_position(self) -> int:
        return self.least_position + self.reply.most_unread

    def segment(
        self, kind: Kind, tokens: mx.array, start: int, logit_rows: slice | mx.array | None
    ) -> Segment:
        return Segment(self.target, self.state, kind, tokens, start, logit_rows)

    def verify(self, chain: Chain) -> Segment:
        return Segment(
            self.target, self.state, "step", chain.tokens, self.most_position, ALL_ROWS, chain.live
        )

    def behind_anchor(self, filler: int, rows: int) -> mx.array:
        return mx.where(after_first(rows), filler, self.anchor)

    def judge(self, rule: Rule, trace: Trace, chain: Chain, position: mx.array) -> Verdict:
        return self.kernels.compiled(rule)(trace.logits, chain, position, self.counts, self.steering)

    def advance(self, trace: Trace, chain: Chain, verdict: Verdict, also: object = None) -> None:
        """Start the device on a cycle, and on whatever else outlives it: lazy state would grow without end."""
        wants_scores = self.settings.logprobs is not None
        scores = Scores.of(self.kernels, trace.logits, verdict.tokens) if wants_scores else None
        self.anchor, self.counts = verdict.anchor, verdict.counts
        self.reply.expect(Unread(verdict.tokens, verdict.size, chain.live, scores, trace.alone))
        mx.async_eval(verdict, scores, self.state.arrays, also)
        if not self.kernels.pipelined:
            self.reply.collect()
