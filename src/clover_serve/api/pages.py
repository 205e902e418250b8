"""The chat, activity and API reference pages: the files in static/ and Swagger UI's, and the chat's Markdown."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response, params

from clover_serve.api import markdown
from clover_serve.api.bodies import BodyReader
from clover_serve.api.exchange import json_response
from clover_serve.frontend.inputs.base import BodyObject

_STATIC = Path(__file__).parent / "static"
_SWAGGER_UI = ("swagger-ui-bundle.js", "swagger-ui.css")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing inline runs and nothing loads from elsewhere.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# This makes innerHTML and its kin throw. Swagger UI needs them for the descriptions, which are our own text.
_NO_HTML = "; require-trusted-types-for 'script'; trusted-types 'none'"
_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class MarkdownBody(BodyObject):
    """The text that the chat page wants parsed."""

    text: str


def page_routes(needs_key: Sequence[params.Depends]) -> APIRouter:
    """The files hold no secret, so they need no key: a page asks for it."""
    router, reader = APIRouter(include_in_schema=False), BodyReader()
    paths = {name: files("fastapi_offline") / "static" / name for name in _SWAGGER_UI}
    paths |= {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
    contents = {name: path.read_bytes() for name, path in paths.items()}

    @router.api_route("/static/{name}", methods=["GET", "HEAD"])
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        headers = _HEADERS | {"content-security-policy": _POLICY + ("" if name == "docs.html" else _NO_HTML)}
        return Response(contents[name], headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    async def chat() -> Response:
        return await static("chat.html")

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> Response:
        return await static("docs.html")

    @router.api_route("/activity", methods=["GET", "HEAD"])
    async def activity() -> Response:
        return await static("activity.html")

    @router.post("/markdown", dependencies=needs_key)
    async def render(http: Request) -> Response:
        with ExitStack() as held:
            body = await reader.read(http, MarkdownBody, held)
            return json_response(await markdown.render(body.text))

    return router
