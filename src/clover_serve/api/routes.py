"""The routes of the protocols, and what the OpenAPI document says of each."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from clover_serve.api.errors import is_anthropic
from clover_serve.api.exchange import Translation, answer, compute, json_response
from clover_serve.api.protocols.anthropic import replies as anthropic
from clover_serve.api.protocols.anthropic.body import CountBody, MessagesBody
from clover_serve.api.protocols.anthropic.messages import MessagesTranslation, count_tokens
from clover_serve.api.protocols.openai import replies as openai
from clover_serve.api.protocols.openai.chat import ChatBody, ChatTranslation
from clover_serve.api.protocols.openai.completions import CompletionBody, CompletionTranslation
from clover_serve.api.protocols.openai.items import ResponsesBody
from clover_serve.api.protocols.openai.responses import ResponsesTranslation
from clover_serve.api.protocols.tokens import (
    DetokenizeBody,
    Detokenized,
    TokenizeBody,
    Tokenized,
    detokenize,
    tokenize,
)
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel

Shape = type[BaseModel]

_GENERATING: list[tuple[str, str, Shape, Shape, type[Translation]]] = [
    ("/v1/chat/completions", "OpenAI Chat Completions", ChatBody, openai.ChatCompletion, ChatTranslation),
    ("/v1/completions", "OpenAI Completions", CompletionBody, openai.Completion, CompletionTranslation),
    ("/v1/responses", "OpenAI Responses", ResponsesBody, openai.Response, ResponsesTranslation),
    ("/v1/messages", "Anthropic Messages", MessagesBody, anthropic.Message, MessagesTranslation),
]
_COMPUTING: list[tuple[str, str, Shape, Shape, Callable[[JsonObject, LoadedModel], JsonObject]]] = [
    ("/v1/messages/count_tokens", "Count a Messages prompt", CountBody, anthropic.TokenCount, count_tokens),
    ("/tokenize", "Text or messages to tokens", TokenizeBody, Tokenized, tokenize),
    ("/detokenize", "Tokens to text", DetokenizeBody, Detokenized, detokenize),
]
_REFUSALS = {
    400: "The request cannot be served as it stands.",
    401: "The API key is missing or wrong.",
    403: "The Host or Origin is not allowed.",
    413: f"The body is over {MAX_BODY_BYTES // 2**20} MiB.",
    429: "The queue is full. Retry-After says when to try again.",
    500: "The engine failed the request.",
    503: "The model is loading, or the engine has stopped.",
}
_STREAM = {"text/event-stream": {"schema": {"description": "The protocol's events, if `stream` is true."}}}


def protocol_routes(manager: ModelManager) -> APIRouter:
    router = APIRouter()

    def post(
        path: str,
        summary: str,
        body: Shape,
        reply: JsonObject,
        handle: Callable[[Request], Awaitable[Response]],
    ) -> None:
        # FastAPI is not given the body to parse, since that has to happen within our limits.
        async def endpoint(http: Request) -> Response:
            return await handle(http)

        described = {"required": True, "content": {"application/json": {"schema": _request_schema(body)}}}
        router.post(
            path,
            summary=summary,
            operation_id=path.removeprefix("/v1").strip("/").replace("/", "_"),
            responses={200: reply, **_refusals(path, *_REFUSALS)},
            openapi_extra={"requestBody": described},
        )(endpoint)

    for path, summary, body, reply, protocol in _GENERATING:
        handle = partial(answer, manager=manager, protocol=protocol)
        post(path, summary, body, {"model": reply, "content": _STREAM}, handle)
    for path, summary, body, reply, function in _COMPUTING:
        post(path, summary, body, {"model": reply}, partial(compute, manager=manager, function=function))

    refusals = _refusals("/v1/models", 401, 403, 503)

    @router.get(
        "/v1/models", summary="List the one model", responses={200: {"model": openai.Models}, **refusals}
    )
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_json(manager.ready())]})

    @router.get(
        "/v1/models/{name:path}",
        summary="Describe the model, under any name",
        responses={200: {"model": openai.Model}, **refusals},
        openapi_extra={
            "parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        },
    )
    async def model() -> Response:
        return json_response(_model_json(manager.ready()))

    return router


def _refusals(path: str, *statuses: int) -> dict[int | str, JsonObject]:
    shape = anthropic.AnthropicError if is_anthropic(path) else openai.OpenAIError
    return {status: {"description": _REFUSALS[status], "model": shape} for status in statuses}


@cache
def _request_schema(body: Shape) -> JsonObject:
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


def _model_json(loaded: LoadedModel) -> JsonObject:
    context = loaded.engine.info.context
    return {
        "id": loaded.name,
        "object": "model",
        "created": loaded.created,
        "owned_by": "clover-serve",
        "context_length": context,
        "max_model_len": context,
    }
