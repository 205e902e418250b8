"""A whole pass of the target, as its layers take it: every segment's rows end to end, and whose they are."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels.operands import Recurrent
from .config import TargetConfig
from .kv_cache import KVCache
from .positions import ImageEmbeddings, RopeAngles
from .scratch import ScratchBudget
from .segment import Kind, Segment, join_rows
from .state import SequenceState


class SegmentInputs(NamedTuple):
    """A segment as a compiled pass takes it: arrays and plain values. Layers replace the lists' entries."""

    kind: Kind
    tokens: mx.array
    live: mx.array | None
    chunk_start: int  # 0 unless this is a chunk, since a plain value is part of a trace's key
    length: mx.array
    position: mx.array
    kept: mx.array
    recurrent: list[Recurrent]
    caches: list[KVCache]
    cuts: tuple[int, ...]
    at_cuts: list[list[Recurrent]]  # [cut][layer], filled as the pass goes
    embeddings: ImageEmbeddings | None  # only a chunk has these two, and no chunk is compiled
    angles: RopeAngles | None  # in place of `position`
    budget: ScratchBudget | None  # the whole pass's. A compiled pass is short, and has none

    @classmethod
    def of(
        cls, segment: Segment, config: TargetConfig, budget: ScratchBudget | None = None
    ) -> "SegmentInputs":
        state: SequenceState = segment.state
        state.reserve(segment.start + segment.tokens.shape[0])
        return cls(
            kind=segment.kind,
            tokens=segment.tokens,
            live=segment.live,
            chunk_start=segment.start if segment.kind == "chunk" else 0,
            length=state.length,
            position=state.position,
            kept=state.kept,
            recurrent=list(state.recurrent),  # a copy: only a commit may change the state's
            caches=state.caches,
            cuts=segment.cuts,
            at_cuts=[[] for _ in segment.cuts],
            embeddings=segment.embeddings,
            angles=segment.embeddings.angles(config.attention) if segment.embeddings else None,
            budget=budget,
        )

    @property
    def rows(self) -> int:
        return int(self.tokens.shape[0])


class ForwardBatch(NamedTuple):
    """The segments of one pass, with their lengths and live rows. Activations hold their rows in this order."""

    segments: list[SegmentInputs]

    @property
    def offsets(self) -> list[int]:
        """The row at which each segment starts, and then the number of rows."""
        return [0, *accumulate(segment.rows for segment in self.segments)]

    def split(self, x: mx.array) -> list[mx.array]:
        """Each segment's rows."""
        return [x] if len(self.segments) == 1 else [x[start:end] for start, end in pairwise(self.offsets)]

    def map(self, function: Callable[[mx.array, SegmentInputs], mx.array], x: mx.array) -> mx.array:
        """Apply an operation that takes one segment at a time, and join its results."""
        return join_rows(list(map(function, self.split(x), self.segments)))
