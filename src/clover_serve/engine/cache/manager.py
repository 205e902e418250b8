"""The cache manager: it starts each sequence from the longest cached prefix, and caches its work afterwards."""

import logging
from collections.abc import Sequence as Several

import mlx.core as mx

from clover_serve.decoding.sequence import Sequence
from clover_serve.engine.job import Job
from clover_serve.engine.memory import MemoryPlan
from clover_serve.model.state import RestorePoint
from .disk import DiskCache
from .prefix import Match, Node, PrefixCache, TokenIds, common_length

log = logging.getLogger(__name__)

BEFORE_SYSTEM_END = 512
"""Agents end their system prompt with the date and the folder, which differ between conversations."""

STRIDE = 16384
"""No edit to a long prompt loses more than this many tokens before it."""

SHORT = 64
"""Prefilling this many tokens costs less than a point, a wait or a read from disk."""


class CacheManager:
    """The scheduler's one way to the prefix cache and the disk cache. It also chooses where restore points go."""

    def __init__(self, plan: MemoryPlan, disk: DiskCache | None) -> None:
        self.plan = plan
        self.cache = PrefixCache()
        self.disk = disk

    def worth_waiting(self, job: Job, running: Several[Job]) -> bool:
        """Whether a running prefill is about to leave a point that spares this job much of its own."""
        tokens = reusable(job)
        coming = 0
        for other in running:
            if restore_positions := other.seq.restore_positions:
                shared = common_length(tokens, other.keys)
                coming = max(coming, *(position * (position <= shared) for position in restore_positions))
        if not coming:
            return False
        have = max(self.cache.match(tokens).length, donor_for(tokens, running)[0])
        return coming - have > min(SHORT, tokens.size // 2)

    def restore(self, job: Job, seq: Sequence, running: Several[Job], room: int) -> None:
        """Restore the sequence, and plan its points. The cache and those points may take `room` bytes together."""
        tokens = reusable(job)
        match = self.cache.match(tokens)
        keep = still_useful(match, job.request.restore_positions)
        moved = self._load_prefix(job, seq, match, keep, running, room)
        shared = max(match.shared, seq.prefilled)
        if not job.wanted:  # it has not been preempted
            seq.reply.cached = seq.prefilled
            if match.parted and match.shared >= seq.prefilled and tokens.size - seq.prefilled > SHORT:
                message = (
                    "Cache miss: the prompt departs from earlier ones at token %d of %d. Resuming from %d."
                )
                log.info(message, shared, tokens.size + 1, seq.prefilled)

        job.wanted = [
            seq.prefilled,
            *restore_positions_for(
                job.request.restore_positions, len(seq.settings.prompt), seq.prefilled, shared
            ),
        ]
        for position in dict.fromkeys(position for position in job.wanted if position > seq.prefilled):
            if self.cache.shrink(room - self.plan.footprint.point, keep, worth=position):
                seq.restore_positions.append(position)
                room -= self.plan.footprint.point
        seq.restore_positions.sort()
        for point in moved:
            if point.nbytes <= room:
                seq.points.insert(0, point)
                room -= point.nbytes

    def store(self, job: Job) -> None:
        """Move the job's work into the cache, whether it finished, was cancelled or is being preempted."""
        seq = job.seq
        last = seq.last_point()
        points = [point for point in seq.points if point.length < last.length] + [last]
        if last.length:
            mx.eval([point.arrays for point in points])
            job.release()  # its decoder may hold the caches too
            new = self.cache.store(job.keys, points, job.wanted, seq.state)
            if self.disk:
                self.disk.save(new)

    def _load_prefix(
        self, job: Job, seq: Sequence, match: Match, keep: list[Node], running: Several[Job], room: int
    ) -> list[RestorePoint]:
        """From memory, a running request or the disk, whichever has most.

        If memory cannot hold the prefix twice, it is moved out of the cache. The points of `keep` are then
        returned, for the sequence to hold.
        """
        state, tokens = seq.state, reusable(job)
        path = match.node.path() if match.node else []
        useful = [node.point for node in keep if node.point]
        coming = (
            max(sum(position > match.length for position in job.request.restore_positions), 1)
            * self.plan.footprint.point
        )
        move = sum(n.row_bytes for n in path) + sum(point.nbytes for point in useful) + coming > room
        donated, donor = donor_for(tokens, running)
        fits = self.cache.shrink(room, keep)
        point = None
        if self.disk and fits:
            point = self.disk.load(
                tokens, max(match.length, donated) + SHORT * bool(match.node or donor), state
            )
        if point is None and donor and donated > match.length and fits:
            point = next(point for point in donor.points if point.length == donated)
            for slot, cache in enumerate(donor.state.caches):
                state.write_rows(slot, cache.view(0, donated), 0)
                mx.eval(state.caches[slot])
        if point is None and match.node:
            self.cache.load(match.node, state, move)
            seq.restore(useful[0])
            return useful if move else []
        if point:
            seq.restore(point)
        return []


def reusable(job: Job) -> TokenIds:
    """All before the first token that must be run for its logits: the newest, unless the prompt is being scored."""
    unscored = job.reply.unscored
    return job.keys[: unscored.start if unscored else -1]


def still_useful(match: Match, restore_positions: Several[int]) -> list[Node]:
    """The point to resume from, and then those before it that the prompt asks for again, the deepest first."""
    path = match.node.path() if match.node else []
    return [
        node
        for node in reversed(path)
        if node is match.node or (node.point and node.end in restore_positions)
    ]


def donor_for(tokens: TokenIds, running: Several[Job]) -> tuple[int, Sequence | None]:
    """The deepest point on the tokens' path that a running sequence holds: its length, and that sequence."""
    best: tuple[int, Sequence | None] = 0, None
    for job in (job for job in running if job.seq.points):
        seq, shared = job.seq, common_length(tokens, job.keys)
        length = max(point.length * (point.length <= shared) for point in seq.points)
        if length > best[0]:
            best = length, seq
    return best


def restore_positions_for(asked: Several[int], length: int, restored: int, shared: int) -> list[int]:
    """Where a prompt should have restore points, the most useful first."""
    restore_positions = sorted((position for position in asked if 0 < position < length), reverse=True)
    if restore_positions and restore_positions[-1] > 2 * BEFORE_SYSTEM_END:
        restore_positions.append(restore_positions[-1] - BEFORE_SYSTEM_END)
    if not restore_positions or restore_positions[0] < length - SHORT:
        restore_positions.insert(0, length - 1)  # for the same prompt again
    if restored + SHORT < shared < length and all(
        not 0 <= shared - position <= SHORT for position in restore_positions
    ):
        restore_positions.append(shared)  # prompts have parted ways here once, and may again
    return [*restore_positions, *range(STRIDE, length, STRIDE)]
