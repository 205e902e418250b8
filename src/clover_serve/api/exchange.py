"""The course of a request for a model over HTTP, which is the same in every protocol."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import fastapi
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.manager import Lease, ModelManager
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest, PreparedChoice, prepare
from clover_serve.util.errors import CloverError

Body = TypeVar("Body", bound=RequestBody)

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

# ASCII output, because some clients also break lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Translation(ABC, Generic[Body]):
    """One request in one protocol: what its body asks for, and how its reply is written.

    It keeps none of the prompt, which may be large.
    """

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"  # of a stream
    generates = True  # if not, the request only loads or unloads the model

    def __init__(self, body: Body) -> None:
        self.stream = body.stream
        self.model = ""  # the name of the one that answers

    @abstractmethod
    def request(self, body: Body, loaded: LoadedModel) -> GenerationRequest:
        """Raises RequestError for a body that this model cannot serve."""

    @abstractmethod
    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject | list[JsonObject]:
        """The reply to a request that is not streamed."""

    def without_generation(self) -> JsonObject:
        """The reply to a request that does not generate."""
        return {}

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


def json_response(body: JsonObject | list[JsonObject], status: int = 200, **headers: str) -> fastapi.Response:
    return fastapi.Response(to_json(body), status, headers, media_type="application/json")


async def answer(
    body: Body, held: ExitStack, manager: ModelManager, protocol: Callable[[Body], Translation[Body]]
) -> fastapi.Response:
    """Answer a generating request. `held` is what the body holds, until it has become a prompt."""
    translation, idle_seconds = await run_in_threadpool(protocol, body), body.idle_seconds
    name = await run_in_threadpool(
        manager.find, body.model, unloading=not translation.generates and idle_seconds == 0
    )
    translation.model = name or manager.ready().name
    if idle_seconds == 0 and body.model and name != translation.model:
        idle_seconds = None  # it is another server's model that the client wants unloaded
    if translation.generates:
        return _Answer(manager, partial(manager.lease, name, idle_seconds), translation, body, held.pop_all())
    if idle_seconds == 0:
        manager.sleep(name)
    elif body.idle_seconds == 0:
        translation.model = body.model
    else:
        held.callback(manager.release, lease := manager.lease(name, idle_seconds))
        translation.model = (await asyncio.wrap_future(lease.model)).name
    return json_response(translation.without_generation())


class _Answer(fastapi.Response):
    """A generation as an HTTP response. It watches the connection, since a write would notice a hang-up late.

    A refusal is raised before the first byte, so that it has a status of its own. The exception is a stream that
    has waited so long for its model that it has had to begin.
    """

    def __init__(
        self,
        manager: ModelManager,
        lease: Callable[[], Lease],
        translation: Translation[Body],
        body: Body,
        held: ExitStack,
    ) -> None:
        super().__init__()
        self._manager = manager
        self._lease = lease
        self._translation = translation
        self._request, self._held = partial(translation.request, body), held
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held, ExitStack() as stack:
            stack.callback(self._manager.release, lease := self._lease())
            hang_up = asyncio.create_task(_hang_up(receive))
            stack.callback(hang_up.cancel)
            try:
                if not (loaded := await self._wait_for_model(lease, hang_up, send)):
                    return
                generation = Generation(loaded, await run_in_threadpool(self._prepare, loaded))
                self._held.close()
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

    def _prepare(self, loaded: LoadedModel) -> list[PreparedChoice]:
        self._translation.model = loaded.name
        request = self._request(loaded)
        del self._request  # it holds the body
        return prepare(request, loaded)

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
