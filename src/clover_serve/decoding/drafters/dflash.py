"""Drafts with DFlash2."""

import mlx.core as mx
import numpy as np

from ...kernels.operands import MAX_STEP_ROWS, Chance
from ...model.dflash import DFlash, DraftState, Head, Window
from ...model.segment import Passes, Segment
from ...model.state import Notes, copy_rows, int32
from ..sequence import Sequence
from .base import BlockDrafter, Guess, Rows

RECENT_TOKENS = 256
MOST_UNCOVERED = 0.02
"""The trimmed head saves about what it loses when this share of recent tokens lies outside it."""


class Selector:
    """Turns the drafter's logits into a chain. One serves all sequences, so that its traces are shared."""

    def __init__(self, network: DFlash) -> None:
        self.network = network
        self._uncovered = np.ones(network.full_head.tokens.size, dtype=np.bool_)
        self._uncovered[np.array(network.trimmed_head.tokens)] = False

    def head_for(self, seq: Sequence) -> Head:
        recent = seq.reply.history[-RECENT_TOKENS:]
        covered = np.count_nonzero(self._uncovered.take(recent)) <= MOST_UNCOVERED * recent.size
        return self.network.trimmed_head if covered else self.network.full_head

    def select(
        self,
        logits: mx.array,
        hidden: mx.array,
        head_tokens: mx.array,
        anchor: mx.array,
        position: mx.array,
        counts: mx.array,
        chance: Chance,
    ) -> Guess:
        network, kernels = self.network, self.network.kernels
        columns, values = kernels.shortlist(logits, network.config.candidates)
        projected = kernels.linear(hidden, network.hidden_projection)
        chain, confidence = kernels.select_chain(
            anchor, columns, values, head_tokens, projected, network.codebooks, counts, position + 1, chance
        )
        return Guess(chain, confidence)


class DFlashDrafter(BlockDrafter):
    def __init__(self, selector: Selector, width: int) -> None:
        super().__init__(width)
        self.selector = selector
        self.network = selector.network
        self.first = 0  # the host's copy of window.first
        self.window = self.network.new_window(self.first)

    def attach(self, seq: Sequence) -> None:
        """Without notes, as after a request that did not draft, it sees only what comes from here on."""
        rows = seq.notes.get("dflash")
        self.first = seq.prefilled - (0 if rows is None else rows.shape[3])
        self.window = self.network.new_window(self.first)
        if rows is not None:
            self.window = self.window._replace(
                cache=mx.slice_update(self.window.cache, rows, int32(0), axes=(3,))
            )

    def notes(self, length: int) -> Notes:
        start = max(self.oldest_seen_from(length) - self.first, 0)
        return (
            {"dflash": copy_rows(self.window.cache, start, length - self.first)}
            if length > self.first
            else {}
        )

    def oldest_seen_from(self, position: int) -> int:
        return max(position - self.network.config.window + 1, 0)

    def guess(self, seq: Sequence) -> Passes[Guess]:
        config, head, position = self.network.config, self.selector.head_for(seq), seq.state.length
        block = seq.behind_anchor(config.mask_id, config.block_size)
        trace = yield Segment(
            self.network, DraftState(self.window, position, head), "block", block, seq.most_position
        )
        select = seq.kernels.compiled(self.selector.select)
        return select(
            trace.logits, trace.hidden, head.tokens, seq.anchor, position, seq.counts, seq.steering.chance
        )

    def absorb_chunk(self, rows: Rows, start: int, horizon: int) -> None:
        """Only the window's rows matter. On a GPU nothing runs until the first draft, after the first token."""
        taps = rows.taps
        assert taps is not None
        if horizon + MAX_STEP_ROWS - self.first > self.window.cache.shape[3]:
            self.slide(self.oldest_seen_from(horizon))
        skipped = max(self.first - start, 0)
        if skipped < taps.shape[0]:
            self.window = self.network.absorb(self.window, taps[skipped:], int32(start + skipped))

    def absorb_step(self, seq: Sequence, rows: Rows, kept: mx.array) -> object:
        assert rows.taps is not None
        if seq.most_position + MAX_STEP_ROWS - self.first > self.window.cache.shape[3]:
            self.slide(self.oldest_seen_from(seq.least_position))
        self.window = seq.kernels.compiled(self.network.absorb)(self.window, rows.taps, seq.state.length)
        return self.window

    def slide(self, first: int) -> None:
        """Move the rows still in view to the front. Keys stay in time order, which a ring would not give."""
        self.window = Window(mx.roll(self.window.cache, self.first - first, axis=3), int32(first))
        self.first = first
