"""Streams chat completions and notes when each piece arrives."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from clover_serve.util.errors import CloverError

Json = dict[str, Any]

LOOPBACK = ("127.0.0.1", "localhost", "::1")
# Fields that every server takes. The protocol's others are extensions, which a strict one refuses.
STANDARD_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "tools",
    "response_format",
)


class RefusedError(CloverError):
    """The server found fault with the request itself."""


@dataclass
class TimedReply:
    """Times are seconds since the request was sent."""

    pieces: list[tuple[float, str]] = field(default_factory=list)
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    finish: str | None = None
    reasoned: bool = False
    timings: Json = field(default_factory=dict)  # the server's own, if it sends any
    calls: dict[int, dict[str, str]] = field(default_factory=dict)  # by index: `name` and `arguments`
    token_ids: list[int] = field(default_factory=list)  # if asked for, as are the logprobs
    logprobs: list[Json] = field(default_factory=list)
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # when ids came, and how many by then

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)

    @property
    def first_token_seconds(self) -> float:
        return self.pieces[0][0] if self.pieces else self.seconds

    def add(self, chunk: Json, now: float) -> None:
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := delta.get("content"):
                self.pieces.append((now, text))
            self.reasoned |= bool(delta.get("reasoning_content") or delta.get("reasoning"))
            for piece in delta.get("tool_calls") or ():
                call = self.calls.setdefault(piece.get("index", 0), {"name": "", "arguments": ""})
                for key in call:
                    call[key] += (piece.get("function") or {}).get(key) or ""
            if ids := choice.get("token_ids"):
                self.token_ids += ids
                self.arrivals.append((now, len(self.token_ids)))
            self.logprobs += (choice.get("logprobs") or {}).get("content") or ()
            self.finish = choice.get("finish_reason") or self.finish
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            self.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        self.timings = chunk.get("timings") or self.timings
        self.seconds = now


class Client:
    """One server. `chat` may be called from several threads at once."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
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
        self.model = model
        self.standard_only = False
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(30, read=None),  # a long prompt on a slow machine is silent for minutes
            limits=httpx2.Limits(max_connections=None),
            trust_env=address.host not in LOOPBACK,
        )

    def close(self) -> None:
        self._http.close()

    def health(self) -> Json | None:
        """None unless `/health` answers 200. Only clover-serve is expected to say more than that."""
        with suppress(httpx2.HTTPError):
            response = self._http.get(f"{self.url.removesuffix('/v1')}/health", timeout=10)
            if response.is_success:
                with suppress(ValueError, TypeError):
                    return dict(response.json())
                return {}
        return None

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

    def chat(self, messages: list[Json], settings: Json) -> TimedReply:
        if self.standard_only:
            settings = {name: value for name, value in settings.items() if name in STANDARD_FIELDS}
        body = {
            "model": self.model,
            "messages": messages,
            "stream_options": {"include_usage": True},
            **settings,
        }
        reply, start = TimedReply(), time.perf_counter()
        with self._explained():
            for chunk in self.stream(body):
                reply.add(chunk, time.perf_counter() - start)
        if not reply.prompt_tokens:
            raise CloverError(
                f"{self.url} ended a reply without `usage`, so its tokens cannot be counted. "
                "The server must stream, and support stream_options.include_usage."
            )
        return reply

    def prompt_logprobs(self, text: str) -> list[float]:
        """Those of the text's tokens after the first, or none if the server does not echo them."""
        body = {"model": self.model, "prompt": text, "echo": True, "logprobs": 1, "max_tokens": 1}
        with self._explained():
            response = self._http.post(f"{self.url}/completions", json=body)
            if not response.is_success:
                return []
            reply = response.json()
            values = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
            count = (reply.get("usage") or {}).get("prompt_tokens") or 0
            if not 1 < count <= len(values) or None in values[1:count]:
                return []
            return [float(value) for value in values[1:count]]

    def _check(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        response.read()
        problem = f"{response.url} answered {response.status_code}: {_message(response.text)}"
        if response.status_code in (400, 422):
            raise RefusedError(problem)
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
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:200]
