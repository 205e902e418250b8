"""The model runner: it runs the decoders and their passes, does their waiting, and meets the device's faults."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx

from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.prefill import cuts_between
from clover_serve.model.segment import (
    Batched,
    ForwardOutput,
    Launch,
    Passes,
    PrefillLimits,
    Segment,
    Wait,
    run_alone,
)
from clover_serve.model.state import RestorePoint
from clover_serve.util.errors import CloverError, RequestError
from . import device
from .encoder import EncoderRunner
from .job import Job

log = logging.getLogger(__name__)


class ModelRunner:
    """The running requests' decoders. It decides nothing: the scheduler says who starts, runs and stops."""

    def __init__(self, decoders: Decoders, encoder: EncoderRunner | None = None) -> None:
        self.decoders, self.encoder = decoders, encoder
        self.target = decoders.target
        self._decoders: dict[Job, Passes[None]] = {}

    def start(self, job: Job, point: RestorePoint | None, limits: PrefillLimits) -> None:
        """Run its decoder up to the first segment. Its entry holds the keys and values before the point."""
        with self._failing([job]):
            job.seq = seq = self.decoders.sequence(job.sampling, job.reply)
            seq.state.kv, seq.prefill_limits, seq.restore_positions = job.entry.kv, limits, sorted(job.wanted)
            if point:
                seq.restore(point)
            self._decoders[job] = job.request.decoder(seq)
            self._resume({job: None})

    def replan(self, job: Job) -> None:
        """The restore points that it wants have changed."""
        job.seq.restore_positions = sorted(job.wanted)
        if job.segment and job.segment.kind == "prefill":
            job.segment = replace(job.segment, cuts=cuts_between(job.seq, job.segment.start, job.end))

    def run(self, jobs: list[Job], streams: int) -> None:
        """One pass over the jobs' segments. `streams` sequences are decoding."""
        self.decoders.share(max(streams, 1))
        with self._failing(jobs):
            segments = [job.segment for job in jobs if job.segment]
            outputs: dict[Job, ForwardOutput | None] = dict(
                zip(jobs, segments[0].network.run(segments), strict=True)
            )
            del segments  # one may hold a cache that its decoder is about to update in place
            self._resume(outputs)

    def _resume(self, outputs: dict[Job, ForwardOutput | None]) -> None:
        """Take the decoders to their next segments in step, so that they share each wait and each launch.

        A wait comes first, as all must see their last cycle end before anyone launches the pass that they share.
        """
        pending: dict[Job, Wait | Launch | Batched] = {}

        def send(job: Job, result: object) -> None:
            job.segment = None
            try:
                asked = None if job.failed else self._decoders[job].send(result)
            except StopIteration:
                asked = None
            except Exception as error:
                self.fail([job], error)
                return
            if isinstance(asked, Segment | None):
                job.segment = asked
            else:
                pending[job] = asked
            job.report()

        def serve(kind: type) -> bool:
            jobs = [job for job, asked in pending.items() if isinstance(asked, kind)]
            if jobs:
                for job, result in zip(jobs, answer([pending.pop(job) for job in jobs]), strict=True):
                    send(job, result)
            return bool(jobs)

        for job in list(outputs):
            send(job, outputs.pop(job))
        while pending:
            serve(Wait)
            while serve(Batched) or serve(Launch):
                pass

    def stop(self, job: Job) -> RestorePoint | None:
        """Free its decoder, and return where it stands, unless it has failed."""
        point = None
        if not job.failed:
            with self._failing([job]):
                run_alone(job.reply.collect())
                point = job.seq.last_point()
                mx.eval(point.arrays, job.entry.kv.layers)  # a last verify may have been left as a graph
                job.report()
        self._decoders.pop(job, None)
        return None if job.failed else point

    def encode_images(self, jobs: list[Job]) -> None:
        """Give the vision tower a turn, for the oldest request that waits for it."""
        if not (encoder := self.encoder):
            return
        for job in jobs:
            if job.blocked_on:
                encoder.fill_from_cache(job.blocked_on)
        for job in jobs:
            if embeddings := job.blocked_on:
                with self._failing([job]):
                    encoder.advance(embeddings)
                return
        encoder.drop_unfinished()

    def fail(self, jobs: Collection[Job], error: Exception) -> None:
        """An error ends the requests that it touched, and one of the GPU's ends them all.

        MLX reports a failed command buffer once, to whoever waits next, so it cannot be traced to a request.
        """
        if message := device.gpu_fault(error):
            log.error("%s The running requests have failed, and the server goes on.", message)
            jobs = {*self._decoders, *jobs}
            device.drain()
        elif isinstance(error, CloverError):
            message = str(error)
        else:
            log.error("A request failed inside the engine.", exc_info=error)
            message = f"The engine failed: {error}"
        for job in jobs:
            job.failed, job.segment = True, None
            job.corrupt |= not isinstance(error, CloverError)
            job.abort(message, bad_request=isinstance(error, RequestError))

    @contextmanager
    def _failing(self, jobs: Collection[Job]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(jobs, error)


def answer(asked: list[Any]) -> list[Any]:
    """Do at once the waits, launches or batched calls that decoders have yielded. Returns what each is sent."""
    first = asked[0]
    if isinstance(first, Batched):
        return first.function([each.item for each in asked])
    (mx.eval if isinstance(first, Wait) else mx.async_eval)([each.arrays for each in asked])
    return [None] * len(asked)
