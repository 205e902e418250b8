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


class BodyReader:
    """Reads one server's bodies. One takes several times its size until it is tokens, so large ones take turns."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def read(self, http: fastapi.Request, kind: type[Body], held: ExitStack) -> Body:
        """The validated body. Close `held` once it is no longer needed."""
        too_large = f"The body is over {MAX_BODY_BYTES // 2**20} MiB; send less."
        declared = http.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise fastapi.HTTPException(413, too_large)
        raw = bytearray()
        async for part in http.stream():
            if len(raw) <= LARGE_BODY_BYTES < len(raw) + len(part):
                await self._turn.acquire()
                held.callback(self._turn.release)
            raw += part
            if len(raw) > MAX_BODY_BYTES:
                raise fastapi.HTTPException(413, too_large)
        return await run_in_threadpool(_validated, raw, kind)


def _validated(raw: bytearray, kind: type[Body]) -> Body:
    try:
        sent = load_json(raw)
    except ValueError as error:
        raise RequestError(f"The body {error}.") from error
    raw.clear()
    if not isinstance(sent, dict):
        raise RequestError("The body must be a JSON object.")
    return kind.model_validate(sent)
