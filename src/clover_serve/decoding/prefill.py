"""Feeds a sequence its prompt, and leaves restore points on the way."""

from itertools import pairwise

import mlx.core as mx

from ..model.segment import ForwardOutput, Passes, Segment
from ..model.state import RestorePoint
from .sequence import Sequence
from .speculative.base import Drafter, TargetRows


def prefill(
    seq: Sequence, drafter: Drafter, end: int, last_logits: slice | None = None
) -> Passes[ForwardOutput | None]:
    """Commit the history up to `end`, chunk by chunk. Returns the last chunk's trace, if any was needed."""
    drafter.attach(seq)
    seq.notes, seq.take_notes = {}, drafter.notes
    trace = None
    while (start := seq.prefilled) < end:
        stop = seq.chunking.end(start, end)
        cuts = tuple(mark - start for mark in seq.marks if start < mark < stop)
        tokens, logit_rows = mx.array(seq.reply.history[start:stop]), last_logits if stop == end else None
        trace = yield Segment(
            seq.target, seq.state, "chunk", tokens, start, logit_rows, cuts=cuts, inlay=seq.inlay(start, stop)
        )
        seq.state.commit_chunk(trace, stop)
        seq.reach(stop)

        # A mark costs no pass of its own: the chunk is cut there only for the recurrence and the drafter.
        pieces = zip(pairwise((0, *cuts, tokens.size)), (*trace.at_cuts, trace.recurrent), strict=True)
        for (first, last), recurrent in pieces:
            rows = TargetRows.of(tokens, trace).between(first, last)
            drafter.absorb_chunk(rows, start + first, seq.marks[0] if seq.marks else end)
            if seq.marks and seq.marks[0] == start + last:
                length = seq.marks.pop(0)
                seq.points.append(RestorePoint(length, recurrent, 0, drafter.notes(length)))
        if stop < end or last_logits is None:
            mx.eval(seq.state.arrays, [point.arrays for point in seq.points])
            trace = None
    return trace
