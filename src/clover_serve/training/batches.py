"""Cuts samples into training batches. Many blocks share a sample's context, each at an anchor of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .samples import Ints, Sample, oldest_seen
from .student import Student

SAMPLES_PER_STEP = 8
BLOCKS_PER_PASS = 64
"""This bounds the logits: 64 blocks of 7 drafts take 180 MB over Clover's trimmed head."""

SPAN = 1024
"""A pass's anchors in one sample lie this close together, which bounds its context however long the reply."""


class Batch(NamedTuple):
    """The inputs and labels of one training pass.

    Tokens are the student's columns. Positions count from the first row of context, as only distances matter.
    """

    aux_hidden: mx.array  # [samples, context, aux layers * hidden], padded with zeros that no block sees
    anchors: mx.array  # [samples, blocks]: their positions
    blocks: mx.array  # [samples, blocks, rows]: the anchor, then what the target wrote after it
    real: mx.array  # [samples, blocks, rows - 1]: False for a draft past the reply's end
    replies: mx.array  # [samples, tokens], for the penalties
    written: mx.array  # [samples, blocks]: the reply's tokens so far, the anchor included


def make_batch(student: Student, samples: Sequence[Sample], anchors: Sequence[Ints]) -> Batch:
    config, parts = student.config, []
    for sample, chosen in zip(samples, anchors, strict=True):
        first, last = oldest_seen(config, int(chosen.min())), sample.tokens.size - 1
        positions = chosen[:, None] + np.arange(config.block_size)
        parts.append(
            Batch(
                aux_hidden=sample.aux_hidden(first, int(chosen.max())),
                anchors=mx.array(chosen - first),
                blocks=mx.array(student.columns(sample.tokens[np.minimum(positions, last)])),
                real=mx.array(positions[:, 1:]) <= last,
                replies=mx.array(student.columns(sample.reply)),
                written=mx.array(chosen - sample.reply_start + 1),
            )
        )
    return Batch(*map(stack_padded, zip(*parts, strict=True)))


def stack_padded(arrays: Sequence[mx.array]) -> mx.array:
    rows = max(array.shape[0] for array in arrays)
    return mx.stack([mx.pad(a, [(0, rows - a.shape[0])] + [(0, 0)] * (a.ndim - 1)) for a in arrays])


class BatchSampler:
    """Draws each step's batches. They depend on the seed and the step alone, so a resumed run meets the same."""

    def __init__(self, student: Student, samples: Sequence[Sample], seed: int) -> None:
        self.student, self.samples, self.seed = student, samples, seed
        self.anchors = np.array([len(sample.anchors) for sample in samples])
        # Short samples share a pass, as a pass has a fixed cost. A long one needs many blocks to pay for its context.
        typical = np.average([sample.tokens.size for sample in samples], weights=self.anchors)
        self.per_pass = next((count for count in (8, 4, 2) if count * typical <= SPAN), 1)

    @property
    def steps_per_epoch(self) -> float:
        return float(self.anchors.sum()) / (SAMPLES_PER_STEP // self.per_pass * BLOCKS_PER_PASS)

    def step(self, step: int) -> list[Batch]:
        rng = np.random.default_rng([self.seed, step])
        size = (SAMPLES_PER_STEP // self.per_pass, self.per_pass)
        drawn = rng.choice(len(self.samples), size, p=self.anchors / self.anchors.sum())
        return [self.batch([self.samples[index] for index in indices], rng) for indices in drawn]

    def batch(self, samples: Sequence[Sample], rng: np.random.Generator) -> Batch:
        count, anchors = BLOCKS_PER_PASS // self.per_pass, []
        for sample in samples:
            start = int(rng.integers(len(sample.anchors))) // SPAN * SPAN
            span = sample.anchors[start : start + SPAN]
            anchors.append(rng.choice(span, min(count, len(span)), replace=False).astype(np.int32))
        return make_batch(self.student, samples, anchors)
