"""Chunked prefill: it feeds a sequence its prompt, and leaves restore points on the way."""

from itertools import pairwise

import mlx.core as mx

from clover_serve.core import MAX_WIDTH
from clover_serve.model.segment import ForwardOutput, Launch, Passes, Segment, evaluate
from clover_serve.model.state import RestorePoint
from .output import LogprobArrays
from .sequence import Sequence
from .speculative.base import Drafter, TargetRows

LAST_ROW = slice(-1, None)


def prefill(
    seq: Sequence, drafter: Drafter, end: int, last_logits: slice | None = None
) -> Passes[ForwardOutput | None]:
    """Commit the history up to `end`, chunk by chunk. Returns the last chunk's output, if any was needed."""
    drafter.attach(seq)
    seq.drafter_state, seq.get_drafter_state = {}, drafter.drafter_state
    output = None
    while (start := seq.prefilled) < end:
        stop = seq.prefill_limits.end(start, end)
        tokens, logit_rows = mx.array(seq.reply.history[start:stop]), last_logits if stop == end else None
        output = yield Segment(
            seq.target,
            seq.state,
            "prefill",
            tokens,
            start,
            logit_rows,
            cuts=cuts_between(seq, start, stop),
            embeddings=seq.embeddings(start, stop),
            last_row_only=logit_rows in (None, LAST_ROW)
            and not (drafter.reads_final_rows or seq.reply.unscored),
        )
        seq.state.commit_prefill(output, stop)
        yield Launch(seq.state.arrays)
        seq.reach(stop)
        yield from score_prompt(seq, output, start, stop)

        # A restore point costs no pass: the chunk is cut there only for the recurrence and the drafter.
        cuts = cuts_between(seq, start, stop)  # the scheduler may have changed them
        pieces = zip(pairwise((0, *cuts, tokens.size)), (*output.at_cuts, output.recurrent), strict=True)
        for (first, last), recurrent in pieces:
            rows = TargetRows.of(tokens, output).between(first, last)
            drafter.on_prefill(
                rows, start + first, seq.restore_positions[0] if seq.restore_positions else end
            )
            if seq.restore_positions and seq.restore_positions[0] == start + last:
                length = seq.restore_positions.pop(0)
                seq.points.append(RestorePoint(length, recurrent, 0, drafter.drafter_state(length)))
        if stop < end or last_logits is None:
            yield from evaluate(seq.state.arrays, [point.arrays for point in seq.points])
            output = None
            del rows  # lazy, they would hold the last layer's cache, and the next chunk might copy it
    return output


def cuts_between(seq: Sequence, start: int, stop: int) -> tuple[int, ...]:
    return tuple(position - start for position in seq.restore_positions if start < position < stop)


def score_prompt(seq: Sequence, output: ForwardOutput, start: int, stop: int) -> Passes[None]:
    """Read a chunk's prompt logprobs, if they were asked for. A whole chunk's logits would take gigabytes."""
    reply = seq.reply
    while rows := range(reply.unscored.start, min(reply.unscored.stop, stop))[:MAX_WIDTH]:
        assert output.final is not None
        logits = seq.target.read_out(output.final[rows.start - start : rows.stop - start])
        scores = LogprobArrays.of(
            seq.kernels, logits, mx.array(reply.history[rows.start + 1 : rows.stop + 1])
        )
        yield from evaluate(scores)
        reply.prompt_logprobs += scores.read(seq.settings.logprobs or 0)
