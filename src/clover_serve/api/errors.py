"""Failures as HTTP replies, in OpenAI's shape."""

import logging

import fastapi
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clover_serve.api.exchange import json_response
from clover_serve.api.generation import GenerationError
from clover_serve.chat.conversation import JsonObject
from clover_serve.errors import RequestError, UnavailableError

log = logging.getLogger(__name__)


def error_json(status: int, message: str, param: str | None = None, code: str | None = None) -> JsonObject:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(path: str, status: int, message: str, code: str | None = None) -> fastapi.Response:
    """A refusal in the shape of the protocol that `path` belongs to."""
    return json_response(error_json(status, message, None, code), status)


def add_error_handlers(app: fastapi.FastAPI) -> None:
    expected = (
        RequestError,
        ValidationError,
        UnavailableError,
        GenerationError,
        HTTPException,
        ClientDisconnect,
    )
    # A handler for Exception only shapes the reply: the traceback still reaches the log.
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(http: fastapi.Request, error: Exception) -> fastapi.Response:
    status, message = 400, str(error)
    param = code = None
    headers: dict[str, str] = {}
    match error:
        case RequestError():
            param, code = error.param, error.code
        case ValidationError():
            param, message = _first_fault(error)
        case ClientDisconnect():
            message = "The connection closed before the body was complete."
        case HTTPException():
            status, message, headers = error.status_code, error.detail, dict(error.headers or {})
            code = "invalid_api_key" if status == 401 else None
        case UnavailableError():
            status = 503
        case GenerationError():
            return json_response(error_json(500, message), 500)  # the generation has logged its own line
        case _:
            status, message = 500, "The server failed; its log has the details."
    # The message stays out of the log, since it may quote the request.
    log.info(
        "%s refused: %s", ascii(http.scope["path"][:200])[1:-1], f"{status} {code or param or ''}".strip()
    )
    return json_response(error_json(status, message, param, code), status, **headers)


def _first_fault(error: ValidationError) -> tuple[str, str]:
    fault = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return param, f"{param}: {reason.removeprefix('Value error, ')}."
