"""One running request: the engine's events become the stream of steps that every protocol writes from."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from clover_serve.api.record import Record
from clover_serve.api.service import Served
from clover_serve.chat.deltas import Delta
from clover_serve.chat.reply import Ending, Reply
from clover_serve.chat.tokenizer import Detokenizer
from clover_serve.core import Event, Failed, Logprobs, Request, Timings, Tokens
from clover_serve.errors import CloverError

log = logging.getLogger(__name__)


class GenerationError(CloverError):
    """The engine failed a request that it had accepted."""


@dataclass(frozen=True, slots=True)
class Step:
    """What one engine event adds to the reply. An empty step shows that the request is alive."""

    deltas: Sequence[Delta] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()  # one per token, if the request asked
    ending: Ending | None = None  # set on the last step


class Generation:
    """Submits the request, or raises the engine's refusal. It lives on the event loop, and must be closed."""

    def __init__(self, served: Served, request: Request, reply: Reply) -> None:
        self.served = served
        self.timings = Timings(len(request.prompt), 0.0, 0, 0.0, 0, 0, 0)
        self.prompt_tokens = len(request.prompt)
        self.reply_tokens = 0
        self._reply = reply
        self._text = Detokenizer(served.tokenizer)
        self._outcome = "cancelled"
        self._submitted = time.monotonic()
        self._first_token_seconds: float | None = None
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()  # None: nobody is listening any more
        self._job = served.engine.submit(request, self._hand_over)

    async def steps(self, keep_alive_seconds: float | None = None) -> AsyncIterator[Step]:
        """The reply, to its ending or until `abandon`. Raises GenerationError if the engine fails it."""
        while not self._reply.ending:
            try:
                async with asyncio.timeout(keep_alive_seconds):
                    event = await self._events.get()
            except TimeoutError:
                yield Step()
                continue
            if event is None:
                return
            if isinstance(event, Failed):
                self._outcome = "failed"
                raise GenerationError(event.message)
            if isinstance(event, Tokens):
                yield self._step(event)

    def abandon(self) -> None:
        self._events.put_nowait(None)

    def close(self, label: str) -> Record:
        """Free the engine of any work that is left, and write the request's one log line."""
        self._job.cancel()
        timings = self.timings
        line = f"{self.prompt_tokens} tokens in, {self.reply_tokens} out"
        if timings.prompt_ms:
            line += f", prefill {timings.prompt_n / timings.prompt_ms * 1000:.1f} tok/s"
        if timings.cycles and timings.predicted_ms:
            line += f", decode {timings.predicted_n / timings.predicted_ms * 1000:.1f} tok/s"
        if timings.draft_n:
            line += f", {timings.draft_n_accepted} of {timings.draft_n} drafts kept"
        log.info("%s %s: %s", label, self._reply.ending or self._outcome, line)
        outcome, seconds = self._reply.ending or self._outcome, time.monotonic() - self._submitted
        return Record(
            label, outcome, self.prompt_tokens, self.reply_tokens, timings, self._first_token_seconds, seconds
        )

    def _hand_over(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, because the server is stopping
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _step(self, event: Tokens) -> Step:
        if self._first_token_seconds is None:
            self._first_token_seconds = time.monotonic() - self._submitted
        reply = self._reply
        deltas: list[Delta] = []
        used = len(event.ids)
        # Token by token, so that a stop string ends the count at the same token in every decoding mode.
        for count, token in enumerate(event.ids[:-1] if event.finish == "stop" else event.ids, 1):
            deltas += reply.add(self._text.add(token))
            if reply.ending:
                used = count
                break
        if event.finish and not reply.ending:
            deltas += reply.add(self._text.flush())
        if event.finish and not reply.ending:
            deltas += reply.finish(cut=event.finish == "length")

        self.reply_tokens += used
        self.timings = event.timings
        if used < len(event.ids):
            self.timings = replace(event.timings, predicted_n=self.reply_tokens)
        return Step(deltas, event.ids[:used], (event.logprobs or ())[:used], reply.ending)
