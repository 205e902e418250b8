"""The application: the protocols' routes, and the server's own."""

import time
from collections.abc import Collection
from dataclasses import asdict

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from clover_serve import __version__
from clover_serve.api.activity import Activity
from clover_serve.api.errors import add_error_handlers
from clover_serve.api.exchange import json_response
from clover_serve.api.guards import add_browser_guards, key_checks
from clover_serve.api.metrics import Metrics
from clover_serve.api.pages import page_routes
from clover_serve.api.routes import protocol_routes
from clover_serve.chat.conversation import JsonObject
from clover_serve.core import Mode
from clover_serve.frontend.manager import ModelManager
from clover_serve.util.machine import memory_use

_ABOUT = (
    "One model behind OpenAI's, Anthropic's and Ollama's protocols. A reply names the model that gave it. "
    "Unknown fields are ignored, and `null` means absent."
)


def create_app(
    manager: ModelManager,
    *,
    api_key: str | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    decode: Mode = "auto",
) -> FastAPI:
    """`decode` is the engine's default mode, which /health reports."""
    # FastAPI's own pages load their scripts from a CDN.
    app = FastAPI(
        title="clover-serve", version=__version__, description=_ABOUT, docs_url=None, redoc_url=None
    )
    needs_key = key_checks(api_key)
    totals, activity, started = Metrics(manager), Activity(manager), time.time()
    manager.observers += [totals.observe, activity.observe]

    app.include_router(protocol_routes(manager), dependencies=needs_key)
    app.include_router(page_routes(needs_key))

    @app.get(
        "/health",
        tags=["Server"],
        responses={
            503: {"description": "The model is loading, the engine has failed, or the server is stopping."}
        },
    )
    async def health() -> Response:
        """Whether requests can be served; and the model, its context size and its decoding modes."""
        report = _health_json(manager, decode) | {"started": started}
        return json_response(report, 200 if report["status"] == "ok" else 503)

    @app.get("/metrics", tags=["Server"], dependencies=needs_key, response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Counters, gauges and histograms in Prometheus's text format."""
        return Response(totals.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/stats", tags=["Server"], dependencies=key_checks(api_key, or_digest=True))
    async def stats() -> Response:
        """The requests in flight, the recent ones, and the work of the last minutes. It holds no text of theirs."""
        return json_response(activity.report())

    add_error_handlers(app)
    add_browser_guards(app, hosts, origins)
    return app


def _health_json(manager: ModelManager, decode: Mode) -> JsonObject:
    """`status` says whether a request would be answered, and `state` whether it would have to wait for a load."""
    loaded, state = manager.loaded, "stopping" if manager.stopping else manager.state
    server = {"state": state, "version": __version__, "switch_models": manager.switch_models}
    if loaded is None:
        return {"status": "loading", **server}
    memory = memory_use()
    return {
        "status": state if state in ("failed", "stopping") else "ok",
        **server,
        "model": loaded.name,
        "decode": decode,
        "thinking": loaded.thinks,
        **asdict(loaded.engine.info),
        "memory": {"current_bytes": memory.current, "peak_bytes": memory.peak},
    }
