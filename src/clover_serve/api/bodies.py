"""Reads requests' bodies, within a limit on each and on all that are in memory together."""

import asyncio
from contextlib import ExitStack
from typing import TypeVar

import fastapi
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from clover_serve.chat.limits import MAX_BODY_BYTES, load_json
from clover_serve.util.errors import RequestError

Body = TypeVar("Body", bound=BaseModel)

LARGE_BODY_BYTES = 2**20
HELD_BYTES = MAX_BODY_BYTES + 8 * 2**20


class BodyReader:
    """Reads one server's bodies. One takes several times its size until it is tokens, so large ones wait for room."""

    def __init__(self) -> None:
        self._free = HELD_BYTES
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def read(self, http: fastapi.Request, kind: type[Body], held: ExitStack) -> Body:
        """The validated body. Close `held` once it is no longer needed."""
        too_large = f"The body is over {MAX_BODY_BYTES // 2**20} MiB; send less."
        declared = http.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise fastapi.HTTPException(413, too_large)
        raw = bytearray()
        async for part in http.stream():
            if len(raw) <= LARGE_BODY_BYTES < len(raw) + len(part):
                await self._reserve(int(declared) if declared.isdecimal() else MAX_BODY_BYTES, held)
            raw += part
            if len(raw) > MAX_BODY_BYTES:
                raise fastapi.HTTPException(413, too_large)
        return await run_in_threadpool(_validated, raw, kind)

    async def _reserve(self, size: int, held: ExitStack) -> None:
        async with self._turn:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size
        held.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._free += size
        self._freed.set()


def _validated(raw: bytearray, kind: type[Body]) -> Body:
    try:
        sent = load_json(raw)
    except ValueError as error:
        raise RequestError(f"The body {error}.") from error
    raw.clear()
    if not isinstance(sent, dict):
        raise RequestError("The body must be a JSON object.")
    return kind.model_validate(sent)
