"""The expert cache: a MoE layer that holds a few experts, and reads the others when a pass routes to them.

The banks are allocated once and written by the host, through the memory that it shares with the device.
MLX knows nothing of those writes, so `ExpertCache.last` must have been evaluated before each.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import cast

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import MAX_DECODE_TOKENS, Matrix
from clover_serve.model.batch import ForwardBatch
from clover_serve.model.layers import Moe
from clover_serve.model.segment import Kind
from clover_serve.model.target import Target
from .slots import NO_SLOT, Ids, SlotTable

Bytes = npt.NDArray[np.uint8]
ExpertBuffers = list[Bytes]
"""One expert's place in a bank: its share of each of the gate and up's arrays, then of down's."""

REMEMBERED_PASSES = 8


class ExpertBank:
    """Stacked expert matrices, with a writable view of each expert's bytes."""

    def __init__(self, gate_up: Matrix, down: Matrix) -> None:
        self.gate_up, self.down = gate_up, down
        arrays = [*gate_up.arrays, *down.arrays]
        mx.eval(arrays)
        self.entries: list[ExpertBuffers] = [
            list(entry) for entry in zip(*map(host_rows, arrays), strict=True)
        ]


def host_rows(array: mx.array) -> Bytes:
    """The contiguous array's own memory, as [first axis, bytes]."""
    return np.frombuffer(cast(bytearray, array), np.uint8).reshape(array.shape[0], -1)


@dataclass
class ReadTime:
    """The time that recent passes of one kind spent on reading."""

    seconds: float = 0.0
    rows: float = 0.0


@dataclass
class ExpertCache:
    """The state that all cached layers share: hit counts, read times, and the last result to wait for."""

    layers: int
    last: mx.array | None = None  # the latest result that reads a bank
    warming_up: bool = False
    hits: int = 0  # a pass counts each expert that it uses once
    misses: int = 0
    cold_row_seconds: float = 0.0  # the reading that a row would cause if routing were random
    _read_times: defaultdict[Kind, ReadTime] = field(default_factory=lambda: defaultdict(ReadTime))

    @staticmethod
    def of(target: Target) -> "ExpertCache | None":
        mlp = target.layers[0].mlp
        return mlp.cache if isinstance(mlp, CachedMoe) else None

    def row_seconds(self, kind: Kind) -> float:
        """The reading that one more row in such a segment is likely to cause, in all layers."""
        recent = self._read_times[kind]
        return self.layers * recent.seconds / recent.rows if recent.rows else self.cold_row_seconds

    def observe(self, batch: ForwardBatch | None, hits: int, misses: int, seconds: float) -> None:
        """Told what one layer did."""
        if self.warming_up:
            return
        self.hits, self.misses = self.hits + hits, self.misses + misses
        if batch and len({segment.kind for segment in batch.segments}) == 1:
            recent, kept = self._read_times[batch.segments[0].kind], 1 - 1 / (REMEMBERED_PASSES * self.layers)
            recent.seconds = kept * recent.seconds + seconds
            recent.rows = kept * recent.rows + batch.offsets[-1]

    @contextmanager
    def warmup(self) -> Iterator[None]:
        """Routes are bent to the experts that were read at the start: wrong results, right shapes, no reads."""
        self.warming_up = True
        try:
            yield
        finally:
            self.warming_up = False


@dataclass(frozen=True)
class CachedMoe(Moe):
    """A MoE layer whose routed experts are read on demand. `gate_up` and `down` are those of `held`."""

    cache: ExpertCache
    slots: SlotTable
    held: ExpertBank  # the slots, then the shared expert unless it is apart
    whole: ExpertBank  # room for every expert, where the resident model has it. The layers take turns with it
    read: Callable[[dict[int, ExpertBuffers]], None]  # by expert. If it raises, the entries hold anything
    interleave: Callable[[Matrix, int], None]  # `Backend.interleave_expert`

    def fill(self) -> None:
        """Read the first experts, which also shows how fast the disk is."""
        count, places = self.slots.count, np.arange(len(self.held.entries))
        seconds = self._timed_read(np.where(places < count, places, self.experts), self.held, places)
        self.slots.slot_of[:count] = np.arange(count)
        misses = self.top_k * (1 - count / self.experts)
        self.cache.cold_row_seconds += misses * seconds / places.size

    def weighted_sum(
        self, kernels: Kernels, x: mx.array, ids: mx.array, weights: mx.array, batch: ForwardBatch | None
    ) -> mx.array:
        cache, slots = self.cache, self.slots
        last, cache.last = cache.last, None  # if it fails, it fails once
        mx.eval(ids, weights, last)
        chosen = np.array(ids).astype(np.intp)
        shared = chosen == self.experts
        routed = ~shared & (np.array(weights) != 0)
        if cache.warming_up:
            chosen %= slots.count
        wanted = slots.record(chosen, routed)
        missing = wanted[slots.slot_of[wanted] == NO_SLOT]

        # Slot numbers stand in for ids only where the result stays the same to the bit. The cpu kernel adds
        # up in the order of ids, and for many rows a GPU's kernel is chosen by the size of the bank.
        in_place = wanted.size <= slots.count and len(chosen) <= MAX_DECODE_TOKENS and kernels.backend.lazy
        seconds = self._admit(wanted, missing) if in_place else self._lay_out(wanted, missing)
        cache.observe(batch, wanted.size - missing.size, missing.size, seconds)

        chosen[~routed] = wanted[0]  # a route of weight 0 may be computed, so it must not meet stale bytes
        bank, places = (self.held, slots.slot_of[chosen]) if in_place else (self.whole, chosen)
        places[shared] = len(bank.entries) - 1
        cache.last = kernels.experts(x, mx.array(places, mx.int32), weights, bank.gate_up, bank.down)
        return cache.last

    def _admit(self, wanted: Ids, missing: Ids) -> float:
        """Read the missing experts into slots. Returns the seconds of reading."""
        if not missing.size:
            return 0.0
        entering, places = self.slots.make_room(wanted)
        seconds = self._timed_read(entering, self.held, places)
        self.slots.slot_of[entering] = places
        return seconds

    def _lay_out(self, wanted: Ids, missing: Ids) -> float:
        """Put the wanted experts in the whole bank, and keep the most used. Returns the seconds of reading."""
        held, whole, place = self.held.entries, self.whole.entries, self.slots.slot_of
        for expert in wanted[place[wanted] != NO_SLOT]:
            copy_entry(whole[expert], held[place[expert]])
        if len(whole) > self.experts:
            copy_entry(whole[-1], held[-1])
        if not missing.size:
            return 0.0
        seconds = self._timed_read(missing, self.whole, missing)
        for expert, slot in zip(*self.slots.make_room(wanted), strict=True):
            copy_entry(held[slot], whole[expert])
            place[expert] = slot
        return seconds

    def _timed_read(self, experts: Ids, bank: ExpertBank, places: Ids) -> float:
        start = time.perf_counter()
        self.read({int(expert): bank.entries[place] for expert, place in zip(experts, places, strict=True)})
        for matrix, place in product((bank.gate_up, bank.down), places.tolist()):
            self.interleave(matrix, place)
        return time.perf_counter() - start


def copy_entry(to: ExpertBuffers, source: ExpertBuffers) -> None:
    for part, values in zip(to, source, strict=True):
        part[:] = values
