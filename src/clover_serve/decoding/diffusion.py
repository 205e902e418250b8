"""Block diffusion: fill a block of masks pass by pass, surest rows first."""

import mlx.core as mx

from ..core import Logprobs
from ..model.segment import Passes
from ..model.state import int32
from .causal import prefill
from .drafters.base import Drafter
from .reply import Scores, to_list
from .sampler import probability
from .sequence import Sequence


def decode_diffusion(seq: Sequence, mask_id: int, block_size: int, threshold: float) -> Passes[None]:
    yield from prefill(seq, Drafter(), None)
    mx.eval(seq.state.arrays)
    seq.reply.mark_prefilled()
    while not seq.reply.finish:
        yield from next_block(seq, mask_id, block_size, threshold)


def next_block(seq: Sequence, mask_id: int, size: int, threshold: float) -> Passes[None]:
    start = seq.reply.history.size
    block, logprobs = yield from denoise(seq, start, [mask_id] * size, threshold)
    seq.reply.extend(block, logprobs)
    if not seq.reply.finish:
        seq.counts = seq.counts.at[int32(*block)].add(1)
        trace = yield seq.segment("chunk", int32(*block), start, None)
        seq.state.commit_chunk(trace, start + size)
        mx.eval(seq.state.arrays, seq.counts)


def denoise(
    seq: Sequence, start: int, block: list[int], threshold: float
) -> Passes[tuple[list[int], list[Logprobs]]]:
    """Each pass fixes the rows whose confidence is above the threshold, or else the one most confident."""
    undecided = list(range(len(block)))
    logprobs: dict[int, Logprobs] = {}
    while undecided:
        trace = yield seq.segment("block", int32(*block), start, int32(*undecided))
        positions = int32(*(start + row for row in undecided))
        steering = seq.steering.reseeded(
            seq.settings.seed, seq.reply.cycles
        )  # a row draws afresh in each pass
        logits = seq.sampler.controls.in_block(trace.logits, positions, seq.counts, steering, block)
        drawn = seq.sampler.draw(logits, positions, steering)
        sureness = probability(logits, drawn)
        scores = None if seq.settings.logprobs is None else Scores.of(seq.kernels, trace.logits, drawn)
        mx.eval(drawn, sureness, scores)
        seq.reply.cycles += 1

        tokens, confidence = to_list(drawn), to_list(sureness)
        fixed = [i for i, p in enumerate(confidence) if p > threshold] or [confidence.index(max(confidence))]
        for i in fixed:
            block[undecided[i]] = tokens[i]
        if scores:
            scored = scores.read(seq.settings.logprobs or 0)
            logprobs.update((undecided[i], scored[i]) for i in fixed)
        undecided = [row for i, row in enumerate(undecided) if i not in fixed]
    return block, [logprobs[row] for row in sorted(logprobs)]
