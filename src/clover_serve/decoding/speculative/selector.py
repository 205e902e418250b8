"""The draft sampler: from a drafter's logits to a chain, with the target's own penalties and noise."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from clover_serve.decoding.sequence import Sequence
from clover_serve.kernels.operands import MAX_DECODE_TOKENS, Codebooks, SamplingArrays
from clover_serve.model.draft.common import Head
from clover_serve.model.draft.dflash import DFlash
from clover_serve.model.draft.mtp import Mtp
from clover_serve.model.segment import ForwardOutput
from .base import DraftBlock

RECENT_TOKENS = 256
MOST_UNCOVERED = 0.02
"""The trimmed head saves about what it loses when this share of recent tokens lies outside it."""

CANDIDATES = 16
"""A draft is the best of this many tokens, which spares it a pass over the vocabulary."""

LEAST_RANK = 8
"""Of codebooks that every back end serves."""

Books = tuple[mx.array, mx.array]
"""Codebooks that may change. A compiled function must be given them, or its trace would keep the first ones."""


class Shortlists(NamedTuple):
    """Each draft row's top-k candidates."""

    columns: mx.array  # int32 [drafts, candidates], of the head
    logits: mx.array


class Selector:
    """The choice of each row's best candidate. One serves all sequences, so that its traces are shared."""

    books: Books | None = None

    def __init__(self, network: DFlash | Mtp) -> None:
        self.kernels = network.kernels
        self.candidates = min(CANDIDATES, network.trimmed_head.tokens.size)
        self._full, self._trimmed = network.full_head, network.trimmed_head
        self._uncovered = np.ones(self._full.tokens.size, dtype=np.bool_)
        self._uncovered[np.array(self._trimmed.tokens)] = False
        self._zeros = mx.zeros((max(self._uncovered.size, MAX_DECODE_TOKENS), LEAST_RANK), network.dtype)
        mx.eval(self._zeros)

    def head_for(self, seq: Sequence) -> Head:
        recent = seq.reply.history[-RECENT_TOKENS:]
        covered = np.count_nonzero(self._uncovered.take(recent)) <= MOST_UNCOVERED * recent.size
        return self._trimmed if covered else self._full

    def draft(
        self, seq: Sequence, output: ForwardOutput, head: Head, earlier: list[Shortlists]
    ) -> tuple[DraftBlock, Shortlists]:
        """`select`, compiled, for a sequence's latest drafter pass."""
        select = self.kernels.compiled(self.select)
        rows = output.logits, output.hidden, earlier, head.tokens
        return select(*rows, seq.anchor, seq.state.length, seq.counts, seq.metadata.sampling, self.books)

    def edges(self, hidden: mx.array, drafts: int, books: Books | None) -> tuple[mx.array, Codebooks]:
        """What scores a candidate against the token before it. Here that token makes no difference."""
        return self._zeros[:drafts], Codebooks(self._zeros, self._zeros)

    def select(
        self,
        logits: mx.array,
        hidden: mx.array,
        earlier: list[Shortlists],
        head_tokens: mx.array,
        anchor: mx.array,
        position: mx.array,
        counts: mx.array,
        sampling: SamplingArrays,
        books: Books | None = None,
    ) -> tuple[DraftBlock, Shortlists]:
        """The chain after the anchor at `position`, through any `earlier` rows and then these. Also their shortlists.

        Walking the earlier rows again gives the same drafts, and lets the penalties count them.
        """
        lists = Shortlists(*self.kernels.shortlist(logits, self.candidates))
        if earlier:
            lists = Shortlists(
                *(mx.concatenate(list(arrays)) for arrays in zip(*earlier, lists, strict=True))
            )
        edges = self.edges(hidden, lists.columns.shape[0], books)
        chain = self.kernels.select_chain(anchor, *lists, head_tokens, *edges, counts, position + 1, sampling)
        return DraftBlock(*chain), lists
