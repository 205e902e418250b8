"""Drafts with DFlash: a block of masks behind the anchor, filled in one pass."""

import mlx.core as mx

from clover_serve.decoding.sequence import Sequence
from clover_serve.model.draft.common import Head, Window
from clover_serve.model.draft.dflash import DFlash, DraftState
from clover_serve.model.segment import ForwardOutput, Passes, Segment
from clover_serve.model.state import DrafterState, int32
from .base import BlockDrafter, DraftBlock, TargetRows
from .cache import DrafterCache
from .selector import Selector, Shortlists

SHORT_BLOCK = 8
"""A drafter with a longer block also works with this one, at half the cost, and does if no more is verified."""


class DFlashDrafter(BlockDrafter):
    """One sequence's DFlash or DFlash2 drafter: the shared network, and KV caches of its own."""

    def __init__(self, network: DFlash, selector: Selector, seq: Sequence, width: int) -> None:
        super().__init__(width)
        self.network = network
        self.selector = selector
        self.caches = [DrafterCache(group, seq.state) for group in network.groups]

    @property
    def windows(self) -> list[Window]:
        return [cache.window for cache in self.caches]

    def attach(self, seq: Sequence) -> None:
        for cache in self.caches:
            cache.restore(seq.drafter_state, seq.prefilled)

    def drafter_state(self, length: int) -> DrafterState:
        return {key: rows for cache in self.caches for key, rows in cache.drafter_state(length).items()}

    def make_room(self, least: int, most: int) -> None:
        for cache in self.caches:
            cache.make_room(least, most)

    def draft(self, seq: Sequence) -> Passes[DraftBlock]:
        self.make_room(seq.min_position, latest := seq.max_position)
        config, head, position = self.network.config, self.selector.head_for(seq), seq.state.length
        rows = config.block_size if self.width > SHORT_BLOCK else min(config.block_size, SHORT_BLOCK)
        block = seq.behind_anchor(config.mask_id, rows)
        output = yield Segment(self.network, DraftState(self.windows, position, head), "block", block, latest)
        draft, lists = self.selector.draft(seq, output, head, [])
        self.on_draft(output, head, lists)
        return draft

    def on_draft(self, output: ForwardOutput, head: Head, lists: Shortlists) -> None:
        """Told of the candidates that each draft was chosen from."""

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        """Rows that will have left every window by the horizon are skipped."""
        assert rows.aux_hidden is not None
        self.make_room(horizon, horizon)
        firsts, end = [max(cache.first, start) for cache in self.caches], start + rows.tokens.size
        if (earliest := min(firsts)) >= end:
            return
        shared = self.network.context(rows.aux_hidden[earliest - start :])
        for group, (cache, first) in enumerate(zip(self.caches, firsts, strict=True)):
            if first < end:
                cache.take_chunk(
                    self.network.remember(group, cache.window, shared[first - earliest :], int32(first))
                )

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        assert rows.aux_hidden is not None
        self.make_room(position := seq.min_position, position)  # the last cycle has been read
        windows = seq.kernels.compiled(self.network.absorb)(self.windows, rows.aux_hidden, seq.state.length)
        for cache, window in zip(self.caches, windows, strict=True):
            cache.window = window
        return windows
