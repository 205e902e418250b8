"""The scheduler: it decides which requests run, and keeps them and the prefix cache within one budget."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx

from clover_serve.core import EngineStats, Image
from clover_serve.decoding.modes import Modes
from clover_serve.decoding.output import SequenceOutput
from clover_serve.model.kv_cache import cache_capacity
from clover_serve.model.segment import ForwardOutput
from clover_serve.util.errors import CloverError, RequestError
from . import device
from .batching import next_batch, prompt_limit
from .cache.disk import DiskCache
from .cache.manager import CacheManager
from .encoder import EncoderRunner
from .job import Job
from .memory import MemoryPlan

log = logging.getLogger(__name__)

MAX_RUNNING = 128
HEADROOM = 64
"""A request is admitted if it has room for this many tokens beyond its history."""

TOWER_TOO_LARGE = (
    "Memory is {} MB short of holding the vision tower beside this prompt. Send a shorter one, or start the "
    "server with a lower --image-tokens, with --kv-bits 8, or with more memory."
)


class Scheduler:
    """The queue of waiting requests and the list of running ones. Each `step` runs one pass."""

    def __init__(
        self,
        modes: Modes,
        plan: MemoryPlan,
        disk: DiskCache | None = None,
        encoder: EncoderRunner | None = None,
    ) -> None:
        self.modes = modes
        self.plan = plan
        self.caches = CacheManager(plan, disk)
        self.encoder = encoder
        self.queued: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self.stats = EngineStats(budget_bytes=plan.sequences)  # for other threads to read
        self._passes = self._preemptions = self._decoding_rows = 0
        self._block_queued = False  # whether a block of the target's may still be reading caches

    def step(self) -> None:
        """One pass of one network."""
        self._retire()
        self._admit()
        self._make_room()
        self._publish()
        self._encode_images()
        self._retire()
        self._run()
        self._retire()

    def add(self, job: Job) -> None:
        self.queued.append(job)
        self.stats = replace(self.stats, queued=len(self.queued))

    def stop(self, message: str) -> None:
        for job in [*self.running, *self.queued]:
            job.abort(message)
        self.queued.clear()
        self._retire()

    def _publish(self) -> None:
        cached, budget = self.caches.cache.nbytes, self.plan.sequences
        live = budget - self._free()
        self.stats = EngineStats(len(self.running), len(self.queued), self._preemptions, live, cached, budget)

    def _encode_images(self) -> None:
        """Give the vision tower a turn, for the oldest request that waits for it."""
        if not (encoder := self.encoder):
            return
        for job in self.running:
            if job.blocked_on:
                encoder.fill_from_cache(job.blocked_on)
        for job in self.running:
            if embeddings := job.blocked_on:
                with self._failing([job]):
                    encoder.advance(embeddings)
                return
        encoder.drop_unfinished()

    def _run(self) -> None:
        if not (batch := next_batch(self.running, self.modes.target, self.plan)):
            return
        jobs, segments = list(batch), list(batch.values())
        self._passes += 1
        kinds = {segment.kind for segment in segments if segment.network is self.modes.target}
        if kinds:
            decoding = [segment.tokens.size for job, segment in batch.items() if job.caught_up]
            self._decoding_rows = sum(decoding)
            self.modes.share(max(len(decoding), 1))
        chunking = prompt_limit(self._decoding_rows, self.plan)
        with self._failing(jobs):
            outputs = segments[0].network.run(segments)
            del batch, segments  # a segment may hold a cache that its decoder is about to update in place
            if len(jobs) > 1 and kinds - {"block"}:
                self._start_shared_pass(jobs, outputs)
            self._block_queued |= "block" in kinds
            for job, output in zip(jobs, outputs, strict=True):
                if job.failed:  # by a fault of the GPU that another request met
                    continue
                job.last_pass, job.seq.chunking = self._passes, chunking
                with self._failing([job]):
                    job.resume(output)
            self._queue_acceptances(jobs)

    def _start_shared_pass(self, jobs: list[Job], outputs: list[ForwardOutput]) -> None:
        """After one wait for everyone's last cycle: MLX would copy a KV cache rather than write to one being read.

        Drafts that are queued behind the last cycle keep the device busy meanwhile.
        """
        if self._block_queued:
            mx.synchronize()  # a block leaves no cycle to wait for
            self._block_queued = False
        SequenceOutput.collect_all([job.reply for job in jobs])
        if self.modes.target.kernels.pipelined:  # the host builds the acceptances meanwhile
            mx.async_eval([output.logits for output in outputs])

    def _queue_acceptances(self, jobs: list[Job]) -> None:
        """In one command buffer, the device samples and accepts for all streams side by side."""
        if work := [job.seq.unqueued for job in jobs if job.seq.unqueued and not job.failed]:
            mx.async_eval(work)
        for job in jobs:
            job.seq.unqueued = None

    def _admit(self) -> None:
        """First come, first served. Only a request that waits to share another's prefill is overtaken."""
        waiting, self.queued = deque(job for job in self.queued if not job.finished), deque()
        try:
            self._admit_from(waiting)
        finally:
            self.queued += waiting

    def _admit_from(self, waiting: deque[Job]) -> None:
        while waiting and len(self.running) < MAX_RUNNING:
            job = waiting[0]
            coming = self._unencoded_images(job)
            room = self._free(coming) - self._starting_bytes(job)
            if room < 0 and (self._release_encoder(coming) or self._drop_points(-room)):
                continue
            if room < 0 and self.running:
                break
            waiting.popleft()
            if self.caches.worth_waiting(job, self.running):
                self.queued.append(job)
                continue
            with self._failing([job]), self.surviving_gpu_faults([job]):
                self._start(job, room)
            if job.failed:
                self._retire()  # any that failed with it must not lend their state to the next

    def _start(self, job: Job, room: int) -> None:
        job.reply.mark_started()
        seq = self.modes.sequence(job.request.settings, job.reply)
        seq.chunking = prompt_limit(self._decoding_rows if self.running else 0, self.plan)
        self.caches.restore(job, seq, self.running, room)
        job.start(seq)
        job.last_pass = self._passes - 1  # ahead of those just served, but not of any that were left out
        self.running.append(job)

    def _starting_bytes(self, job: Job) -> int:
        rows = cache_capacity(
            job.reply.history.size + HEADROOM, self.modes.target.smallest_cache, self.plan.context
        )
        return self.plan.footprint.fixed + rows * self.plan.footprint.token

    def _free(self, coming: Sequence[Image] = ()) -> int:
        """What the running requests and the vision tower leave for the cache, if it also has to encode `coming`."""
        encoder_bytes = self.encoder.nbytes(self._with_running(coming)) if self.encoder else 0
        return (
            self.plan.sequences - encoder_bytes - sum(job.nbytes(self.plan.footprint) for job in self.running)
        )

    def _unencoded_images(self, job: Job) -> list[Image]:
        """The images of a job that is about to start, but for those in its cached prefix."""
        images = job.request.settings.images
        cached = self.caches.cache.match(job.keys[:-1]).length if images else 0
        return [span.image for span in images if span.end > cached]

    def _with_running(self, coming: Sequence[Image]) -> list[Image]:
        return [*coming, *(image for job in self.running for image in job.seq.unencoded_images)]

    def _release_encoder(self, coming: Sequence[Image] = ()) -> bool:
        return self.encoder is not None and self.encoder.release(self._with_running(coming))

    def _make_room(self) -> None:
        """For the next pass: evict, unload an idle tower, drop running requests' points, and preempt the youngest."""
        while not self.caches.cache.shrink(min(free := self._free(), self.plan.most_cached)):
            if self._release_encoder() or self._drop_points(-free, even_if_too_few=True):
                continue
            job = self.running[-1]
            if len(self.running) > 1:
                self._preempt(job)
            elif job.seq.unencoded_images:
                job.abort(TOWER_TOO_LARGE.format(math.ceil(-free / 1e6)))
                self._leave(job)
            else:
                return  # the plan has room for one alone

    def _drop_points(self, nbytes: int, even_if_too_few: bool = False) -> bool:
        """Give up the shallowest restore point that a running request holds. Returns whether that was done."""
        holders = [job.seq for job in self.running if job.seq.points]
        if not holders or (
            not even_if_too_few and sum(p.nbytes for seq in holders for p in seq.points) < nbytes
        ):
            return False
        min(holders, key=lambda seq: seq.points[0].length).points.pop(0)
        return True

    def _preempt(self, job: Job) -> None:
        """Its state goes to the cache, where it may last. If not, its reply so far is prefilled again."""
        log.info("Memory is short, so a request is preempted at %d tokens.", job.reply.history.size)
        self._preemptions += 1
        self._leave(job)
        job.report()
        self.queued.appendleft(job)

    def _retire(self) -> None:
        if finished := [job for job in self.running if job.finished]:
            for job in finished:
                self._leave(job)
            self.caches.cache.shrink(min(self._free(), self.plan.most_cached))
            self._publish()

    def _leave(self, job: Job) -> None:
        self.running.remove(job)
        if not job.failed:
            try:
                self.caches.store(job)
            except Exception as error:
                log.exception("A request's state could not be kept, so the prefix cache is emptied.")
                self.caches.cache.clear()
                if not self._abandon_all(error, [job]):
                    job.fail(f"The engine failed: {error}")
        job.release()

    @contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """An error ends the requests that it touched, and no others."""
        try:
            yield
        except Exception as error:
            if self._abandon_all(error, jobs):
                return
            if not (expected := isinstance(error, CloverError)):
                log.exception("A request failed inside the engine.")
            for job in jobs:
                message = str(error) if expected else f"The engine failed: {error}"
                job.fail(message, bad_request=isinstance(error, RequestError))

    @contextmanager
    def surviving_gpu_faults(self, starting: Sequence[Job] = ()) -> Iterator[None]:
        """For work on the prefix cache, which a fault may leave half changed, and so empties. Other errors pass."""
        try:
            yield
        except Exception as error:
            if not self._abandon_all(error, starting):
                raise
            self.caches.cache.clear()

    def _abandon_all(self, error: Exception, also: Sequence[Job]) -> bool:
        """If the error is the GPU's, fail every running request. Returns whether it was.

        MLX reports a failed command buffer once, to whoever waits next, so it cannot be traced to a request.
        """
        if (message := device.gpu_fault(error)) is None:
            return False
        log.error("%s The running requests have failed, and the server goes on.", message)
        for job in [*self.running, *also]:
            job.fail(message)
        device.drain()
        return True
