"""Adaptive speculation: only as many drafts are verified as are worth their rows."""

from dataclasses import dataclass

import mlx.core as mx

from clover_serve.decoding.output import to_list
from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.sequence import Sequence
from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.model.segment import Passes
from clover_serve.model.state import DrafterState, int32
from .base import BlockDrafter, DraftBlock, Drafter, TargetRows
from .calibration import CONFIDENCE_LIMIT
from .lookup import Copier, Copy
from .policy import VerifyPlan, WidthPolicy


@dataclass
class Proposal:
    """A block that was drafted. The reply does not depend on it, so it grades even drafts never verified."""

    start: int  # in the reply
    tokens: list[int]
    confidence: list[float]
    depth: int = 0

    def grade(self, reply: list[int], policy: WidthPolicy) -> bool:
        """Teach the policy as much as the reply shows. Returns whether some of the block is still ungraded."""
        while self.depth < len(self.tokens) and self.start + self.depth < len(reply):
            right = self.tokens[self.depth] == reply[self.start + self.depth]
            policy.learn(self.confidence, self.depth, right)
            self.depth = self.depth + 1 if right else len(self.tokens)
        return self.depth < len(self.tokens)


class AdaptiveDrafter(Drafter):
    """A drafter under a width policy. If `optional`, it may also be skipped, or give way to prompt lookup."""

    def __init__(self, inner: Drafter, policy: WidthPolicy, optional: bool) -> None:
        self.inner = inner
        self.reads_final_rows = inner.reads_final_rows
        self.policy = policy
        self.optional = optional
        self._copier: Copier | None = None
        self._proposals: list[Proposal] = []
        self._drafts: list[tuple[int, DraftBlock]] = []  # with where in the reply each starts; not yet read
        self._verifying: DraftBlock | None = None  # this cycle's, whose start is known after the wait
        self._standing: tuple[int, int, mx.array, mx.array] | None = None  # see `draft_ahead`
        self._drafted: list[bool] = []  # whether the drafter ran, for each cycle not yet reviewed
        self._reviewed = self._known = 0  # the reply's cycles and tokens at the last review
        self._skipping = False
        self._copying = False  # whether the last verify was a copy, and wider than the drafter's
        self._unabsorbed: list[TargetRows] = []  # the latest plain cycles, which the drafter has yet to see

    def attach(self, seq: Sequence) -> None:
        self._reviewed, self._known = seq.reply.cycles, len(seq.reply.tokens)
        self.inner.attach(seq)

    def drafter_state(self, length: int) -> DrafterState:
        self.catch_up(length)
        return self.inner.drafter_state(length)

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        self.inner.on_prefill(rows, start, horizon)

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        """A skipped drafter takes rows in batches: one by one, each would cost a read of its weights."""
        if self._verifying is not None:
            self._drafts.append((len(seq.reply.tokens), self._verifying))
        plain = self._skipping and rows.tokens.size == 1
        if not plain or len(self._unabsorbed) == MAX_DECODE_TOKENS:
            self.catch_up(seq.min_position)
            return self.inner.on_verify(seq, rows, kept)
        self._unabsorbed.append(rows)
        return rows

    def catch_up(self, length: int) -> None:
        if rows := self._unabsorbed:
            self._unabsorbed = []
            self.inner.on_prefill(TargetRows.joined(rows), length - len(rows), length)

    def propose(self, seq: Sequence) -> Passes[Chain]:
        self.policy.set_context(seq.min_position)
        if self._copying and (chain := (yield from self.copy_on(seq))):
            return chain
        draft, self._skipping = None, self.optional and self.policy.skips_draft()
        if not self._skipping and isinstance(self.inner, BlockDrafter):
            if self._unabsorbed:
                yield from seq.reply.collect()
                self.catch_up(seq.min_position)
            draft = yield from self.inner.queue_draft(seq)
        self.review(seq)
        self._drafted.append(draft is not None)
        self._verifying, copier = draft, self.copier(seq)
        # Unless a copy is in sight, the last cycle stays unread until this one is built, so the device never idles.
        if draft is None and not (copier and (copier.promising or copier.copy(self.policy.costs.rows - 1))):
            return Chain(seq.anchor, int32(1))
        if draft is not None and seq.reply.max_unread and not (copier and copier.promising):
            return self.draft_ahead(seq, draft)

        copy = yield from self.latest_copy(seq)
        plan = self.policy.plan(draft is not None, copy, must_draft=not self.optional)
        self._copying = plan.rows > self.policy.rows
        return self.assemble(seq, plan, None if self._copying else draft, copy)

    def copy_on(self, seq: Sequence) -> Passes[Chain | None]:
        """The next verify of a wide copy, while that still beats the drafter, which then need not run."""
        copy = yield from self.latest_copy(seq)
        plan = self.policy.plan(True, copy, must_draft=False)
        self._copying = plan.rows > self.policy.rows
        if not self._copying:
            return None
        self._skipping, self._verifying = True, None
        self._drafted.append(False)
        return self.assemble(seq, plan, None, copy)

    def draft_ahead(self, seq: Sequence, draft: DraftBlock) -> Chain:
        """A verify that is planned from the cycles before the last. The plan stands until the policy is revised."""
        if self._standing is None or self._standing[0] != self.policy.revision:
            plan = self.policy.plan(True, None, must_draft=not self.optional)
            terms, gain = mx.array(plan.terms, dtype=mx.float32), mx.array([plan.fallback_gain])
            self._standing = self.policy.revision, plan.rows, terms, gain
        _, rows, terms, gain = self._standing
        anchor_alone = Chain(draft.tokens[:rows], int32(1))
        return (
            seq.kernels.compiled(choose_chain)(draft, terms, anchor_alone, gain) if rows > 1 else anchor_alone
        )

    def copier(self, seq: Sequence) -> Copier | None:
        """The reply's prompt lookup, which has seen the cycles that have been read."""
        history = seq.reply.history
        if self.optional and not self._copier:
            self._copier = self.policy.lookup.copier(history[: history.size - len(seq.reply.tokens)])
        if self._copier:
            self._copier.follow(history)
        return self._copier

    def latest_copy(self, seq: Sequence) -> Passes[Copy | None]:
        """A copy starts from the last cycle's tokens, so this waits for them."""
        yield from seq.reply.collect()
        self.review(seq)
        copier = self.copier(seq)
        return copier.copy(self.policy.costs.rows - 1) if copier else None

    def assemble(self, seq: Sequence, plan: VerifyPlan, draft: DraftBlock | None, copy: Copy | None) -> Chain:
        copied = (copy.tokens if copy else []) + [0] * plan.rows
        chain = Chain(int32(int(seq.reply.history[-1]), *copied[: plan.rows - 1]), int32(plan.fallback_rows))
        if draft is not None and plan.rows > 1:
            terms = mx.array(plan.terms, dtype=mx.float32)
            chain = seq.kernels.compiled(choose_chain)(draft, terms, chain, mx.array([plan.fallback_gain]))
        if seq.kernels.pipelined:
            return chain
        return Chain(chain.tokens[: to_list(chain.live)[0]], chain.live)

    def review(self, seq: Sequence) -> None:
        """Tell the policy what the cycles that have been read show. Nothing here waits for the device."""
        reply = seq.reply
        if reply.cycles == self._reviewed or reply.last_cycle is None:
            return
        drafted = self._drafted[reply.cycles - self._reviewed - 1]
        del self._drafted[: reply.cycles - self._reviewed]
        self.policy.observe(reply.last_cycle, drafted, len(reply.tokens) - self._known)
        self._reviewed, self._known = reply.cycles, len(reply.tokens)

        confidences = []
        while self._drafts and self._drafts[0][0] < len(reply.tokens):
            start, draft = self._drafts.pop(0)
            confidences.append(to_list(draft.confidence))
            self._proposals.append(
                Proposal(start, to_list(draft.tokens)[1 : self.policy.rows], confidences[-1])
            )
        self._proposals = [
            proposal for proposal in self._proposals if proposal.grade(reply.tokens, self.policy)
        ]
        for confidence in confidences:
            self.policy.remember(confidence)


def choose_chain(draft: DraftBlock, terms: mx.array, fallback: Chain, fallback_gain: mx.array) -> Chain:
    """The prefix of the draft with the most expected tokens over its price, unless the fallback gains more.

    This runs on the device, as the draft is still being computed. See `VerifyPlan` for the terms.
    """
    rows = fallback.tokens.size
    q = mx.clip(draft.confidence[: rows - 1], 1 - CONFIDENCE_LIMIT, CONFIDENCE_LIMIT)
    offset, slope, price = mx.split(terms.flatten(), 3)
    gains = mx.cumsum(mx.cumprod(mx.sigmoid(offset + slope * mx.log(q / (1 - q))))) - price
    better = gains.max(keepdims=True) > fallback_gain
    live = mx.argmax(gains, keepdims=True).astype(mx.int32) + 2
    return Chain(
        mx.where(better, draft.tokens[:rows], fallback.tokens), mx.where(better, live, fallback.live)
    )
