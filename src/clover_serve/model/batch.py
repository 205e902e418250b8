"""A whole pass of the target, as its layers take it: every segment's rows end to end, and whose they are."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Offsets, Recurrent
from .config import TargetConfig
from .kv_cache import KVBuffer, KVCache
from .positions import ImageEmbeddings, RopeAngles
from .scratch import ScratchBudget
from .segment import Kind, Segment, join_rows
from .state import SequenceState, int32


class SegmentInputs(NamedTuple):
    """A segment as a compiled pass takes it: arrays and plain values. Layers replace the lists' entries."""

    kind: Kind
    tokens: mx.array
    live: mx.array | None
    prefill_start: int  # 0 unless this is a prefill, since a plain value is part of a trace's key
    length: mx.array  # of its own caches: without any prefix
    position: mx.array
    kept: mx.array
    recurrent: list[Recurrent]
    caches: list[KVCache]
    cuts: tuple[int, ...]
    at_cuts: list[list[Recurrent]]  # [cut][layer], filled as the pass goes
    embeddings: ImageEmbeddings | None  # only a prefill has these two, and no prefill is compiled
    angles: RopeAngles | None  # in place of `position`
    budget: ScratchBudget | None  # the whole pass's. A compiled pass is short, and has none
    prefix: KVBuffer | None = None  # a pass with one is never compiled whole
    prefix_length: int = 0
    last_row_only: bool = False
    host_length: int | None = None  # `length`, if this is a verify that attends to a slice of the cache

    @classmethod
    def of(
        cls, segment: Segment, config: TargetConfig, budget: ScratchBudget | None = None
    ) -> "SegmentInputs":
        state: SequenceState = segment.state
        kv = state.kv
        kv.reserve(segment.start + segment.tokens.shape[0])
        return cls(
            kind=segment.kind,
            tokens=segment.tokens,
            live=segment.live,
            prefill_start=segment.start if segment.kind == "prefill" else 0,
            length=state.length - kv.start if kv.prefix else state.length,
            position=state.position,
            kept=state.kept,
            recurrent=list(state.recurrent),  # a copy: only a commit may change the state's
            caches=kv.layers,
            cuts=segment.cuts,
            at_cuts=[[] for _ in segment.cuts],
            embeddings=segment.embeddings,
            angles=segment.embeddings.angles(config) if segment.embeddings else None,
            budget=budget,
            prefix=kv.prefix,
            prefix_length=kv.start,
            last_row_only=segment.last_row_only,
        )

    @property
    def rows(self) -> int:
        return int(self.tokens.shape[0])


class StreamGroup(NamedTuple):
    """Neighbouring segments that share a launch: a few verifies with the same prefix, or any other one alone."""

    segments: list[SegmentInputs]
    rows: slice  # of the pass
    offsets: Offsets  # within those rows
    lengths: mx.array  # int32 [segments], as are the next two
    positions: mx.array
    kept: mx.array
    recurrent: list[list[Recurrent]]  # the segments' own lists

    @classmethod
    def of(cls, segments: list[SegmentInputs], first_row: int) -> "StreamGroup":
        offsets = (0, *accumulate([segment.rows for segment in segments]))
        lengths = positions = join_rows([segment.length for segment in segments])
        if any(segment.position is not segment.length for segment in segments):  # images, or a prefix
            positions = join_rows([segment.position for segment in segments])
        kept = join_rows([segment.kept for segment in segments])
        rows, recurrent = (
            slice(first_row, first_row + offsets[-1]),
            [segment.recurrent for segment in segments],
        )
        return cls(segments, rows, offsets, lengths, positions, kept, recurrent)


def stream_groups(segments: list[SegmentInputs], most: int) -> list[StreamGroup]:
    """As few groups as will do, of about one size."""
    groups: list[StreamGroup] = []
    for (kind, *_), neighbours in groupby(segments, lambda s: (s.kind, s.prefix, s.prefix_length)):
        run = list(neighbours)
        count = -(-len(run) // most) if kind == "decode" else len(run)
        for first, last in pairwise([len(run) * index // count for index in range(count + 1)]):
            groups.append(StreamGroup.of(run[first:last], groups[-1].rows.stop if groups else 0))
    return groups


def live_ends(segments: list[SegmentInputs]) -> mx.array:
    """int32 [rows]: for each row of a pass, where the live rows of its segment end."""
    rows = [segment.rows for segment in segments]
    live = join_rows([int32(s.rows) if s.live is None else s.live for s in segments])
    owners = np.repeat(np.arange(len(rows), dtype=np.int32), rows)
    return (live + int32(0, *accumulate(rows[:-1])))[mx.array(owners)]


class ForwardBatch(NamedTuple):
    """The segments of one pass. Activations hold their rows in this order."""

    segments: list[SegmentInputs]
    live: mx.array | None = None  # as `route` takes it
    groups: Sequence[StreamGroup] = ()  # the same segments, if the pass is shared

    @classmethod
    def of(cls, segments: list[SegmentInputs], kernels: Kernels) -> "ForwardBatch":
        """Only a pipeline leaves dead rows in a verify."""
        if len(segments) == 1:
            return cls(segments, segments[0].live)
        live = live_ends(segments) if kernels.pipelined else None
        return cls(segments, live, stream_groups(segments, kernels.backend.max_streams))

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

    def map_groups(
        self,
        one: Callable[[mx.array, SegmentInputs], mx.array],
        several: Callable[[mx.array, StreamGroup], mx.array],
        x: mx.array,
    ) -> mx.array:
        """The same, for an operation that also has a batched form."""
        results = []
        for group in self.groups:
            rows = x[group.rows]
            results.append(several(rows, group) if len(group.segments) > 1 else one(rows, group.segments[0]))
        return join_rows(results)


Forward = tuple[mx.array, list[mx.array], ForwardBatch]
"""All rows after the final norm, their aux hidden states, and the batch with its layers' new states."""
