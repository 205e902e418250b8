"""The routes."""

import hmac
from dataclasses import asdict

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response

from clover_serve import __version__
from clover_serve.api.errors import add_error_handlers
from clover_serve.api.exchange import answer, json_response
from clover_serve.api.openai.chat import ChatCompletion
from clover_serve.api.openai.completions import Completion
from clover_serve.api.service import Served, Service
from clover_serve.chat.conversation import JsonObject
from clover_serve.machine import memory_use


def create_app(service: Service, *, api_key: str | None = None) -> FastAPI:
    async def require_key(http: Request) -> None:
        if api_key and not _has_key(http, api_key):
            message = "The API key is missing or wrong; send it as a bearer token or in x-api-key."
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    app = FastAPI(openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])

    @v1.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, service, ChatCompletion)

    @v1.post("/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, service, Completion)

    @v1.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_json(service.ready())]})

    @v1.get("/models/{name:path}")
    async def model() -> Response:
        return json_response(_model_json(service.ready()))

    @app.get("/health")
    async def health() -> Response:
        report = _health_json(service.served)
        return json_response(report, 200 if report["status"] == "ok" else 503)

    app.include_router(v1)
    add_error_handlers(app)
    return app


def _has_key(http: Request, api_key: str) -> bool:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")]
    expected = api_key.encode(errors="surrogateescape")
    return any(hmac.compare_digest(key.encode("latin-1"), expected) for key in offered)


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


def _health_json(served: Served | None) -> JsonObject:
    if served is None:
        return {"status": "loading", "version": __version__}
    memory = memory_use()
    return {
        "status": "ok" if served.engine.healthy else "failed",
        "version": __version__,
        "model": served.name,
        **asdict(served.engine.info),
        "memory": {"current_bytes": memory.current, "peak_bytes": memory.peak},
    }
