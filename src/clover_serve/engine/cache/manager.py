"""The prefix cache. It owns all keys, values and restore points, those of running requests included."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from clover_serve.model.kv_cache import KVBuffer
from clover_serve.model.state import RestorePoint
from clover_serve.util.machine import trim_heap
from .disk import DiskCache
from .entry import CachedPoint, Entry, TokenIds, common_length
from .positions import SHORT

LEAST_SHARED = 4096
"""A shorter prefix is copied: it is small, and a sequence with one buffer has the fastest path."""

PREFIX_MULTIPLE = 512
"""Prefixes end at a multiple of this, so that prompts which part at nearby tokens read one together."""


class Match(NamedTuple):
    """Where a prompt can resume."""

    length: int
    point: CachedPoint | None  # None: it is on disk, or the length is 0
    source: Entry | None  # the entry that has most of the keys and values before it
    in_memory: int  # how many that is. The rest are on disk
    continues: bool  # whether the prompt is the source's next turn, and so takes it over
    shared: int  # how far the prompt agrees with any entry
    parted: bool  # whether that entry goes on differently

    @property
    def freezes(self) -> bool:
        """Whether the source gets a new prefix. That would repeat any old one, so it must add enough."""
        if self.continues or not self.source:
            return False
        return self.in_memory - self.source.start >= max(LEAST_SHARED, self.source.start // 2)

    @property
    def start(self) -> int:
        """How many tokens the request will have in a prefix."""
        most = self.in_memory // PREFIX_MULTIPLE * PREFIX_MULTIPLE
        start = most if self.freezes or not self.source else min(most, self.source.start)
        return start if start >= LEAST_SHARED else 0


class CacheManager:
    """The entries in memory, and the disk cache that they are evicted to. The scheduler says how much they may hold."""

    def __init__(self, empty: KVBuffer, point_bytes: int, disk: DiskCache | None = None) -> None:
        """`empty` is a buffer of the model's shape, with no capacity."""
        self.empty, self.point_bytes, self.disk = empty, point_bytes, disk
        self.entries: list[Entry] = []
        self.nbytes = 0
        self._clock = 0  # requests that have ended
        self._being_written: Entry | None = None

    @property
    def writing(self) -> bool:
        return self.disk is not None and self.disk.writing

    def finish_write(self, timeout: float | None) -> bool:
        """Wait that long for a write in progress. Returns whether one has ended."""
        return self.disk is not None and self.disk.finish_write(timeout)

    # Starting a request

    def match(self, tokens: TokenIds) -> Match:
        common = {entry: common_length(tokens, entry.tokens) for entry in self.entries}
        shared = max(common.values(), default=0)
        parted = any(shared == n < min(entry.tokens.size, tokens.size) for entry, n in common.items())
        points = [point for entry, n in common.items() for at, point in entry.points.items() if at <= n]
        point = max(points, key=lambda each: each.state.length, default=None)
        length = point.state.length if point else 0
        if self.disk and (on_disk := self.disk.deepest(tokens, length + SHORT * bool(point), shared)):
            length, point = on_disk, None
        if not (in_memory := min(length, shared)):
            return Match(length, None, None, 0, False, shared, parted)

        def continued(entry: Entry) -> bool:
            same = common[entry] >= min(entry.last_turn, entry.tokens.size)
            return same and not entry.running and in_memory >= entry.start

        sources = [entry for entry, n in common.items() if n >= in_memory]
        source = max(sources, key=lambda entry: (continued(entry), entry.start))
        return Match(length, point, source, in_memory, continued(source), shared, parted)

    def added_bytes(self, match: Match, reach: int) -> int:
        """No less than `acquire` adds to `nbytes`."""
        rows, source = self.empty.capacity_for(reach, match.start), match.source
        if source and match.continues:
            rows -= source.kv.capacity
        elif source and match.freezes:
            rows += match.start + source.capacity(match.start) - source.kv.capacity
        return rows * self.empty.token_bytes

    def running_bytes(self, match: Match | None = None, reach: int = 0) -> int:
        """What no eviction can free: the running requests' keys and values, and those of one that starts at `match`."""
        prefixes: dict[object, int] = {}
        rows = 0
        for entry in (entry for entry in self.entries if entry.running):
            prefix, start = entry.prefix, entry.start
            if match and match.freezes and entry is match.source:
                prefix, start = None, match.start
            rows += entry.capacity(start)
            prefixes[prefix] = max(prefixes.get(prefix, 0), start)
        if match:
            prefix = match.source.prefix if match.source and not match.freezes else None
            rows += self.empty.capacity_for(reach, match.start)
            prefixes[prefix] = max(prefixes.get(prefix, 0), match.start)
        return (rows + sum(prefixes.values())) * self.empty.token_bytes

    def is_busy(self, match: Match) -> bool:
        """Whether its source is being written to disk. MLX would copy a buffer that the writer reads."""
        return self.writing and match.source is not None and match.source is self._being_written

    def acquire(self, match: Match, tokens: TokenIds, reach: int) -> tuple[Entry, RestorePoint | None] | None:
        """An entry for a request to run in, and the point that it resumes from. None if the disk let it down."""
        entry = self._continue(match, reach) if match.continues else self._fork(match, reach)
        entry.tokens, entry.running, entry.reach = tokens[: match.in_memory], True, reach
        point = match.point.state if match.point else None
        if match.length and not point:
            assert self.disk is not None
            if not (point := self.disk.load(tokens[: match.length], match.in_memory, entry.kv)):
                self.release(entry, entry.tokens, None)
                return None
            entry.tokens = tokens[: match.length]
        self._count()
        return entry, point

    def _continue(self, match: Match, reach: int) -> Entry:
        entry = match.source
        assert entry is not None
        entry.points = {at: point for at, point in entry.points.items() if at <= match.in_memory}
        entry.running, entry.reach = True, reach
        if entry.kv.capacity != entry.capacity(entry.start):
            entry.compact()
        return entry

    def _fork(self, match: Match, reach: int) -> Entry:
        source, start = match.source, match.start
        if source and match.freezes:
            source.prefix, source.start = source.kv.freeze(start, source.capacity(start)), start
        elif source and source.flattened and start:
            source.compact()
        if match.point:
            match.point.forked = True
        prefix = source.prefix if source and start else None
        kv = (source.kv if source else self.empty).alias()
        kv.move(kv.capacity_for(reach, start), prefix, start)
        self.entries.append(entry := Entry(kv, np.zeros(0, np.int32), prefix, start))
        self._trim_prefixes()
        return entry

    def want(self, entry: Entry, tokens: TokenIds, positions: Collection[int]) -> None:
        """A prompt would have points at these positions. Those that exist are renewed; its entry's others are stale."""
        for each in self.entries:
            shared = common_length(tokens, each.tokens)
            for at, point in each.points.items():
                if at <= shared and at in positions:
                    point.used, point.superseded = self._clock + 1, False
                elif each is entry and not point.forked:
                    point.superseded = True

    # While it runs

    def grow(self, entry: Entry) -> None:
        if entry.reach > entry.kv.end:
            entry.kv.reserve(entry.reach)
            self._count()

    def promise(self, entry: Entry, position: int) -> None:
        entry.promised.add(position)
        self._count()

    def add_points(self, entry: Entry, tokens: TokenIds, points: Iterable[RestorePoint]) -> None:
        """The entry now holds the keys and values of `tokens`."""
        entry.tokens = tokens
        for point in points:
            entry.points[point.length] = CachedPoint(point, self._clock + 1)
            entry.promised.discard(point.length)
        self._count()

    def flatten(self, entry: Entry, limit: int) -> None:
        """Give a lone request one buffer again, unless something of worth would have to be evicted for that."""
        if not entry.prefix or entry.flattened:
            return
        capacity = entry.capacity(0)
        added = (capacity - entry.kv.capacity) * entry.kv.token_bytes
        only_user = sum(each.prefix is entry.prefix for each in self.entries) == 1
        if self.shrink(limit - added + entry.prefix.nbytes * only_user, worth=1):
            entry.kv.move(capacity, None, 0, consume=only_user)
            if only_user:
                entry.prefix, entry.start = None, 0
            self._count()

    def release(self, entry: Entry, tokens: TokenIds, last: RestorePoint | None) -> None:
        """Its request has ended or been preempted, at `last`. With None, only the earlier points are kept."""
        entry.running, entry.promised = False, set()
        if last and last.length:
            self.add_points(entry, tokens, [last])
        for point in entry.points.values():
            point.saved = False  # a running entry's points are saved without their keys and values
        self._clock += 1
        self._trim(entry)

    def discard(self, entry: Entry) -> None:
        entry.points.clear()
        entry.running = False
        self._trim(entry)

    def clear(self) -> None:
        self.entries, self.nbytes = [], 0

    # Evicting

    def shrink(self, limit: int, worth: float | None = None) -> bool:
        """Evict until the cache fits, and return whether it does. If `writing`, it is worth calling again later."""
        while self.nbytes > limit:
            if self.writing or not self.evict(worth=worth):
                return False
        return True

    def evict(self, keep: CachedPoint | None = None, worth: float | None = None) -> bool:
        """Free a copied prefix or the point of least worth, or start writing that point. False if nothing can go.

        `keep` goes last. With `worth`, only a point that is worth less goes, and no system prompt's that is in use.
        """
        if flattened := next((entry for entry in self.entries if entry.flattened), None):
            flattened.compact()
            self._count()
            return True
        if not (ranked := self._ranked(keep)):
            return False
        (_, in_use, own_worth), entry, point = ranked[0]
        if worth is not None and (in_use or own_worth >= worth):
            return False
        if not self._save(entry, point):
            del entry.points[point.state.length]
            self._trim(entry)
            trim_heap()
        return True

    def save_next(self) -> bool:
        """Start writing a point that the disk lacks, and keep it in memory too. False if there is none."""
        return self.writing or any(self._save(entry, point) for _, entry, point in self._ranked(None))

    def _ranked(self, keep: CachedPoint | None) -> list[tuple[tuple[bool, bool, float], Entry, CachedPoint]]:
        """All points, in the order of eviction.

        A point is worth the tokens that it saves, fading with age, so a short side request cannot displace a long
        conversation. A system prompt's point outlasts the rest of its entry.
        """
        ranked = []
        for entry in self.entries:
            for at, point in entry.points.items():
                in_use = at == entry.system_end and (entry.running or at < max(entry.points))
                worth = 0 if point.superseded else at / max(1 + self._clock - point.used, 1)
                ranked.append(((point is keep, in_use, worth), entry, point))
        return sorted(ranked, key=lambda each: each[0])

    def _save(self, entry: Entry, point: CachedPoint) -> bool:
        """Start writing the point, if it needs that. Keys and values go with the last point that needs them."""
        if self.disk is None or point.saved or point.superseded:
            return False
        length, point.saved = point.state.length, True
        with_rows = not entry.running and all(
            at <= length or each.superseded for at, each in entry.points.items()
        )
        self._being_written = entry if with_rows else None
        self.disk.save(entry.tokens[:length], point.state, entry.kv, with_rows)
        return True

    def _trim(self, entry: Entry) -> None:
        """Cut an idle entry back to its last point. Spare capacity stays if it is small, for the next turn."""
        if not entry.points and not entry.running:
            self.entries.remove(entry)
        elif not entry.running:
            entry.reach = max(entry.points)
            entry.tokens = entry.tokens[: entry.reach].copy()
            entry.start = min(entry.start, entry.reach // PREFIX_MULTIPLE * PREFIX_MULTIPLE)
            if entry.start < LEAST_SHARED:
                entry.prefix, entry.start = None, 0
            if entry.start != entry.kv.start or 3 * entry.kv.capacity > 4 * entry.capacity(entry.start):
                entry.compact()
        self._trim_prefixes()

    def _trim_prefixes(self) -> None:
        for prefix in {entry.prefix for entry in self.entries if entry.prefix}:
            if (used := max(each.start for each in self.entries if each.prefix is prefix)) < prefix.capacity:
                prefix.move(used, None, 0)
        self._count()

    def _count(self) -> None:
        buffers = {buffer for entry in self.entries for buffer in (entry.kv, entry.prefix) if buffer}
        points = sum(point.state.nbytes for entry in self.entries for point in entry.points.values())
        promised = sum(len(entry.promised) for entry in self.entries) * self.point_bytes
        self.nbytes = sum(buffer.nbytes for buffer in buffers) + points + promised
