"""The course of a generating request over HTTP, which is the same in every protocol."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import fastapi
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES, load_json
from clover_serve.chat.parser import OutputParser
from clover_serve.core import Request
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.manager import Lease, ModelManager
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest, prepare
from clover_serve.util.errors import CloverError, RequestError

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

# ASCII output, because some clients also break lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Translation(ABC):
    """One request in one protocol. The constructor reads the body, and the methods write the reply."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"  # of a stream

    request: GenerationRequest
    stream: bool
    idle_seconds: float | None = None  # how long the model should stay in memory afterwards

    @abstractmethod
    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        """Raises RequestError, or pydantic's ValidationError, for a body that cannot be served.

        The model may be asleep. On a server that switches models, the body is read again once it is awake.
        """

    @abstractmethod
    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject | list[JsonObject]:
        """The reply to a request that is not streamed."""

    def waiting(self) -> str:
        """What keeps a stream alive while its model loads, before the opening."""
        return ": loading\n\n"

    @abstractmethod
    def opening(self, generation: Generation) -> str:
        """The server-sent events that start a stream."""

    @abstractmethod
    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        """The events of an update, if it has any. Those of the last update close the stream."""

    @abstractmethod
    def keep_alive(self, generation: Generation) -> str:
        """An event that adds nothing. A comment would not do, since some agents time out in spite of those."""

    @abstractmethod
    def failure(self, error: CloverError) -> str:
        """The events that close a stream after the engine has failed, or a refusal that came too late for a status."""


Translator = Callable[[JsonObject, LoadedModel], Translation]


def json_response(body: JsonObject | list[JsonObject], status: int = 200, **headers: str) -> fastapi.Response:
    return fastapi.Response(to_json(body), status, headers, media_type="application/json")


async def read_json(http: fastapi.Request) -> JsonObject:
    return await run_in_threadpool(_parse, await _read_body(http))


async def answer(
    http: fastapi.Request, manager: ModelManager, protocol: Translator, body: JsonObject | None = None
) -> fastapi.Response:
    """Answer a generating request. `body` is given if the caller has read it."""
    loaded = manager.ready()
    fields = await read_json(http) if body is None else body
    translation = await run_in_threadpool(protocol, fields, loaded)
    name = await _find(manager, fields.get("model"))
    return _Answer(manager, name, translation, partial(protocol, fields) if manager.switch_models else None)


async def wake(manager: ModelManager, name: str | None, idle_seconds: float | None) -> LoadedModel:
    """Load a model as a request for it would, and generate nothing."""
    lease = manager.lease(await _find(manager, name), idle_seconds)
    try:
        return await asyncio.wrap_future(lease.model)
    finally:
        manager.release(lease)


async def compute(
    http: fastapi.Request, manager: ModelManager, function: Callable[[JsonObject, LoadedModel], JsonObject]
) -> fastapi.Response:
    """Answer a request that needs the tokenizer, and not the engine. It wakes no model."""
    loaded = manager.ready()
    raw = await _read_body(http)
    return await run_in_threadpool(lambda: json_response(function(_parse(raw), loaded)))


async def _find(manager: ModelManager, name: object) -> str | None:
    return (
        await run_in_threadpool(manager.find, name)
        if manager.switch_models and isinstance(name, str)
        else None
    )


class _Answer(fastapi.Response):
    """A generation as an HTTP response. It watches the connection, since a write would notice a hang-up late.

    A refusal is raised before the first byte, so that it has a status of its own. The exception is a stream that
    has waited so long for its model that it has had to begin.
    """

    def __init__(
        self,
        manager: ModelManager,
        name: str | None,
        translation: Translation,
        retranslate: Callable[[LoadedModel], Translation] | None,  # if the model may be swapped first
    ) -> None:
        super().__init__()
        self._manager = manager
        self._name = name
        self._translation = translation
        self._retranslate = retranslate
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            lease = self._manager.lease(self._name, self._translation.idle_seconds)
            stack.callback(self._manager.release, lease)
            hang_up = asyncio.create_task(_hang_up(receive))
            stack.callback(hang_up.cancel)
            try:
                if not (loaded := await self._wait_for_model(lease, hang_up, send)):
                    return
                generation = Generation(loaded, await run_in_threadpool(self._prepare, loaded))
                stack.callback(self._record, generation, scope["path"])
                self._manager.in_flight.append(so_far := partial(generation.record, scope["path"]))
                stack.callback(self._manager.in_flight.remove, so_far)
                hang_up.add_done_callback(lambda task: None if task.cancelled() else generation.abandon())
                if self._translation.stream:
                    await self._stream(generation, send)
                elif whole := await self._whole(generation):
                    await whole(scope, receive, send)
            except CloverError as error:
                if not self._begun:
                    raise
                await self._write(send, self._translation.failure(error), more=False)

    async def _wait_for_model(
        self, lease: Lease, hang_up: asyncio.Task[None], send: Send
    ) -> LoadedModel | None:
        """None if the client has left."""
        if lease.model.done():
            return lease.model.result()
        granted = asyncio.wrap_future(lease.model)
        either: list[asyncio.Future[Any]] = [granted, hang_up]
        seconds = self._manager.keep_alive_seconds if self._translation.stream else None
        while not (await asyncio.wait(either, timeout=seconds, return_when="FIRST_COMPLETED"))[0]:
            await self._write(send, self._translation.waiting())
        return granted.result() if granted.done() else None

    def _prepare(self, loaded: LoadedModel) -> list[tuple[Request, OutputParser]]:
        if self._retranslate:
            self._translation = self._retranslate(loaded)
            self._retranslate = None  # it holds the body, which may be large
        return prepare(self._translation.request, loaded)

    def _record(self, generation: Generation, route: str) -> None:
        record = generation.close(route)
        for observer in self._manager.observers:
            observer(record)

    async def _whole(self, generation: Generation) -> fastapi.Response | None:
        updates: list[ReplyUpdate] = []
        while generation.unfinished and not generation.abandoned:
            updates += await generation.next_updates()
        if generation.unfinished:
            return None
        return await run_in_threadpool(lambda: json_response(self._translation.whole(updates, generation)))

    async def _stream(self, generation: Generation, send: Send) -> None:
        translation = self._translation
        text, due = translation.opening(generation), 0.0
        while generation.unfinished and not generation.abandoned:
            if text or time.monotonic() >= due:
                await self._write(send, text or translation.keep_alive(generation))
                due = time.monotonic() + self._manager.keep_alive_seconds
            updates = await generation.next_updates(due - time.monotonic())
            text = "".join(translation.events(update, generation) for update in updates)
        await self._write(send, text, more=False)

    async def _write(self, send: Send, text: str, *, more: bool = True) -> None:
        if not self._begun:
            self._begun = True
            headers = [(b"content-type", self._translation.media_type.encode()), *_STREAM_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_body(http: fastapi.Request) -> bytearray:
    too_large = f"The body is over {MAX_BODY_BYTES // 2**20} MiB; send less."
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise fastapi.HTTPException(413, too_large)
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise fastapi.HTTPException(413, too_large)
    return body


def _parse(raw: bytearray) -> JsonObject:
    """The body's object. It empties `raw`, which may be large."""
    try:
        body = load_json(raw)
    except ValueError as error:
        raise RequestError(f"The body {error}.") from error
    raw.clear()
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return body
