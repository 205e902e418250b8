"""The training loss: how far a drafter's proposals are from what the target wrote."""

from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels.reference.sampling import apply_penalties
from .batches import Batch
from .network import DrafterForward
from .student import Student, WeightDeltas

DECAY = 0.75
"""Each draft counts this much of the one before it, since it is of use only if that one is accepted."""


class DraftScores(NamedTuple):
    """A batch's loss, and the acceptance lengths of its blocks."""

    loss: mx.array
    accepted: mx.array  # [samples, blocks]: how many drafts of the greedy chain the target would keep


def score_drafts(student: Student, deltas: WeightDeltas, batch: Batch, penalties: mx.array) -> DraftScores:
    """Two cross-entropies: the head's, which puts the right token among the candidates, and the selector's.

    Both take the candidates' scores after the penalties, as the server does, so the drafter need not learn those.
    """
    hidden = DrafterForward(student, deltas, batch).hidden()
    logits = (hidden.astype(student.dtype) @ student.head.T).astype(mx.float32)
    wanted = batch.blocks[..., 1:, None]
    candidates, listed = top_candidates(mx.stop_gradient(logits), wanted, student.config.candidates)
    right, counts = candidates == wanted, times_written(batch, candidates)
    values = mx.take_along_axis(logits, candidates, axis=-1)

    penalized = apply_penalties(values, counts, penalties)
    total = mx.logsumexp(mx.put_along_axis(logits, candidates, penalized, axis=-1), axis=-1)
    head_loss = total - (penalized * right).sum(axis=-1)

    query = student.linear(deltas, "candidate_selector.hidden_projection", hidden)
    query = query * student.codes(deltas, "predecessor", batch.blocks[..., :-1])
    edges = (student.codes(deltas, "successor", candidates) @ query[..., None]).squeeze(-1)
    scores = apply_penalties(values + edges, counts, penalties)
    selector_loss = mx.logsumexp(scores, axis=-1) - (scores * right).sum(axis=-1)

    weights = batch.real * DECAY ** mx.arange(batch.real.shape[-1])
    chosen = mx.take_along_axis(right, mx.stop_gradient(scores).argmax(axis=-1, keepdims=True), axis=-1)
    hits = chosen.squeeze(-1) & listed & batch.real
    return DraftScores(
        loss=((head_loss + selector_loss) * weights).sum() / weights.sum(),
        accepted=mx.cumprod(hits.astype(mx.int32), axis=-1).sum(axis=-1),
    )


def top_candidates(logits: mx.array, wanted: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The best columns, and whether the wanted one was among them. If not, it takes the place of the worst."""
    count = min(count, logits.shape[-1])
    best = mx.stop_gradient(mx.argpartition(logits, -count, axis=-1)[..., -count:]).astype(mx.int32)
    listed = (best == wanted).any(axis=-1)
    return mx.where(~listed[..., None] & (mx.arange(count) == 0), wanted, best), listed


def times_written(batch: Batch, candidates: mx.array) -> mx.array:
    """How often the reply holds each candidate before the position that it is a candidate for."""
    before = batch.written[..., None] + mx.arange(candidates.shape[2])
    earlier = mx.where(
        mx.arange(batch.replies.shape[1]) < before[..., None], batch.replies[:, None, None], -1
    )
    return (candidates[..., None] == earlier[..., None, :]).sum(axis=-1)
