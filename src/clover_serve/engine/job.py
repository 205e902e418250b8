"""A request inside the engine."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import mlx.core as mx
import numpy as np

from clover_serve.core import BlockProgress, Event, Failed, PrefillProgress, Tokens
from clover_serve.decoding.modes import ResolvedRequest
from clover_serve.decoding.output import SequenceOutput
from clover_serve.decoding.sampling.params import ResolvedParams
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.kv_cache import cache_capacity
from clover_serve.model.positions import ImageEmbeddings
from clover_serve.model.segment import ForwardOutput, Passes, Segment
from .cache.prefix import TokenIds
from .memory import Footprint

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]


class Job:
    """A request, its decoder and its listener. Any thread may call `cancel`; the rest is the engine thread's."""

    def __init__(self, request: ResolvedRequest, listener: Listener, tower: bytes = b"") -> None:
        """`tower` identifies the weights that will encode its images."""
        self.request = request
        self.reply = SequenceOutput(request.settings)  # all that a preemption keeps
        self.finished = self.failed = False
        self.waiting_for: Segment | None = None
        self.last_pass = 0  # the number of the last pass that it had rows in
        self.wanted: list[int] = []  # the lengths of the restore points that it used, or asked for
        self._listener = listener
        self._prompt_keys = image_keys(request.settings, tower) if request.settings.images else None
        self._running: tuple[Passes[None], Sequence] | None = None
        self._sent = self._evaluated = 0  # tokens, and restore points
        self._processed = -1  # as last reported
        self._started = 0.0

    def cancel(self) -> None:
        """Work stops after the pass in progress. An event that is already on its way may still arrive."""
        self.finished = True

    @property
    def sampling(self) -> ResolvedParams:
        return self.request.settings

    @property
    def seq(self) -> Sequence:
        assert self._running is not None
        return self._running[1]

    @property
    def keys(self) -> TokenIds:
        """Its history, as the caches match on it."""
        history, prompt = self.reply.history, self._prompt_keys
        return history if prompt is None else np.concatenate([prompt, history[prompt.size :]])

    @property
    def blocked_on(self) -> ImageEmbeddings | None:
        """Its next segment's images, while any has yet to be encoded."""
        embeddings = self.waiting_for.embeddings if self.waiting_for else None
        return embeddings if embeddings and embeddings.missing else None

    @property
    def caught_up(self) -> bool:
        """Whether its next segment leaves nothing to prefill: it is decoding, or about to."""
        segment = self.waiting_for
        return segment is not None and segment.start + segment.tokens.size >= self.reply.history.size

    def nbytes(self, footprint: Footprint) -> int:
        """What it holds once its next pass has run, with the restore points that it has yet to leave."""
        seq, segment = self.seq, self.waiting_for
        rows = seq.state.capacity
        if segment and (needed := segment.start + segment.tokens.size) > rows:
            rows = cache_capacity(needed, rows, seq.state.context)
        points = sum(point.nbytes for point in seq.points) + len(seq.restore_positions) * footprint.point
        return footprint.fixed + rows * footprint.token + points + sum(x.nbytes for x in seq.encoded.values())

    def start(self, seq: Sequence) -> None:
        self._running = self.request.decoder(seq), seq
        self._evaluated = 0
        self._started = self._started or time.perf_counter()
        self.waiting_for = next(self._running[0])
        self._report_prefill()

    def resume(self, output: ForwardOutput) -> None:
        """Run the decoder to its next segment, and pass on any tokens that it has read."""
        assert self._running is not None
        decoder, seq = self._running
        self.waiting_for = None
        with suppress(StopIteration):
            self.waiting_for = decoder.send(output)
        self._report_prefill()
        self.report()
        if len(seq.points) > self._evaluated:  # after the first token, which need not wait for them
            mx.async_eval([point.arrays for point in seq.points])
            self._evaluated = len(seq.points)

    def _report_prefill(self) -> None:
        total = len(self.sampling.prompt)
        if (processed := min(self.seq.prefilled, total)) > self._processed and not self._sent:
            self._processed, seconds = processed, time.perf_counter() - self._started
            self._emit(PrefillProgress(total, self.reply.cached, processed, 1000 * seconds), last=False)

    def report(self) -> None:
        reply, sent = self.reply, self._sent
        if reply.block_progress and self.request.progress:
            self._emit(BlockProgress(reply.block_progress), last=False)
        reply.block_progress = None
        if len(reply.tokens) > sent:
            self._sent = len(reply.tokens)
            logprobs = None if reply.settings.logprobs is None else tuple(reply.logprobs[sent:])
            drafted = tuple(reply.were_drafts[sent:])
            scores = () if sent else tuple(reply.prompt_logprobs)
            event = Tokens(tuple(reply.tokens[sent:]), logprobs, reply.timings, reply.finish, drafted, scores)
            self._emit(event, last=reply.finish is not None)

    def fail(self, message: str, bad_request: bool = False) -> None:
        """Its state is not to be trusted."""
        self.failed = True
        self._emit(Failed(message, bad_request), last=True)

    def abort(self, message: str) -> None:
        self._emit(Failed(message), last=True)

    def release(self) -> None:
        """Free the sequence's arrays now, however long the caller keeps the job."""
        self._running = self.waiting_for = None

    def _emit(self, event: Event, last: bool) -> None:
        if self.finished:
            return
        if last:
            self.finished = True
        try:
            self._listener(event)
        except Exception:
            log.exception("A listener failed, so its request is cancelled.")
            self.finished = True


def image_keys(settings: ResolvedParams, tower: bytes) -> TokenIds:
    """All images have the same tokens, so their rows get negative ids that are drawn from their content."""
    keys = np.array(settings.prompt, dtype=np.int32)
    for span in settings.images:
        drawn = hashlib.shake_128(tower + span.image.digest).digest(4 * span.image.tokens)
        keys[span.start : span.end] = np.frombuffer(drawn, "<i4") | np.int32(-(2**31))
    return keys
