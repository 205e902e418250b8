"""What the OpenAPI document says of a route. FastAPI parses no bodies here, so it has to be told."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from clover_serve.api.errors import is_anthropic, is_ollama
from clover_serve.api.protocols.anthropic.replies import AnthropicError
from clover_serve.api.protocols.ollama.replies import OllamaError
from clover_serve.api.protocols.openai.replies import OpenAIError
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES

Handler = Callable[[Request], Awaitable[Response]]

_REFUSALS = {
    400: "The request cannot be served as it stands.",
    401: "The API key is missing or wrong.",
    403: "The Host or Origin is not allowed.",
    404: "What the request names is not stored.",
    413: f"The body is over {MAX_BODY_BYTES // 2**20} MiB.",
    429: "The queue is full. Retry-After says when to try again.",
    500: "The engine failed the request.",
    503: "The model is loading, or the engine has stopped.",
}
_WITHOUT_A_BODY = (400, 401, 403, 404, 503)


@dataclass(frozen=True)
class Route:
    """A route's handler, and its entry in the document."""

    method: str
    path: str
    handle: Handler
    summary: str
    description: str
    reply: Any  # the type of a whole reply
    body: type[BaseModel] | None = None
    example: JsonObject | None = None  # a body that works as it is on the demo
    streams: bool = False
    in_path: Mapping[str, tuple[str, str]] = field(
        default_factory=dict
    )  # each with a description and an example
    query: type[BaseModel] | None = None


def add_routes(router: APIRouter, tag: str, routes: Sequence[Route]) -> None:
    for route in routes:
        name = "_".join(re.findall(r"(?<!:)\b\w+", route.path.removeprefix("/v1")))
        router.add_api_route(
            route.path,
            _endpoint(route.handle),
            methods=[route.method],
            tags=[tag],
            summary=route.summary,
            description=route.description,
            operation_id=name if route.body else f"{route.method.lower()}_{name}",
            responses=_responses(route),
            openapi_extra=_inputs(route),
        )


def add_unlisted(router: APIRouter, path: str, handle: Handler, *methods: str) -> None:
    router.add_api_route(path, _endpoint(handle), methods=list(methods), include_in_schema=False)


def _endpoint(handle: Handler) -> Handler:
    """FastAPI would read the handler's own signature. It must parse nothing, since that happens within our limits."""

    async def endpoint(http: Request) -> Response:
        return await handle(http)

    return endpoint


def _responses(route: Route) -> dict[int | str, JsonObject]:
    ollama = is_ollama(route.path)
    error = OllamaError if ollama else AnthropicError if is_anthropic(route.path) else OpenAIError
    success: JsonObject = {"model": route.reply}
    if route.streams:
        stream = {"schema": {"description": "The protocol's events, if `stream` is true."}}
        success["content"] = {"application/x-ndjson" if ollama else "text/event-stream": stream}
    statuses = _REFUSALS if route.body else _WITHOUT_A_BODY
    return {
        200: success,
        **{status: {"description": _REFUSALS[status], "model": error} for status in statuses},
    }


def _inputs(route: Route) -> JsonObject:
    if route.body:
        content = {"application/json": {"schema": _request_schema(route.body), "example": route.example}}
        return {"requestBody": {"required": True, "content": content}}
    parameters: list[JsonObject] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string"},
            "description": about,
            "example": value,
        }
        for name, (about, value) in route.in_path.items()
    ]
    for name, schema in (route.query.model_json_schema()["properties"] if route.query else {}).items():
        parameters.append(
            {"name": name, "in": "query", "schema": schema, "description": schema["description"]}
        )
    return {"parameters": parameters} if parameters else {}


@cache
def _request_schema(body: type[BaseModel]) -> JsonObject:
    """The body's schema with its definitions written out, because a route cannot add to the document's own."""
    schema = body.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if isinstance(value, list):
            return [inlined(item) for item in value]
        if not isinstance(value, dict):
            return value
        target = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else {}
        return {key: inlined(item) for key, item in (target | value).items() if key != "$ref"}

    return {**inlined(schema), "description": "Unknown fields are ignored, and null means absent."}
