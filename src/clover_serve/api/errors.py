"""Failures as HTTP replies, each in the shape of its protocol."""

import logging
from typing import NamedTuple

import fastapi
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clover_serve.api.exchange import json_response
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import GenerationError
from clover_serve.frontend.inputs.base import refusal
from clover_serve.frontend.manager import UnknownModelError
from clover_serve.util.errors import BusyError, CloverError, RequestError, UnavailableError

log = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def is_ollama(path: str) -> bool:
    return path.startswith("/api/")


def ollama_error(message: str) -> JsonObject:
    return {"error": message}


def openai_error(status: int, message: str, param: str | None = None, code: str | None = None) -> JsonObject:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(status: int, message: str) -> JsonObject:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(
    path: str, status: int, message: str, code: str | None = None, *, param: str | None = None
) -> fastapi.Response:
    """A refusal in the shape of the protocol that `path` belongs to."""
    if is_ollama(path):
        return json_response(ollama_error(message), status)
    error = (
        anthropic_error(status, message) if is_anthropic(path) else openai_error(status, message, param, code)
    )
    return json_response(error, status)


def add_error_handlers(app: fastapi.FastAPI) -> None:
    expected = (
        RequestError,
        ValidationError,
        UnavailableError,
        UnknownModelError,
        BusyError,
        GenerationError,
        HTTPException,
        ClientDisconnect,
    )
    # A handler for Exception only shapes the reply: the traceback still reaches the log.
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _respond)


class Failure(NamedTuple):
    """An error as a client is told it, in a refusal or in a stream that has begun."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None


def failure_of(error: Exception) -> Failure:
    match error:
        case RequestError():
            return Failure(400, str(error), error.param, error.code)
        case ValidationError():
            return failure_of(refusal(error))
        case ClientDisconnect():
            return Failure(400, "The connection closed before the body was complete.")
        case HTTPException():
            code = "invalid_api_key" if error.status_code == 401 else None
            return Failure(error.status_code, error.detail, code=code)
        case UnavailableError():
            return Failure(503, str(error))
        case UnknownModelError():
            return Failure(404, str(error), "model", "model_not_found")
        case BusyError():
            return Failure(429, str(error), code="rate_limit_exceeded")
        case CloverError():
            return Failure(500, str(error))
    return Failure(500, "The server failed; its log has the details.")


async def _respond(http: fastapi.Request, error: Exception) -> fastapi.Response:
    path, (status, message, param, code) = http.scope["path"], failure_of(error)
    if not isinstance(error, GenerationError):  # a generation logs its own line
        # The message stays out of the log, since it may quote the request.
        log.info("%s refused: %s", ascii(path[:200])[1:-1], f"{status} {code or param or ''}".strip())
    response = error_response(path, status, message, code, param=param)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    elif isinstance(error, BusyError):
        response.headers["retry-after"] = str(error.retry_after)
    return response
