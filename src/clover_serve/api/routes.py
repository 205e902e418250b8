"""The routes of the protocols."""

from fastapi import APIRouter, Request, Response

from clover_serve.api.exchange import answer, json_response
from clover_serve.api.openai.chat import ChatCompletion
from clover_serve.api.openai.completions import Completion
from clover_serve.api.service import Served, Service
from clover_serve.chat.conversation import JsonObject


def protocol_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, service, ChatCompletion)

    @router.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, service, Completion)

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_json(service.ready())]})

    @router.get("/v1/models/{name:path}")
    async def model() -> Response:
        return json_response(_model_json(service.ready()))

    return router


def _model_json(served: Served) -> JsonObject:
    context = served.engine.info.context
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "clover-serve",
        "context_length": context,
        "max_model_len": context,
    }
