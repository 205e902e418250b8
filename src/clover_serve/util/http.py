"""A client of an OpenAI-compatible server, whose failures say what to check."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from .errors import CloverError

Json = dict[str, Any]

LOOPBACK = ("127.0.0.1", "localhost", "::1")


class RefusedError(CloverError):
    """The server found fault with the request itself."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class ApiClient:
    """One server. It may be called from several threads at once."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        try:
            address = httpx2.URL(url)
            if address.scheme not in ("http", "https") or not address.host:
                raise httpx2.InvalidURL(url)
        except httpx2.InvalidURL:
            raise CloverError(f"{url!r} is not a URL. Give one like http://127.0.0.1:8080/v1.") from None
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise CloverError("The API key holds characters that HTTP cannot send. Check --api-key.")
        self.url = f"{url}/v1" if address.path == "/" else url
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(30, read=None),  # a long prompt on a slow machine is silent for minutes
            limits=httpx2.Limits(max_connections=None),
            trust_env=address.host not in LOOPBACK,
        )

    def close(self) -> None:
        self._http.close()

    def first_model(self) -> Json:
        with self._explained():
            response = self._http.get(f"{self.url}/models", timeout=30)
            self._check(response)
            if not (models := response.json()["data"]):
                raise CloverError(f"{self.url} lists no model. Load one, or name it with --model.")
            return {"id": models[0]["id"], **models[0]}

    def stream(self, body: Json) -> Iterator[Json]:
        """The chunks of a chat reply. Closing the iterator cancels the request."""
        url, body = f"{self.url}/chat/completions", body | {"stream": True}
        with self._explained(), self._http.stream("POST", url, json=body) as response:
            self._check(response)
            response.headers["content-type"] = "text/event-stream"  # which not every server says
            for event in httpx2.EventSource(response):
                if event.data.strip() not in ("", "[DONE]"):
                    if (chunk := json.loads(event.data)).get("error"):
                        raise CloverError(f"{self.url} failed during a reply: {_message(event.data)}")
                    yield chunk

    def _check(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        response.read()
        problem = f"{response.url} answered {response.status_code}: {_message(response.text)}"
        if response.status_code in (400, 422):
            raise RefusedError(problem, _error_field(response.text, "code"))
        raise CloverError(
            f"{problem} Check {'--api-key' if response.status_code in (401, 403) else 'the server'}."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise CloverError(
                f"No answer from {self.url} ({error}). Check that the server is running."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CloverError(
                f"{self.url} does not answer in OpenAI's format ({error!r}). Check --url."
            ) from error


def _message(body: str) -> str:
    return _error_field(body, "message") or body[:200]


def _error_field(body: str, name: str) -> str | None:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"][name] or "")
    return None
