"""The course of a generating request over HTTP, which is the same in every protocol."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import fastapi
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES, load_json
from clover_serve.chat.parser import OutputParser
from clover_serve.core import Request
from clover_serve.frontend.generation import Generation, GenerationError, ReplyUpdate
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest, prepare
from clover_serve.util.errors import RequestError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

# ASCII output, because some clients also break lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Translation(ABC):
    """One request in one protocol. The constructor reads the body, and the methods write the reply."""

    request: GenerationRequest
    stream: bool

    @abstractmethod
    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        """Raises RequestError, or pydantic's ValidationError, for a body that cannot be served."""

    @abstractmethod
    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        """The reply to a request that is not streamed."""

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
    def failure(self, message: str) -> str:
        """The events that close a stream after the engine has failed."""


def json_response(body: JsonObject, status: int = 200, **headers: str) -> fastapi.Response:
    return fastapi.Response(to_json(body), status, headers, media_type="application/json")


async def answer(
    http: fastapi.Request, manager: ModelManager, protocol: type[Translation]
) -> fastapi.Response:
    """Any refusal is raised here, before the first byte of a stream, so that it has a status of its own."""
    loaded = manager.ready()
    raw = await _read_body(http)

    def translate() -> tuple[Translation, list[tuple[Request, OutputParser]]]:
        translation = protocol(_parse(raw), loaded)
        return translation, prepare(translation.request, loaded)

    translation, work = await run_in_threadpool(translate)
    return _Answer(translation, Generation(loaded, work), manager)


async def compute(
    http: fastapi.Request, manager: ModelManager, function: Callable[[JsonObject, LoadedModel], JsonObject]
) -> fastapi.Response:
    """Answer a request that needs the tokenizer, and not the engine."""
    loaded = manager.ready()
    raw = await _read_body(http)
    return await run_in_threadpool(lambda: json_response(function(_parse(raw), loaded)))


class _Answer(fastapi.Response):
    """A generation as an HTTP response. It watches the connection, since a write would notice a hang-up late."""

    def __init__(self, translation: Translation, generation: Generation, manager: ModelManager) -> None:
        super().__init__()
        self._translation = translation
        self._generation = generation
        self._manager = manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._translation.stream:
                await self._stream(send)
                return
            updates: list[ReplyUpdate] = []
            while generation.unfinished and not generation.abandoned:
                updates += await generation.next_updates()
            if not generation.unfinished:
                whole = await run_in_threadpool(
                    lambda: json_response(self._translation.whole(updates, generation))
                )
                await whole(scope, receive, send)
        finally:
            watcher.cancel()
            record = generation.close(scope["path"])
            for observer in self._manager.observers:
                observer(record)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.abandon()

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        translation, generation = self._translation, self._generation
        text, due = translation.opening(generation), 0.0
        try:
            while generation.unfinished and not generation.abandoned:
                if text or time.monotonic() >= due:
                    await write(text or translation.keep_alive(generation))
                    due = time.monotonic() + self._manager.keep_alive_seconds
                updates = await generation.next_updates(due - time.monotonic())
                text = "".join(translation.events(update, generation) for update in updates)
        except GenerationError as error:
            text = translation.failure(str(error))
        await write(text, more=False)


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
