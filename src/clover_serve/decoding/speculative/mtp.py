"""Drafts with Qwen's MTP head, a token a pass."""

import mlx.core as mx

from clover_serve.decoding.sequence import Sequence
from clover_serve.model.draft.mtp import Mtp, MtpInputs, MtpState
from clover_serve.model.segment import Passes, Segment
from clover_serve.model.state import DrafterState, int32
from .base import BlockDrafter, DraftBlock, TargetRows
from .cache import DrafterCache
from .selector import Selector, Shortlists

MOST_ROWS = 8
"""The anchor and 7 drafts. Each costs a pass, and few are accepted beyond these."""

LAST_ROW = "mtp_last"


class MtpDrafter(BlockDrafter):
    """One sequence's MTP drafter.

    An entry needs the token after it. So the cache ends one short of the target's, and the target's last
    final row waits beside it: for the anchor, or after a restore, for whatever token comes next.
    """

    reads_final_rows = True

    def __init__(self, network: Mtp, selector: Selector, seq: Sequence, width: int) -> None:
        super().__init__(width)
        self.network = network
        self.selector = selector
        self.cache = DrafterCache(network.group, seq.state)
        self._stand_at(0, mx.zeros((1, seq.target.config.hidden), network.dtype))

    def _stand_at(self, length: int, last: mx.array) -> None:
        self.last = last
        # A reply may end within a verify, and its saved state then needs an earlier row than the last one kept.
        self._recent, self._recent_length = last, int32(length)

    def attach(self, seq: Sequence) -> None:
        """Without a saved state, the first entry has zeros for the target's row."""
        self.cache.restore(seq.drafter_state, max(seq.prefilled - 1, 0))
        self._stand_at(seq.prefilled, seq.drafter_state.get(LAST_ROW, self.last))

    def drafter_state(self, length: int) -> DrafterState:
        return {
            LAST_ROW: self._recent[length - self._recent_length],
            **self.cache.drafter_state(length - 1),
        }

    def draft(self, seq: Sequence) -> Passes[DraftBlock]:
        self.cache.make_room(seq.min_position, seq.max_position)
        window, head, position = self.cache.window, self.selector.head_for(seq), seq.state.length
        entry = position - 1
        state = MtpState(MtpInputs(window.cache, entry - window.first, entry, self.last, []), head)
        token, earlier = seq.anchor, list[Shortlists]()
        while True:
            output = yield Segment(self.network, state, "decode", token, seq.max_position)
            draft, lists = self.selector.draft(seq, output, head, earlier)
            if draft.tokens.size >= self.width:
                return draft
            token, earlier = draft.tokens[-1:], [lists]

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        cache = self.cache
        cache.make_room(horizon, horizon)
        skipped = int(start == 0)  # no row precedes the first token
        if skipped < rows.tokens.size:
            hidden = mx.concatenate([self.last, rows.final[:-1]])[skipped:]
            position = int32(start + skipped - 1)
            cache.take_chunk(self.network.remember(cache.window, rows.tokens[skipped:], hidden, position))
        self._stand_at(start + rows.tokens.size, rows.final[-1:])

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        """Even accepted drafts get new entries, made of the target's rows and not of the head's own."""
        cache, self._recent_length = self.cache, seq.state.length
        cache.make_room(seq.min_position, seq.max_position)
        cache.window, self._recent, self.last = seq.kernels.compiled(self.network.absorb)(
            cache.window, self.last, rows.tokens, rows.final, seq.state.length, kept
        )
        return cache.window, self._recent, self.last
