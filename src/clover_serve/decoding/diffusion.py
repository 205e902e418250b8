"""Block diffusion: fill a block of masks pass by pass, the most confident rows first."""

import numpy as np

from clover_serve.core import Logprobs
from clover_serve.model.segment import Passes, evaluate
from clover_serve.model.state import int32
from .output import LogprobArrays, to_list
from .prefill import prefill
from .sampling.constraints import Allowed
from .sampling.sampler import probability
from .sequence import Sequence
from .speculative.base import Drafter


def decode_diffusion(
    seq: Sequence, drafter: Drafter, mask_id: int, block_size: int, threshold: float
) -> Passes[None]:
    yield from prefill(seq, drafter, seq.reply.history.size)
    if not seq.reply.tokens:
        seq.reply.mark_prefilled()
    while not seq.reply.finish:
        yield from next_block(seq, mask_id, block_size, threshold)


def next_block(seq: Sequence, mask_id: int, size: int, threshold: float) -> Passes[None]:
    start = seq.reply.history.size
    seq.update_controls()  # a block keeps the phase and the counts that it starts with
    block, logprobs = yield from denoise(seq, start, [mask_id] * size, threshold)
    seq.reply.extend(block, logprobs)
    if not seq.reply.finish:
        seq.counts = seq.counts.at[int32(*block)].add(1)
        output = yield seq.segment("prefill", int32(*block), start, None)
        seq.state.commit_prefill(output, start + size)
        yield from evaluate(seq.state.arrays, seq.counts)


def denoise(
    seq: Sequence, start: int, block: list[int], threshold: float
) -> Passes[tuple[list[int], list[Logprobs]]]:
    """Fix rows pass by pass, until the block is whole or the reply ends within its decided part."""
    undecided = list(range(len(block)))
    logprobs: dict[int, Logprobs] = {}
    seq.constraints.follow(seq.reply.tokens)
    guided = seq.constraints.binds(len(seq.reply.tokens) + len(block))
    while undecided and not (guided and seq.settings.stop_ids.intersection(block[: undecided[0]])):
        output = yield seq.segment("block", int32(*block), start, int32(*undecided))
        positions = int32(*(start + row for row in undecided))
        metadata = seq.metadata.reseeded(seq.settings.seed, len(undecided))  # a row draws afresh in each pass
        decided = seq.reply.tokens + block[: undecided[0]] if guided else []
        logits = seq.constrain(
            output.logits, first_row_only(seq, decided, len(undecided)) if guided else None
        )
        logits = seq.sampler.controls.in_block(logits, positions, seq.counts, metadata, block)
        drawn = seq.sampler.draw(logits, positions, metadata)
        probabilities = probability(seq.kernels, logits, drawn)
        scores = (
            None if seq.settings.logprobs is None else LogprobArrays.of(seq.kernels, output.logits, drawn)
        )
        yield from evaluate(drawn, probabilities, scores)
        seq.reply.cycles += 1

        tokens, confidence = to_list(drawn), to_list(probabilities)
        fixed = (
            in_order(seq, decided, tokens, confidence, threshold)
            if guided
            else most_confident(confidence, threshold)
        )
        for i in fixed:
            block[undecided[i]] = tokens[i]
        if scores:
            scored = scores.read(seq.settings.logprobs or 0)
            logprobs.update((undecided[i], scored[i]) for i in fixed)
        undecided = [row for i, row in enumerate(undecided) if i not in fixed]
        seq.reply.block_progress = tuple(
            None if row in undecided else token for row, token in enumerate(block)
        )
    return block, [logprobs[row] for row in sorted(logprobs)]


def most_confident(confidence: list[float], threshold: float) -> list[int]:
    """The rows whose confidence is above the threshold, or else the one most confident."""
    return [i for i, p in enumerate(confidence) if p > threshold] or [confidence.index(max(confidence))]


def first_row_only(seq: Sequence, decided: list[int], rows: int) -> Allowed:
    """A mask that restricts only the first undecided row, since a grammar reads from the left."""
    allowed: Allowed = np.pad(
        seq.constraints.allowed(decided, []), [(0, rows - 1), (0, 0)], constant_values=True
    )
    return allowed


def in_order(
    seq: Sequence, decided: list[int], tokens: list[int], confidence: list[float], threshold: float
) -> list[int]:
    """The first row, and those after it for as long as they are confident and allowed."""
    confident = next((i for i in range(1, len(tokens)) if not confidence[i] > threshold), len(tokens))
    allowed = seq.constraints.allowed(decided, tokens[: confident - 1])
    return list(range(next((i for i in range(1, confident) if not allowed[i, tokens[i]]), confident)))
