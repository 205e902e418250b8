"""Self-speculation: Clover drafts with its own preview pass."""

from collections.abc import Callable

import mlx.core as mx

from clover_serve.decoding.sampling.controls import SamplingMetadata
from clover_serve.decoding.sampling.sampler import Sampler, following, probability
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.segment import Passes
from .base import BlockDrafter, DraftBlock

AFTER_ANCHOR = slice(1, None)

Reading = Callable[[mx.array, mx.array, mx.array, mx.array, SamplingMetadata], DraftBlock]


class PreviewReader:
    """The sampler of drafts from a preview's logits. One serves all sequences, so that its traces are shared."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def drawn(
        self,
        logits: mx.array,
        anchor: mx.array,
        position: mx.array,
        counts: mx.array,
        metadata: SamplingMetadata,
    ) -> DraftBlock:
        """With the noise that the exact rule will use, a draft that is sampled can still match."""
        positions = following(position, logits.shape[0])
        logits = self.sampler.controls.frozen(logits, positions, counts, metadata)
        drafts = self.sampler.draw(logits, positions, metadata)
        return DraftBlock(mx.concatenate([anchor, drafts]), probability(self.sampler.kernels, logits, drafts))

    def likeliest(
        self,
        logits: mx.array,
        anchor: mx.array,
        position: mx.array,
        counts: mx.array,
        metadata: SamplingMetadata,
    ) -> DraftBlock:
        """The threshold rule drafts greedily at any temperature."""
        return self.drawn(logits, anchor, position, counts, metadata._replace(greedy=True))


class PreviewDrafter(BlockDrafter):
    """A drafter that runs the target itself on a block of masks."""

    def __init__(self, reading: Reading, mask_id: int, width: int) -> None:
        super().__init__(width)
        self.reading = reading
        self.mask_id = mask_id

    def draft(self, seq: Sequence) -> Passes[DraftBlock]:
        block = seq.behind_anchor(self.mask_id, self.width)
        output = yield seq.segment("block", block, seq.max_position, AFTER_ANCHOR)
        read = seq.kernels.compiled(self.reading)
        seq.preview = draft = read(output.logits, seq.anchor, seq.state.length, seq.counts, seq.metadata)
        return draft
