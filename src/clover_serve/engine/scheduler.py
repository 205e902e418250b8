"""Decides which requests run, and which of their segments share the next pass."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ..decoding.modes import Modes
from ..model.segment import Segment
from .job import Job
from .memory import MemoryPlan

log = logging.getLogger(__name__)

MOST_RUNNING = 8


class Scheduler:
    def __init__(self, modes: Modes, plan: MemoryPlan) -> None:
        self.modes = modes
        self.plan = plan
        self.queued: deque[Job] = deque()
        self.running: list[Job] = []

    def step(self) -> None:
        """One pass of one network."""
        self._admit()
        if batch := self._next_batch():
            jobs, segments = list(batch), list(batch.values())
            with failing(jobs):
                traces = segments[0].network.run(segments)
                del batch, segments  # a segment may hold a cache that its decoder is about to update in place
                for job, trace in zip(jobs, traces, strict=True):
                    with failing([job]):
                        job.resume(trace)
        self._retire()

    def _admit(self) -> None:
        """First come, first served, while the longest that the running requests could grow still fits."""
        self.queued = deque(job for job in self.queued if not job.over)
        self._retire()
        while self.queued and len(self.running) < MOST_RUNNING:
            if (
                self.running
                and sum(map(self._most_bytes, [*self.running, self.queued[0]])) > self.plan.sequences
            ):
                return
            job = self.queued.popleft()
            self.running.append(job)
            with failing([job]):
                job.start(self.modes)

    def _most_bytes(self, job: Job) -> int:
        return self.plan.sequence_bytes(len(job.order.settings.prompt) + job.order.settings.max_tokens)

    def _next_batch(self) -> dict[Job, Segment]:
        """Drafters go first, so that everyone meets at the target. There, one chunk's worth of prompts joins in."""
        waiting = {job: job.waiting_for for job in self.running if job.waiting_for is not None}
        networks = [segment.network for segment in waiting.values()]
        network = next((each for each in networks if each is not self.modes.target), self.modes.target)
        batch, chunk_rows = {}, 0
        for job, segment in waiting.items():
            if segment.network is not network:
                continue
            if segment.kind == "chunk":
                if chunk_rows and chunk_rows + segment.tokens.size > self.plan.chunking.rows:
                    continue
                chunk_rows += segment.tokens.size
            batch[job] = segment
        return batch

    def _retire(self) -> None:
        for job in [job for job in self.running if job.over]:
            self.running.remove(job)
            job.release()


@contextmanager
def failing(jobs: list[Job]) -> Iterator[None]:
    """An error ends the requests that it touched, and no others."""
    try:
        yield
    except Exception as error:
        log.exception("A request failed inside the engine.")
        for job in jobs:
            job.fail(f"The engine failed: {error}")
