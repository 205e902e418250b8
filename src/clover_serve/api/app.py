"""The application: the protocols' routes, and the server's own."""

import hmac
from dataclasses import asdict

from fastapi import Depends, FastAPI, HTTPException, Request, Response

from clover_serve import __version__
from clover_serve.api.errors import add_error_handlers
from clover_serve.api.exchange import json_response
from clover_serve.api.routes import protocol_routes
from clover_serve.api.service import Served, Service
from clover_serve.chat.conversation import JsonObject
from clover_serve.machine import memory_use


def create_app(service: Service, *, api_key: str | None = None) -> FastAPI:
    async def require_key(http: Request) -> None:
        if api_key and not _has_key(http, api_key):
            message = "The API key is missing or wrong; send it as a bearer token or in x-api-key."
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        report = _health_json(service.served)
        return json_response(report, 200 if report["status"] == "ok" else 503)

    app.include_router(protocol_routes(service), dependencies=[Depends(require_key)])
    add_error_handlers(app)
    return app


def _has_key(http: Request, api_key: str) -> bool:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")]
    expected = api_key.encode(errors="surrogateescape")
    return any(hmac.compare_digest(key.encode("latin-1"), expected) for key in offered)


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
