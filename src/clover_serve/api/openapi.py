"""What the OpenAPI document says of a route. A body's fields come from the class that reads it."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from clover_serve.api.bodies import BodyReader
from clover_serve.api.errors import is_ollama
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES

Handler = Callable[[Request], Awaitable[Response]]
BodyHandler = Callable[[Any, ExitStack], Awaitable[Response]]
"""Takes a validated body, and what that holds: see `BodyReader.read`."""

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
    handle: Handler | BodyHandler  # the latter if it has a body
    summary: str
    description: str
    body: type[BaseModel] | None = None
    example: JsonObject | None = None  # a body that works as it is on the demo
    streams: bool = False
    # Each with a description and an example.
    in_path: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    query: type[BaseModel] | None = None


def add_routes(
    router: APIRouter, tag: str, routes: Sequence[Route], reader: BodyReader, prefix: str = ""
) -> None:
    """Routes that start with `prefix` also answer without it."""
    for route in routes:
        name = "_".join(re.findall(r"(?<!:)\b\w+", route.path.removeprefix("/v1")))
        endpoint = _endpoint(route, reader)
        if prefix and route.path.startswith(prefix):
            add_unlisted(router, route.path.removeprefix(prefix), endpoint, route.method)
        router.add_api_route(
            route.path,
            endpoint,
            methods=[route.method],
            tags=[tag],
            summary=route.summary,
            description=route.description,
            operation_id=name if route.body else f"{route.method.lower()}_{name}",
            responses=_responses(route),
            openapi_extra=_inputs(route),
        )


def add_unlisted(router: APIRouter, path: str, handle: Handler, *methods: str) -> None:
    router.add_api_route(path, handle, methods=list(methods), include_in_schema=False)


def _endpoint(route: Route, reader: BodyReader) -> Handler:
    """FastAPI must parse nothing itself, since it would know none of our limits."""
    handle: Callable[..., Awaitable[Response]] = route.handle

    async def endpoint(http: Request) -> Response:
        if route.body is None:
            return await handle(http)
        with ExitStack() as held:
            return await handle(await reader.read(http, route.body, held), held)

    return endpoint


def _responses(route: Route) -> dict[int | str, JsonObject]:
    """A reply's fields are its protocol's, which that protocol's own reference describes."""
    content: JsonObject = {"application/json": {"schema": {}}}
    if route.streams:
        stream = {"schema": {"description": "The protocol's events, if `stream` is true."}}
        content["application/x-ndjson" if is_ollama(route.path) else "text/event-stream"] = stream
    refusal = {"application/json": {"schema": {"type": "object", "required": ["error"]}}}
    statuses = _REFUSALS if route.body else _WITHOUT_A_BODY
    return {
        200: {"description": "The reply, as the protocol defines it.", "content": content},
        **{status: {"description": _REFUSALS[status], "content": refusal} for status in statuses},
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
    schema = body.model_json_schema(by_alias=False)
    definitions = schema.pop("$defs", {})

    def inlined(value: Any, within: tuple[str, ...] = ()) -> Any:
        if isinstance(value, list):
            return [inlined(item, within) for item in value]
        if not isinstance(value, dict):
            return value
        if name := value.get("$ref", "").rpartition("/")[2]:
            # A part of a message may hold parts.
            value, within = (
                ({"type": "object"} if name in within else definitions[name]) | value,
                (*within, name),
            )
        return {key.rstrip("_"): inlined(item, within) for key, item in value.items() if key != "$ref"}

    return {**inlined(schema), "description": "Unknown fields are ignored, and null means absent."}
