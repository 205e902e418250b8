"""A request inside the engine."""

import logging
from collections.abc import Callable
from contextlib import suppress

from ..core import Event, Failed, Tokens
from ..decoding.modes import Modes, Order
from ..decoding.reply import Reply
from ..model.segment import Passes, Segment, Trace

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]


class Job:
    """Any thread may call `cancel`. The rest belongs to the engine's thread."""

    def __init__(self, order: Order, listener: Listener) -> None:
        self.order = order
        self.over = False
        self.waiting_for: Segment | None = None
        self._listener = listener
        self._running: tuple[Passes[None], Reply] | None = None
        self._sent = 0

    def cancel(self) -> None:
        """Work stops after the pass in progress. An event that is already on its way may still arrive."""
        self.over = True

    def start(self, modes: Modes) -> None:
        seq = modes.sequence(self.order.settings)
        decoder = self.order.decoder(seq)
        self._running = decoder, seq.reply
        self.waiting_for = next(decoder)

    def resume(self, trace: Trace) -> None:
        """Run the decoder to its next segment, and pass on any tokens that it has read."""
        assert self._running is not None
        decoder, reply = self._running
        self.waiting_for = None
        with suppress(StopIteration):
            self.waiting_for = decoder.send(trace)
        if len(reply.tokens) > self._sent:
            logprobs = None if reply.settings.logprobs is None else tuple(reply.logprobs[self._sent :])
            event = Tokens(
                tuple(reply.tokens[self._sent :]),
                logprobs,
                reply.timings,
                reply.finish,
                tuple(reply.were_drafts[self._sent :]),
            )
            self._sent = len(reply.tokens)
            self._tell(event, last=reply.finish is not None)

    def fail(self, message: str) -> None:
        self._tell(Failed(message), last=True)

    def release(self) -> None:
        """Free the sequence's arrays now, however long the caller keeps the job."""
        self._running = self.waiting_for = None

    def _tell(self, event: Event, last: bool) -> None:
        if self.over:
            return
        if last:
            self.over = True
        try:
            self._listener(event)
        except Exception:
            log.exception("A listener failed, so its request is cancelled.")
            self.over = True
