"""One running request: the engine's events become the stream of updates that every protocol writes from."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter

from clover_serve.chat.deltas import Content, Delta
from clover_serve.chat.parser import Ending, NoReply
from clover_serve.chat.tokenizer import END_THINK, THINK, Detokenizer, Tokenizer
from clover_serve.core import (
    BlockProgress,
    Event,
    Failed,
    Logprobs,
    PrefillProgress,
    Timings,
    Tokens,
)
from clover_serve.frontend.logprobs import AnswerScores, ScoredToken
from clover_serve.frontend.model import AcceptedRequest, EngineClient, LoadedModel
from clover_serve.frontend.record import CacheMiss, RequestRecord
from clover_serve.frontend.request import PreparedChoice
from clover_serve.util.errors import CloverError, RequestError, UnavailableError

log = logging.getLogger(__name__)

MAX_BACKLOG = 8192
"""Events that may wait for a slow reader. Beyond that the request fails, since the engine never waits."""
PROGRESS_SECONDS = 10  # between the log's lines about a long prompt


class GenerationError(CloverError):
    """A request failed after it was accepted."""


@dataclass(frozen=True, slots=True)
class ReplyUpdate:
    """What an engine event adds to one of the replies."""

    deltas: Sequence[Delta] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()  # one per token, if the request asked
    answer_scores: Sequence[ScoredToken] = ()  # those of the tokens that spell its content, in a chat
    ending: Ending | None = None  # set on the reply's last update
    index: int = 0  # which reply
    drafted: bool = False  # all its tokens were accepted drafts. Told only if the request asked for progress
    block_progress: BlockProgress | None = None
    prefill: PrefillProgress | None = None
    prompt: Sequence[int] = ()  # on the reply's first update
    prompt_logprobs: Sequence[Logprobs] = ()  # with it, if the request asked: one per token but the first

    @classmethod
    def joined(cls, updates: Sequence["ReplyUpdate"]) -> "ReplyUpdate":
        """All the updates of one finished reply, as one."""
        return replace(
            updates[0],
            deltas=[delta for update in updates for delta in update.deltas],
            tokens=[token for update in updates for token in update.tokens],
            logprobs=[logprobs for update in updates for logprobs in update.logprobs],
            answer_scores=[scored for update in updates for scored in update.answer_scores],
            ending=updates[-1].ending,
        )


def whole_replies(updates: Sequence[ReplyUpdate]) -> list[ReplyUpdate]:
    """One update for each reply, in order."""
    by_index = attrgetter("index")
    return [ReplyUpdate.joined(list(own)) for _, own in groupby(sorted(updates, key=by_index), by_index)]


class ChoiceState:
    """One of a request's replies, as far as it has been read."""

    def __init__(self, index: int, prepared: PreparedChoice, tokenizer: Tokenizer) -> None:
        request, self.parser, self.check, self.truncated = prepared
        self.index = index
        self.prompt = request.prompt
        self.timings = Timings(len(request.prompt), 0.0, 0, 0.0, 0, 0, 0)
        self.reply_tokens = self.reasoning_tokens = 0
        self._unsent_prompt: Sequence[int] = request.prompt
        self._thinking = not request.thinking_off
        self.tells_progress = request.progress
        self._tokenizer = tokenizer
        self._text = Detokenizer(tokenizer)
        self._scores = AnswerScores()
        self._deltas: list[Delta] = []  # kept only to be checked

    def updates(self, event: Tokens) -> Iterator[ReplyUpdate]:
        if isinstance(self.parser, NoReply):
            timings = replace(event.timings, predicted_n=0)
            event = replace(event, ids=(), logprobs=(), drafted=(), timings=timings, finish="length")
        self.timings = event.timings
        flags = event.drafted if self.tells_progress else ()
        runs = [(drafted, len(list(run))) for drafted, run in groupby(flags)] or [(False, len(event.ids))]
        start = 0
        for drafted, length in runs:
            if not self.parser.ending:
                yield self._update(event, start, start + length, drafted)
            start += length

    def _update(self, event: Tokens, start: int, end: int, drafted: bool) -> ReplyUpdate:
        parser, tokenizer = self.parser, self._tokenizer
        finish = event.finish if end == len(event.ids) else None
        deltas: list[Delta] = []
        # Token by token, so that a stop string ends the count at the same token in every decoding mode.
        for at in range(start, end - (finish == "stop")):
            token = event.ids[at]
            text = self._text.add(token)
            if event.logprobs:
                self._scores.add(
                    ScoredToken(token, event.logprobs[at]), text, unfinished=self._text.unfinished
                )
            deltas += parser.add(text, spelled=not tokenizer.is_control(token))
            self._thinking |= parser.in_reasoning and token == tokenizer.control_id(THINK)
            self.reasoning_tokens += self._thinking
            self._thinking &= token != tokenizer.control_id(END_THINK)
            if (special := tokenizer.silent_text(token)) and (stop := parser.stops.holding(special)):
                deltas += parser.finish(cut=False)  # the parser never sees such a token
                parser.stops.matched = stop
            if parser.ending:
                end = at + 1
                break
        if finish and not parser.ending:
            deltas += parser.add(self._text.flush())
        if finish and not parser.ending:
            deltas += parser.finish(cut=finish == "length")

        self.reply_tokens += end - start
        if end < len(event.ids):
            self.timings = replace(event.timings, predicted_n=self.reply_tokens)
        else:
            self.timings = event.timings
        logprobs = (event.logprobs or ())[start:end]
        offsets = (offset for delta in deltas if isinstance(delta, Content) for offset in delta.offsets)
        scores = list(self._scores.take(offsets)) if logprobs else ()
        update = ReplyUpdate(
            deltas, event.ids[start:end], logprobs, scores, parser.ending, self.index, drafted
        )
        if self.check:
            self._deltas += deltas
            if parser.ending in ("stop", "tool_calls") and not parser.stops.matched:
                self.check(self._deltas)
        if prompt := self._unsent_prompt:
            update = replace(update, prompt=prompt, prompt_logprobs=event.prompt_logprobs)
            self._unsent_prompt = ()
        return update


class Generation:
    """A request in flight, with all its choices. It lives on the event loop, and must be closed.

    The constructor submits the work, or raises the engine's refusal.
    """

    def __init__(self, loaded: LoadedModel, work: Sequence[PreparedChoice]) -> None:
        self.choices = [ChoiceState(index, each, loaded.tokenizer) for index, each in enumerate(work)]
        # The `n` replies to one prompt share its very tuple.
        self._by_prompt = [list(run) for _, run in groupby(self.choices, lambda c: id(c.prompt))]
        self.prompt_tokens = sum(len(first.prompt) for first, *_ in self._by_prompt)
        self.abandoned = False
        self._failure: CloverError | None = None
        self.submitted = time.monotonic()
        self._first_token_seconds: float | None = None
        self.tokenizer, self._engine = loaded.tokenizer, loaded.engine
        self._prefill: PrefillProgress | None = None
        self._logged = self.submitted
        self._loop = asyncio.get_running_loop()
        # None only wakes the reader.
        self._events: asyncio.Queue[tuple[ChoiceState, Event] | None] = asyncio.Queue()
        self._jobs: list[AcceptedRequest] = []
        group = object()
        try:
            for choice, (request, *_) in zip(self.choices, work, strict=True):
                self._jobs.append(
                    loaded.engine.submit(replace(request, group=group), partial(self._hand_over, choice))
                )
        except BaseException:
            self._cancel()
            raise
        self.sampling = self._jobs[0].sampling

    @property
    def unfinished(self) -> list[ChoiceState]:
        return [choice for choice in self.choices if not choice.parser.ending]

    @property
    def reply_tokens(self) -> int:
        return sum(choice.reply_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def timings(self) -> Timings:
        """A prompt counts once, as the reply that computed most of it saw it. The replies add up."""
        each = [choice.timings for choice in self.choices]
        prompts = [
            min(
                (choice.timings for choice in run),
                key=lambda timings: (not timings.prompt_ms, timings.cache_n),
            )
            for run in self._by_prompt
        ]
        return Timings(
            prompt_n=sum(timings.prompt_n for timings in prompts),
            prompt_ms=max(timings.prompt_ms for timings in prompts),
            cache_n=sum(timings.cache_n for timings in prompts),
            predicted_n=sum(timings.predicted_n for timings in each),
            predicted_ms=max(timings.predicted_ms for timings in each),
            cycles=sum(timings.cycles for timings in each),
            draft_n=sum(timings.draft_n for timings in each),
            draft_n_accepted=sum(timings.draft_n_accepted for timings in each),
            first_n=sum(timings.first_n for timings in each),
        )

    async def next_updates(self, seconds: float | None = None) -> Iterable[ReplyUpdate]:
        """The updates of the next event, or none after `seconds` or `abandon`. Raises CloverError."""
        if not self._events.empty():
            await asyncio.sleep(0)  # reading a backlog must not keep the loop from other requests
        try:
            async with asyncio.timeout(seconds):
                entry = await self._events.get()
        except TimeoutError:
            entry = None
        if self._failure:
            raise self._failure
        if entry is None or entry[0].parser.ending:
            return iter(())
        choice, event = entry
        if isinstance(event, Failed):
            self._failure = error_of(event, self._engine)
            raise self._failure
        if not (choice.check and isinstance(event, Tokens)):
            return self._read(choice, event)
        try:  # the check of a long answer would hold up the other streams
            return await asyncio.to_thread(lambda: list(self._read(choice, event)))
        except RequestError as error:
            self._failure = error
            raise

    def abandon(self) -> None:
        self.abandoned = True
        self._cancel()
        self._events.put_nowait(None)

    def record(self, route: str, outcome: str = "running") -> RequestRecord:
        """The request's figures so far."""
        return RequestRecord(
            route,
            outcome,
            self.prompt_tokens,
            self.reply_tokens,
            self.timings,
            self._first_token_seconds,
            time.monotonic() - self.submitted,
            self._prefill,
        )

    def close(self, route: str) -> RequestRecord:
        """Free the engine of any work that is left, and write the request's one log line."""
        self._cancel()
        ending = None if self.unfinished else self.choices[0].parser.ending
        record = self.record(route, "failed" if self._failure else ending or "cancelled")
        if record.first_token_seconds is not None:
            first = self.choices[0]
            record = replace(record, miss=CacheMiss.find(first.prompt, first.timings.cache_n, self.tokenizer))
        log.info("%s", _log_line(record))
        return record

    def _read(
        self, choice: ChoiceState, event: Tokens | BlockProgress | PrefillProgress
    ) -> Iterator[ReplyUpdate]:
        if isinstance(event, BlockProgress):
            yield ReplyUpdate(index=choice.index, block_progress=event)
        elif isinstance(event, PrefillProgress):
            yield ReplyUpdate(index=choice.index, prefill=event)
        else:
            for update in choice.updates(event):
                if update.ending:
                    self._jobs[
                        choice.index
                    ].cancel()  # a stop string ends a reply without the engine's knowing
                yield update

    def _cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _hand_over(self, choice: ChoiceState, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, because the server is stopping
            self._loop.call_soon_threadsafe(self._receive, choice, event)

    def _receive(self, choice: ChoiceState, event: Event) -> None:
        if self._first_token_seconds is None and isinstance(event, Tokens):
            self._first_token_seconds = time.monotonic() - self.submitted
        if isinstance(event, PrefillProgress):
            self._note_prefill(event)
        if self._failure or (isinstance(event, PrefillProgress) and not choice.tells_progress):
            return
        if self._events.qsize() < MAX_BACKLOG:
            self._events.put_nowait((choice, event))
            return
        self._failure = GenerationError("The client fell too far behind the stream; read it as it arrives.")
        self._cancel()
        while self._events.qsize() > 1:
            self._events.get_nowait()

    def _note_prefill(self, progress: PrefillProgress) -> None:
        self._prefill = progress
        if time.monotonic() - self._logged >= PROGRESS_SECONDS and progress.processed < progress.total:
            self._logged = time.monotonic()
            log.info(
                "Reading a prompt: %d of %d tokens (%d cached).",
                progress.processed,
                progress.total,
                progress.cache,
            )


def error_of(failed: Failed, engine: EngineClient) -> CloverError:
    """Whose fault it is decides whether a client should send the request again."""
    if failed.bad_request:
        return RequestError(failed.message)
    return GenerationError(failed.message) if engine.healthy else UnavailableError(failed.message)


def _log_line(record: RequestRecord) -> str:
    timings = record.timings
    facts = [f"{record.prompt_tokens} tokens in ({timings.cache_n} cached)", f"{record.reply_tokens} out"]
    if timings.prompt_ms:
        facts.append(f"prefill {timings.prompt_n / timings.prompt_ms * 1000:.1f} tok/s")
    if timings.cycles and timings.predicted_ms:
        facts.append(f"decode {timings.decoded_n / timings.predicted_ms * 1000:.1f} tok/s")
    if timings.draft_n:
        facts.append(f"{timings.draft_n_accepted} of {timings.draft_n} drafts kept")
    return f"{record.route} {record.outcome}: {', '.join(facts)}, {record.seconds:.1f} s"
