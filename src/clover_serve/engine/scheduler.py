"""The scheduler: it decides which requests run, and keeps them and the prefix cache within one budget.

It handles queues, counts and bytes. The runner and the cache do all that touches the device.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from clover_serve.core import EngineStats, Image
from .batching import limits_beside, next_batch
from .cache.entry import common_length
from .cache.manager import CacheManager, Match
from .cache.positions import SHORT, last_turn, restore_positions, system_end
from .job import Job
from .memory import MemoryPlan
from .runner import ModelRunner

log = logging.getLogger(__name__)

MAX_RUNNING = 128
LOOKAHEAD = 512
"""Eviction starts this many tokens before a KV cache must grow, so that its writes are done by then."""

ALONE_PASSES = 8
"""A request that has been alone for this long gets one buffer again."""

DISK_POLL_SECONDS = 0.005

TOWER_TOO_LARGE = (
    "Memory is {} MB short of holding the vision tower beside this prompt. Send a shorter one, or start the "
    "server with a lower --image-tokens, with --kv-bits 8, or with more memory."
)


class Scheduler:
    """The queue of waiting requests and the list of running ones."""

    def __init__(self, runner: ModelRunner, cache: CacheManager, plan: MemoryPlan) -> None:
        self.runner, self.cache, self.plan = runner, cache, plan
        self.queued: list[Job] = []
        self.running: list[Job] = []  # the oldest first
        self.stats = EngineStats(budget_bytes=plan.sequences)  # for other threads to read
        self._passes = self._preemptions = self._alone = 0
        self._decoding: list[int] = []  # the tokens of each sequence that decoded in the target's last pass
        self._changed = False  # whether anything has happened that could let a waiting request start

    def step(self) -> None:
        """One pass of one network."""
        ready = []
        with self.using_cache():
            self._changed |= self.cache.finish_write(0)
            self._retire()
            self._admit()
            ready = self._make_room()
        self._publish()
        self.runner.encode_images(ready)
        if batch := next_batch(ready, self.runner.target, self.plan):
            self._run(batch)
        else:
            self._changed |= self.cache.finish_write(DISK_POLL_SECONDS)
        with self.using_cache():
            self._retire()
        self._publish()

    def add(self, job: Job) -> None:
        self.queued.append(job)
        self._changed = True
        self.stats = replace(self.stats, queued=len(self.queued))

    def stop(self, message: str) -> None:
        for job in [*self.running, *self.queued]:
            job.abort(message)
        self.queued.clear()
        with self.using_cache():
            self._retire()

    def give_up_cache(self) -> None:
        """Evict what can be. While the cache is `writing`, there is more to do."""
        with self.using_cache():
            self.cache.shrink(0)
        self._publish()

    @contextmanager
    def using_cache(self) -> Iterator[None]:
        """A fault can leave a buffer half moved, so it fails every running request and empties the cache."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            self.runner.fail(self.running, error)
            for job in self.running:
                self.runner.stop(job)
                job.detach()
            self.running, self._changed = [], True
            self.cache.clear()

    # Admission

    def _admit(self) -> None:
        """First come, first served, but a call that has fewer requests running goes before one that has more."""
        waiting = [job for job in self.queued if not job.finished]
        if len(waiting) == len(self.queued) and self.running and not self._changed:
            return
        self.queued, self._changed = list(waiting), False
        while waiting:
            running = Counter(job.group for job in self.running)
            job = min(waiting, key=lambda job: running[job.group])
            match = self.cache.match(job.reusable)
            if self._awaits_prefill(job, match):
                waiting.remove(job)
            elif self.running and not self._has_room(job, match):
                if not (self._release_encoder(job, match) or self._preempt_for(job)):
                    return
            elif self.cache.is_busy(match) or (self.cache.writing and self._lacks(job, match)):
                return
            elif self._lacks(job, match) and (
                self.cache.evict(match.point) or self._release_encoder(job, match)
            ):
                continue  # the match may have changed
            elif self._start(job, match):
                waiting.remove(job)

    def _preempt_for(self, job: Job) -> bool:
        """A call that has nothing running takes a place from one that has several. Returns whether it did."""
        running = Counter(each.group for each in self.running)
        if unfair := not running[job.group] and max(running.values()) > 1:
            self._preempt(self._victim())
        return unfair

    def _has_room(self, job: Job, match: Match) -> bool:
        """Beside the running requests, once all else is evicted. One restore point must always fit too."""
        needed = self.cache.running_bytes(match, job.room) + self.plan.footprint.point
        return len(self.running) < MAX_RUNNING and needed <= self._cache_limit(job, match)

    def _lacks(self, job: Job, match: Match) -> bool:
        """Whether the cache must give up more before the job starts."""
        return self.cache.nbytes + self.cache.added_bytes(match, job.room) > self._cache_limit(job, match)

    def _awaits_prefill(self, job: Job, match: Match) -> bool:
        """Whether a running prefill will leave a point that spares this job much of its own. It may ask for one."""
        tokens = job.reusable
        for other in self.running:
            if other.failed or other.seq.prefilled >= other.reply.history.size - 1:
                continue
            shared = min(common_length(tokens, other.keys), other.reply.history.size - 1)
            coming = max((position for position in other.wanted if position <= shared), default=0)
            if shared > max(coming, match.length, other.seq.prefilled) + SHORT:
                other.wanted.insert(0, coming := shared)
                self.runner.replan(other)
            if coming - match.length > min(SHORT, tokens.size // 2):
                return True
        return False

    def _start(self, job: Job, match: Match) -> bool:
        """False if the disk could not give what it seemed to have."""
        tokens, asked, length = job.reusable, job.request.restore_positions, len(job.sampling.prompt)
        job.reply.mark_started()
        started = time.perf_counter()
        self.queued.remove(job)
        self.running.append(job)  # so that a fault in the restoring fails it
        if not (acquired := self.cache.acquire(match, tokens, job.room)):
            self.queued.insert(0, self.running.pop())
            return False
        (job.entry, point), self._alone = acquired, 0
        job.entry.system_end, job.entry.last_turn = system_end(asked), last_turn(asked, length)
        if not job.started:
            job.started, job.reply.cached = started, match.length
            if match.parted and match.shared >= match.length and tokens.size - match.length > SHORT:
                message = (
                    "Cache miss: the prompt departs from earlier ones at token %d of %d. Resuming from %d."
                )
                log.info(message, match.shared, length, match.length)
        positions = restore_positions(asked, length, match.length, match.shared)
        self.cache.want(job.entry, tokens, {match.length, *positions})
        job.wanted = [position for position in positions if position > match.length]
        job.last_pass = self._passes - 1  # ahead of those just served, but not of any that were left out
        decode_tokens = sum(self._decoding) if len(self.running) > 1 else 0
        self.runner.start(job, point, limits_beside(decode_tokens, self.plan))
        self._retire()  # if the GPU failed meanwhile, nobody may start from what it made
        return True

    # Memory

    def _cache_limit(self, starting: Job | None = None, match: Match | None = None) -> int:
        """What the running requests' own states and the vision tower leave for the cache, if one more starts."""
        lengths = [max(job.entry.kv.end, job.entry.reach) for job in self.running]
        lengths += [starting.room] if starting else []
        own = self.plan.states(len(lengths))
        if per_token := self.plan.footprint.draft_token:
            own += per_token * sum(self.cache.empty.capacity_for(length, 0) for length in lengths)
        if encoder := self.runner.encoder:
            own += encoder.nbytes(self._images(starting, match))
        return self.plan.sequences - own

    def _images(self, starting: Job | None, match: Match | None) -> Sequence[Image]:
        """Those that have yet to be encoded."""
        coming = (
            [span.image for span in starting.sampling.images if span.end > match.length]
            if starting and match
            else []
        )
        return [*coming, *(image for job in self.running for image in job.seq.unencoded_images)]

    def _release_encoder(self, starting: Job | None = None, match: Match | None = None) -> bool:
        encoder = self.runner.encoder
        return encoder is not None and encoder.release(self._images(starting, match))

    def _make_room(self) -> list[Job]:
        """Evict, unload an idle tower and preempt, until the next pass fits. Returns the jobs that can be in it."""
        for job in self.running:
            job.entry.reach = max(job.entry.reach, job.end)
        while (
            not self.cache.shrink(limit := self._cache_limit() - self._growth(0)) and not self.cache.writing
        ):
            if self._release_encoder():
                continue
            if len(self.running) > 1:
                self._preempt(self._victim())
            elif self.running and self.running[0].seq.unencoded_images:
                self.running[0].abort(TOWER_TOO_LARGE.format(math.ceil((self.cache.nbytes - limit) / 1e6)))
                self._retire()
            else:
                break  # the plan has room for one alone
        if self.cache.nbytes <= limit or not self.cache.writing:
            for job in self.running:
                self.cache.grow(job.entry)
        ready = [job for job in self.running if job.end <= job.entry.kv.end and self._hold_points(job)]

        limit = self._cache_limit()
        if len(self.running) != 1 or self.queued or self.running[0].wanted:
            self._alone = 0
        elif not self.cache.writing:
            self._alone += 1
            if self._alone == ALONE_PASSES:
                self.cache.flatten(self.running[0].entry, limit)
        most = self.cache.running_bytes() + self.plan.most_cached
        self.cache.shrink(min(limit - self._growth(LOOKAHEAD), most), worth=math.inf)
        return ready

    def _growth(self, ahead: int) -> int:
        """The bytes that the running requests' KV caches gain by their next pass, and that many tokens later."""
        return sum(
            job.entry.growth(
                max(job.end, min(job.end + ahead, len(job.sampling.prompt) + job.sampling.max_tokens))
            )
            for job in self.running
        )

    def _hold_points(self, job: Job) -> bool:
        """Find memory for the restore points of its next pass, or do without them. False if it must wait."""
        for position in [position for position in job.wanted if position <= job.end]:
            if position in job.entry.promised:
                continue
            limit = self._cache_limit() - self._growth(0) - self.plan.footprint.point
            essential = position in (job.wanted[0], job.entry.system_end)
            if self.cache.shrink(limit, worth=None if essential else position):
                self.cache.promise(job.entry, position)
            elif self.cache.writing:
                return False
            else:
                job.wanted.remove(position)
                self.runner.replan(job)
        return True

    def _victim(self) -> Job:
        """The youngest request of the call that has most running."""
        running = Counter(job.group for job in self.running)
        return max(reversed(self.running), key=lambda job: running[job.group])

    def _preempt(self, job: Job) -> None:
        """Its state goes to the cache, from which it resumes."""
        log.info("A request is preempted at %d tokens, to make room.", job.reply.history.size)
        self._preemptions += 1
        job.entry.last_turn = job.reply.history.size  # so no other choice of its prompt replaces its reply
        self._leave(job)
        self.queued.insert(0, job)
        self._retire()

    # Running and leaving

    def _run(self, batch: list[Job]) -> None:
        self._passes += 1
        if batch[0].segment and batch[0].segment.network is self.runner.target:
            self._decoding = [job.segment.tokens.size for job in batch if job.segment and job.caught_up]
        limits = limits_beside(sum(self._decoding), self.plan)
        for job in batch:
            job.last_pass, job.seq.prefill_limits = self._passes, limits
        self.runner.run(batch, len(self._decoding))
        for job in batch:
            if job.seq.prefilled > job.entry.tokens.size and not job.failed:
                self.cache.add_points(job.entry, job.keys[: job.seq.prefilled], job.seq.points)
                job.seq.points, self._changed = [], True
                job.wanted = [position for position in job.wanted if position > job.seq.prefilled]

    def _retire(self) -> None:
        while job := next((job for job in self.running if job.finished), None):
            self._leave(job)

    def _leave(self, job: Job) -> None:
        """Whether it finished, failed, was cancelled or is being preempted."""
        last = self.runner.stop(job)
        self.running.remove(job)
        entry, self._changed = job.entry, True
        job.detach()
        if job.corrupt:
            self.cache.discard(entry)
        else:
            self.cache.release(entry, job.keys, last)

    def _publish(self) -> None:
        budget, rows = self.plan.sequences, min(self.cache.running_bytes(), self.cache.nbytes)
        live, cached = budget - self._cache_limit() + rows, self.cache.nbytes - rows
        self.stats = EngineStats(len(self.running), len(self.queued), self._preemptions, live, cached, budget)
