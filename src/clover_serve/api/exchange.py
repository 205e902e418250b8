"""The course of a generating request over HTTP, which is the same in every protocol."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

import fastapi
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from clover_serve.api.generation import Generation, GenerationError, Step
from clover_serve.api.service import Order, Served, Service
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.reply import Reply
from clover_serve.core import Request
from clover_serve.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

# ASCII output, because some clients also break lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Translation(ABC):
    """One request in one protocol. The constructor reads the body, and the methods write the reply."""

    order: Order
    stream: bool

    @abstractmethod
    def __init__(self, body: JsonObject, served: Served) -> None:
        """Raises RequestError, or pydantic's ValidationError, for a body that cannot be served."""

    @abstractmethod
    def whole(self, steps: Sequence[Step], generation: Generation) -> JsonObject:
        """The reply to a request that is not streamed."""

    @abstractmethod
    def opening(self) -> str:
        """The server-sent events that start a stream."""

    @abstractmethod
    def events(self, step: Step, generation: Generation) -> str:
        """At least one event, even for an empty step. Those of the last step close the stream."""

    @abstractmethod
    def failure(self, message: str) -> str:
        """The events that close a stream after the engine has failed."""


def json_response(body: JsonObject, status: int = 200, **headers: str) -> fastapi.Response:
    return fastapi.Response(to_json(body), status, headers, media_type="application/json")


async def answer(http: fastapi.Request, service: Service, protocol: type[Translation]) -> fastapi.Response:
    """Any refusal is raised here, before the first byte of a stream, so that it has a status of its own."""
    served = service.ready()
    raw = await _read_body(http)

    def prepare() -> tuple[Translation, Request, Reply]:
        translation = protocol(_parse(raw), served)
        return translation, *served.prepare(translation.order)

    translation, request, reply = await run_in_threadpool(prepare)
    return _Answer(translation, Generation(served, request, reply), service)


class _Answer(fastapi.Response):
    """Sends a generation, and watches the connection meanwhile: a write alone would notice a hang-up late."""

    def __init__(self, translation: Translation, generation: Generation, service: Service) -> None:
        super().__init__()
        self._translation = translation
        self._generation = generation
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._translation.stream:
                await self._stream(send)
                return
            steps = [step async for step in generation.steps()]
            if steps and steps[-1].ending:
                await json_response(self._translation.whole(steps, generation))(scope, receive, send)
        finally:
            watcher.cancel()
            record = generation.close(scope["path"])
            for observer in self._service.observers:
                observer(record)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.abandon()

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._translation.opening())
        try:
            async for step in self._generation.steps(self._service.keep_alive_seconds):
                await write(self._translation.events(step, self._generation))
        except GenerationError as error:
            await write(self._translation.failure(str(error)))
        await write("", more=False)


async def _read_body(http: fastapi.Request) -> bytearray:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise fastapi.HTTPException(413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB; send less.")
    return body


def _parse(raw: bytearray) -> JsonObject:
    try:
        body: Any = json.loads(raw, parse_constant=_refuse_constant)
    except RecursionError as error:
        raise RequestError("The body is nested too deeply; flatten it.") from error
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
