"""Who may use the server: the API key, and the checks that keep other sites' pages out."""

import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Collection
from typing import Annotated

from fastapi import FastAPI, HTTPException, Request, Security, params
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from clover_serve.api.errors import error_response

log = logging.getLogger(__name__)

# Public DNS cannot answer for these. The last two are how a container names the machine that it runs on.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::[0-9]*)?")
_BEARER = Security(HTTPBearer(scheme_name="bearer", auto_error=False))
_KEY_HEADER = Security(APIKeyHeader(name="x-api-key", scheme_name="x-api-key", auto_error=False))


def key_checks(api_key: str | None, *, or_digest: bool = False) -> list[params.Depends]:
    """The dependencies of a route that needs the key. They also declare it in the OpenAPI document.

    `or_digest` is for `clover-serve status`, which finds only the key's SHA-256 in the server's private record.
    """
    if not api_key:
        return []
    expected = api_key.encode(errors="surrogateescape")
    accepted = [expected, hashlib.sha256(expected).hexdigest().encode()] if or_digest else [expected]

    async def check(
        bearer: Annotated[HTTPAuthorizationCredentials | None, _BEARER],
        header: Annotated[str | None, _KEY_HEADER],
    ) -> None:
        offered = (bearer.credentials.strip() if bearer else "", header or "")
        if not any(
            hmac.compare_digest(key.encode("latin-1"), right) for key in offered for right in accepted
        ):
            message = "The API key is missing or wrong; send it as a bearer token or in x-api-key."
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    return [params.Depends(check)]


def add_browser_guards(app: FastAPI, hosts: Collection[str], origins: Collection[str]) -> None:
    """`hosts` are further names for this server, and `origins` the sites whose pages may call it."""
    # An app's scheme alone stands for every origin in it: VS Code makes up a new one for each view.
    listed = "|".join(re.escape(origin) + ".*" * origin.endswith("://") for origin in origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=listed,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )
    app.add_middleware(_BrowserGuard, hosts=hosts, origins=re.compile(listed or "(?!)"))


class _BrowserGuard:
    """Middleware that refuses other sites' pages before any work is done. CORS would only hide the reply.

    A page on another site names that site in Origin. If the site points its own name at this machine (DNS
    rebinding), the browser takes the two for one origin, and only Host shows it.
    """

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: re.Pattern[str]) -> None:
        self._app = app
        self._names = _LOCAL_NAMES | {host.lower().removesuffix(".") for host in hosts}
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (fault := self._fault(Request(scope))):
            code, message = fault
            log.info("%s refused: 403 %s", ascii(scope["path"][:200])[1:-1], message)
            app = error_response(scope["path"], 403, message, code)
        await app(scope, receive, send)

    def _fault(self, http: Request) -> tuple[str, str] | None:
        host, origin = http.headers.get("host", "").lower(), http.headers.get("origin")
        # Only HTTP/1.0 may leave Host out, and no browser speaks that.
        if host and not self._names_this_server(host):
            advice = "use its address, or start it with --allow-host NAME"
            return "host_not_allowed", f"{host[:200]!a} is not a name of this server; {advice}."
        own = (f"http://{host}", f"https://{host}")
        if origin is not None and origin not in own and not self._origins.fullmatch(origin):
            advice = "start it with --allow-origin ORIGIN to let them"
            return "origin_not_allowed", f"Pages from {origin[:200]!a} may not call this server; {advice}."
        return None

    def _names_this_server(self, host: str) -> bool:
        if not (parts := _AUTHORITY.fullmatch(host)):
            return False
        name = (parts["v6"] or parts["name"]).removesuffix(".")
        try:
            ipaddress.ip_address(name)  # an address cannot be rebound
        except ValueError:
            return name in self._names or name.endswith(".localhost")
        return True
