"""DFlash2 drafts as DFlash does, but picks each candidate for how well it follows the one before.

Its two codebooks score those pairs. They go on learning from the replies that are served, which makes up for some
of what a drafter loses on a model that it was not trained for. What they learn stays in memory.
"""

from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from clover_serve.decoding.sequence import Sequence
from clover_serve.kernels.operands import Codebooks
from clover_serve.model.draft.common import Head
from clover_serve.model.draft.dflash2 import DFlash2
from clover_serve.model.segment import ForwardOutput
from .base import TargetRows
from .dflash import DFlashDrafter
from .selector import Books, Selector, Shortlists

BATCH = 64
"""Drafts for each update. An update copies both codebooks, in 250 MB of a cycle's scratch, so it must be rare."""

STEP = 4.0
"""About how far, in nats, a first error moves a pair's score. Steps shrink as a token's errors add up (Adagrad)."""


class Lattice(NamedTuple):
    """What the selector scored for each row of a draft."""

    candidates: mx.array  # int32 [rows, candidates]: tokens
    logits: mx.array
    hidden: mx.array  # [rows, hidden]; for `descend`, projected to [rows, rank]


class Learnt(NamedTuple):
    """The codebooks, and for each token in each, 1 plus its squared errors so far."""

    predecessor: mx.array  # [vocabulary, rank]
    successor: mx.array
    predecessor_errors: mx.array  # float32 [vocabulary]
    successor_errors: mx.array


class EdgeSelector(Selector):
    """DFlash2's selector, which scores each pair of neighbouring candidates."""

    def __init__(self, network: DFlash2) -> None:
        super().__init__(network)
        self.network = network
        self.candidates = network.config.candidates
        books = network.codebooks
        unseen = mx.ones(books.predecessor.shape[0])
        self.learnt = Learnt(books.predecessor, books.successor, unseen, unseen)
        self.books = self.learnt[:2]
        self._graded: list[tuple[Lattice, list[int]]] = []

    def edges(self, hidden: mx.array, drafts: int, books: Books | None) -> tuple[mx.array, Codebooks]:
        return self.project(hidden), Codebooks(*(books or self.learnt[:2]))

    def project(self, hidden: mx.array) -> mx.array:
        return self.kernels.linear(hidden, self.network.hidden_projection)

    def grade(self, lattice: Lattice, chain: list[int]) -> Learnt | None:
        """Note a draft's anchor and the tokens that its cycle gave. Each full batch returns an update, to `commit`."""
        self._graded.append((lattice, chain))
        if len(self._graded) < BATCH:
            return None
        graded, self._graded = self._graded, []
        examples, first = [], 0
        for own, tokens in graded:
            rows = range(first, first := first + own.logits.shape[0])
            examples += [(row, *pair) for row, pair in zip(rows, pairwise(tokens), strict=False)]
        taken, before, truth = mx.array(examples).T
        parts = zip(*(own for own, _ in graded), strict=True)
        candidates, logits, hidden = (mx.concatenate(list(part))[taken] for part in parts)
        return descend(self.learnt, Lattice(candidates, logits, self.project(hidden)), before, truth)

    def commit(self, learnt: Learnt) -> None:
        """The network gives up its old codebooks too, so that only one pair stays in memory."""
        self.learnt, self.network.codebooks = learnt, Codebooks(learnt.predecessor, learnt.successor)
        self.books = learnt[:2]


def descend(learnt: Learnt, lattice: Lattice, before: mx.array, truth: mx.array) -> Learnt:
    """One step down the cross-entropy of each row's true token, given the true token `before` it.

    A gradient is divided by its squared length, so a step's effect on the scores does not depend on the weights' scale.
    """
    candidates, hidden = lattice.candidates, lattice.hidden.astype(mx.float32)
    previous = learnt.predecessor[before]
    wanted, offered = previous * hidden, learnt.successor[candidates] * hidden[:, None]
    scores = lattice.logits + (offered * previous[:, None]).sum(axis=-1)
    right = candidates == truth[:, None]
    error = mx.nan_to_num(mx.softmax(scores, axis=-1) - right) * right.any(axis=-1, keepdims=True)

    def moved(
        book: mx.array,
        errors: mx.array,
        tokens: mx.array,
        squares: mx.array,
        gradient: mx.array,
        size: mx.array,
    ) -> tuple[mx.array, mx.array]:
        """`tokens` and `squares` are [rows, n], `gradient` is [rows, n, rank], and `size` is [rows]."""
        errors, size = errors.at[tokens].add(squares), mx.nan_to_num(size, posinf=0)
        rate = STEP * mx.rsqrt(errors[tokens]) / (size + size.mean())[:, None]
        step = mx.nan_to_num(rate[..., None] * gradient, posinf=0, neginf=0)
        return book.at[tokens].subtract(step.astype(book.dtype)), errors

    predecessor, predecessor_errors = moved(
        learnt.predecessor,
        learnt.predecessor_errors,
        before[:, None],
        (error**2).sum(axis=-1, keepdims=True),
        (error[..., None] * offered).sum(axis=1, keepdims=True),
        (offered**2).sum(axis=-1).mean(axis=-1),
    )
    successor, successor_errors = moved(
        learnt.successor,
        learnt.successor_errors,
        candidates,
        error**2,
        error[..., None] * wanted[:, None],
        (wanted**2).sum(axis=-1),
    )
    return Learnt(predecessor, successor, predecessor_errors, successor_errors)


class DFlash2Drafter(DFlashDrafter):
    """One sequence's DFlash2 drafter. If it `teaches`, the selector learns from its drafts."""

    selector: EdgeSelector

    def __init__(self, selector: EdgeSelector, seq: Sequence, width: int, teaches: bool) -> None:
        super().__init__(selector.network, selector, seq, width)
        self.teaches = teaches
        self._drafted: Lattice | None = None  # for the cycle that is being built
        self._running: tuple[Lattice, int] | None = None  # for the last cycle, with its anchor's position
        self._update: Learnt | None = None  # that went to the device with the last cycle

    def on_draft(self, output: ForwardOutput, head: Head, lists: Shortlists) -> None:
        if self.teaches:  # the tokens are looked up only with the batch
            self._drafted = Lattice(head.tokens[lists.columns], lists.logits, output.hidden)

    def on_verify(self, seq: Sequence, rows: TargetRows, kept: mx.array) -> object:
        """The last cycle has been read. So its tokens can grade its draft, and its update met no fault."""
        if self._update:
            self.selector.commit(self._update)
        history, drafted, running = seq.reply.history, self._drafted, self._running
        self._update = self.selector.grade(running[0], history[running[1] :].tolist()) if running else None
        self._drafted, self._running = None, (drafted, history.size - 1) if drafted else None
        return super().on_verify(seq, rows, kept), self._update
