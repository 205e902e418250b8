"""The chat page and the API's reference page: the files in static/, sent as they are."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing inline runs and nothing loads from elsewhere. Trusted Types makes innerHTML and its kin throw.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    """They hold no secret, so they need no key: the chat page asks for it."""
    router = APIRouter(include_in_schema=False)
    files = {path.name: path.read_bytes() for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}

    @router.api_route("/static/{name}", methods=["GET", "HEAD"])
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    async def chat() -> Response:
        return await static("chat.html")

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> Response:
        return await static("docs.html")

    return router
