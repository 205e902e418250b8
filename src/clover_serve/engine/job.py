"""A request inside the engine."""

import hashlib
import logging
import time
from collections.abc import Callable

import numpy as np

from clover_serve.core import BlockProgress, Event, Failed, PrefillProgress, Tokens
from clover_serve.decoding.decoders import ResolvedRequest
from clover_serve.decoding.output import SequenceOutput
from clover_serve.decoding.sampling.params import ResolvedParams
from clover_serve.decoding.sequence import Sequence
from clover_serve.model.positions import ImageEmbeddings
from clover_serve.model.segment import Segment
from .cache.entry import Entry, TokenIds

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]

HEADROOM = 64


class Job:
    """A request, its reply and its listener. Any thread may call `cancel`; the rest is the engine thread's."""

    # These two exist only while it runs.
    entry: Entry
    seq: Sequence

    def __init__(self, request: ResolvedRequest, listener: Listener, tower: bytes = b"") -> None:
        """`tower` identifies the weights that will encode its images."""
        self.request = request
        self.group = request.group or self
        self.reply = SequenceOutput(request.settings)  # all that a preemption keeps
        self.finished = False
        self.failed = self.corrupt = False  # its latest state is not to be trusted; nor is any that it made
        self.segment: Segment | None = None  # what it wants computed next
        self.last_pass = 0  # the number of the last pass that it had tokens in
        self.wanted: list[int] = []  # restore points that its prefill has yet to make, the most useful first
        self.started = 0.0  # when it first ran
        self._listener = listener
        self._prompt_keys = image_keys(request.settings, tower) if request.settings.images else None
        self._sent = 0  # tokens
        self._processed = -1  # of the prompt, as last reported

    def cancel(self) -> None:
        """Work stops after the pass in progress. An event that is already on its way may still arrive."""
        self.finished = True

    @property
    def sampling(self) -> ResolvedParams:
        return self.request.settings

    @property
    def keys(self) -> TokenIds:
        """Its history, as the caches match on it."""
        history, prompt = self.reply.history, self._prompt_keys
        return history if prompt is None else np.concatenate([prompt, history[prompt.size :]])

    @property
    def reusable(self) -> TokenIds:
        """The keys before the first token whose logits it needs: the newest, unless its prompt is being scored."""
        unscored = self.reply.unscored
        return self.keys[: unscored.start if unscored else -1]

    @property
    def room(self) -> int:
        """The tokens that it must have room for, to start."""
        return self.reply.history.size + HEADROOM

    @property
    def end(self) -> int:
        """The position after its next segment, or a bound on that."""
        return self.segment.start + self.segment.tokens.size if self.segment else 0

    @property
    def caught_up(self) -> bool:
        """Whether its next segment leaves nothing to prefill: it is decoding, or about to."""
        return self.end >= self.reply.history.size

    @property
    def blocked_on(self) -> ImageEmbeddings | None:
        """Its next segment's images, while any has yet to be encoded."""
        embeddings = self.segment.embeddings if self.segment else None
        return embeddings if embeddings and embeddings.missing else None

    def report(self) -> None:
        """Pass on any progress of its prefill, and any tokens that have been read."""
        reply, sent, total = self.reply, self._sent, len(self.request.settings.prompt)
        if not sent and (processed := min(self.seq.prefilled, total)) > self._processed:
            self._processed, seconds = processed, time.perf_counter() - self.started
            self._emit(PrefillProgress(total, reply.cached, processed, 1000 * seconds), last=False)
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

    def detach(self) -> None:
        """Let go of its arrays, however long its caller keeps it."""
        self.segment = None
        for name in ("entry", "seq"):
            vars(self).pop(name, None)

    def abort(self, message: str, bad_request: bool = False) -> None:
        self._emit(Failed(message, bad_request), last=True)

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
