"""The Python API: Chat Completions' fields in, and a reply out, with no HTTP between."""

import asyncio
import difflib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Literal, Self, get_args

from pydantic import ValidationError

from clover_serve.chat.deltas import Content, Reasoning
from clover_serve.core import (
    BackendName,
    ControlsName,
    EngineOptions,
    Event,
    Failed,
    Mode,
    Precision,
    Tokens,
)
from clover_serve.frontend.generation import ChoiceState, Generation, ReplyUpdate, error_of
from clover_serve.frontend.inputs.base import refusal
from clover_serve.frontend.inputs.messages import ChatFields
from clover_serve.frontend.loading import load_model
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.message import CallCollector, whole_message
from clover_serve.frontend.model import AcceptedRequest
from clover_serve.frontend.request import PreparedChoice, prepare
from clover_serve.store.resolve import resolve
from clover_serve.util.disk import as_path
from clover_serve.util.errors import CloverError, RequestError, too_long

Prompt = str | list[dict[str, Any]]

FIELDS = ChatFields.names() - {"messages"}
MAX_IN_FLIGHT = 64  # of one `generate_many`: enough to fill a pass, and well within the engine's queue


@dataclass(frozen=True)
class Reply:
    """A finished reply."""

    message: dict[str, Any]  # as in Chat Completions, so it can be appended to the history
    finish_reason: str
    token_ids: list[int]
    timings: dict[str, float]

    @property
    def text(self) -> str:
        """The answer, without the reasoning."""
        return self.message["content"] or ""


@dataclass(frozen=True)
class StreamEvent:
    """A piece of a reply as it grows. The last is `done`."""

    type: Literal["reasoning", "text", "tool_call", "done"]
    text: str = ""  # more of the reasoning, or of the answer
    tool_call: dict[str, Any] | None = None  # a whole one, as in `Reply.message`
    reply: Reply | None = None  # when it is done


class _EventWriter:
    """Turns one reply's updates into its events."""

    def __init__(self, choice: ChoiceState) -> None:
        self.choice = choice
        self._updates: list[ReplyUpdate] = []
        self._calls = CallCollector()

    def events(self, updates: Iterable[ReplyUpdate]) -> Iterator[StreamEvent]:
        for update in updates:
            self._updates.append(update)
            for delta in update.deltas:
                if isinstance(delta, Content | Reasoning):
                    yield StreamEvent("text" if isinstance(delta, Content) else "reasoning", delta.text)
                yield from (StreamEvent("tool_call", tool_call=call) for call in self._calls.add([delta]))
            if update.ending:
                yield StreamEvent("done", reply=self._reply())

    def _reply(self) -> Reply:
        whole = ReplyUpdate.joined(self._updates)
        message = whole_message(whole.deltas, self._calls.whole)
        return Reply(message, str(whole.ending), list(whole.tokens), asdict(self.choice.timings))


class Model:
    """A loaded model, made by `load`. Any number of threads and tasks may use it at once, and they share passes."""

    def __init__(self, manager: ModelManager) -> None:
        self._loaded = manager.ready()
        self._close = weakref.finalize(self, manager.close)

    def generate(self, prompt: Prompt, **fields: Any) -> Reply:
        """`prompt` is a user's message, or a list of messages. `fields` are those of Chat Completions."""
        [reply] = [event.reply for event in self.events(prompt, **fields) if event.reply]
        return reply

    def generate_many(self, prompts: Iterable[Prompt], **fields: Any) -> list[Reply]:
        """A reply to each prompt, in order. They run together, once all have been rendered and found to fit."""
        if isinstance(prompts, str):
            raise RequestError("generate_many takes a list of prompts; for one, use generate.")
        work = []
        for index, prompt in enumerate(prompts):
            try:
                work.append(self._prepare(prompt, fields))
            except RequestError as error:
                raise RequestError(f"Prompt {index}: {error}", param=error.param, code=error.code) from None
        with closing(self._run(work)) as events:
            replies = {index: event.reply for index, event in events if event.reply}
        return [replies[index] for index in range(len(work))]

    def stream(self, prompt: Prompt, **fields: Any) -> Iterator[str]:
        """The answer's text, piece by piece. Dropping the iterator cancels the request."""
        with closing(self.events(prompt, **fields)) as events:
            for event in events:
                yield from _text_of(event)

    def events(self, prompt: Prompt, **fields: Any) -> Generator[StreamEvent]:
        """The reasoning, the text and the tool calls as they come, and then the whole reply."""
        with closing(self._run([self._prepare(prompt, fields)])) as events:
            yield from (event for _, event in events)

    async def agenerate(self, prompt: Prompt, **fields: Any) -> Reply:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        [reply] = [event.reply async for event in self.aevents(prompt, **fields) if event.reply]
        return reply

    async def astream(self, prompt: Prompt, **fields: Any) -> AsyncGenerator[str]:
        """`stream` for asyncio."""
        async with aclosing(self.aevents(prompt, **fields)) as events:
            async for event in events:
                for text in _text_of(event):
                    yield text

    async def aevents(self, prompt: Prompt, **fields: Any) -> AsyncGenerator[StreamEvent]:
        """`events` for asyncio."""
        generation = Generation(self._loaded, [await asyncio.to_thread(self._prepare, prompt, fields)])
        writer = _EventWriter(generation.choices[0])
        try:
            while generation.unfinished:
                for event in writer.events(await generation.next_updates()):
                    yield event
        finally:
            generation.abandon()

    def close(self) -> None:
        """End all requests, and free the memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, fields: dict[str, Any]) -> PreparedChoice:
        if unknown := fields.keys() - FIELDS:
            nearest = difflib.get_close_matches(min(unknown), FIELDS, 1, 0)[0]
            raise RequestError(f"{min(unknown)} is not a field; the nearest is {nearest}.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            asked = ChatFields.model_validate({"messages": messages, **fields}).chat_request()
        except ValidationError as error:
            raise refusal(error) from None
        [prepared] = prepare(asked, self._loaded)
        if (length := len(prepared.request.prompt)) >= (context := self._loaded.engine.info.context):
            raise too_long(length, context - 1)  # now, and not after hours of other prompts
        return prepared

    def _run(self, work: Sequence[PreparedChoice]) -> Generator[tuple[int, StreamEvent]]:
        """Each request's events, with its index. Another is submitted whenever one ends."""
        inbox: SimpleQueue[tuple[int, Event]] = SimpleQueue()
        waiting = enumerate(work)
        running: dict[int, tuple[AcceptedRequest, _EventWriter]] = {}

        def tell(index: int, event: Event) -> None:
            inbox.put((index, event))

        def submit(count: int) -> None:
            for index, prepared in islice(waiting, count):
                writer = _EventWriter(ChoiceState(index, prepared, self._loaded.tokenizer))
                running[index] = (
                    self._loaded.engine.submit(replace(prepared.request, group=inbox), partial(tell, index)),
                    writer,
                )

        try:
            submit(MAX_IN_FLIGHT)
            while running:
                index, event = inbox.get()
                if index in running and isinstance(event, Failed):
                    raise error_of(event, self._loaded.engine)
                if index in running and isinstance(event, Tokens):
                    job, writer = running[index]
                    yield from ((index, each) for each in writer.events(writer.choice.updates(event)))
                    if writer.choice.parser.ending:
                        job.cancel()  # a stop string ends a reply without the engine's knowing
                        del running[index]
                        submit(1)
        finally:
            for job, _ in running.values():
                job.cancel()


def _text_of(event: StreamEvent) -> Iterator[str]:
    if event.type == "text":
        yield event.text
    elif event.type == "tool_call":
        raise CloverError("The reply calls a tool, which a stream of text cannot hold; use events.")


def load(
    model: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] | None = None,
    decode: Mode = "auto",
    context: int | None = None,
    dtype: Precision = "auto",
    kernels: BackendName = "auto",
    kv_bits: Literal[8, 4] | None = None,
    controls: ControlsName | None = None,
    chat_template_file: str | os.PathLike[str] | None = None,
) -> Model:
    """Download if need be, load and warm up. The arguments are the flags of `clover-serve serve`."""
    for name, value, allowed in [
        ("decode", decode, get_args(Mode)),
        ("dtype", dtype, get_args(Precision)),
        ("kernels", kernels, get_args(BackendName)),
        ("kv_bits", kv_bits, (8, 4, None)),
        ("controls", controls, (*get_args(ControlsName), None)),
    ]:
        if value not in allowed:
            raise CloverError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    found = resolve(os.fspath(model), None if drafter is None else os.fspath(drafter))
    options = EngineOptions(
        found.model,
        found.drafter,
        decode,
        kernels,
        dtype,
        context,
        kv_bits=kv_bits,
        controls=controls,
        keep_mtp=found.drafter_by_shape,
        chat_template=as_path(os.fspath(chat_template_file)) if chat_template_file else None,
    )
    return Model(ModelManager(load_model(found.name, options)))
