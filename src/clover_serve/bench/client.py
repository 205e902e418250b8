"""Streams chat completions and notes when each piece arrives."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2

from clover_serve.util.errors import CloverError
from clover_serve.util.http import ApiClient
from clover_serve.util.http import Json as Json
from clover_serve.util.http import RefusedError as RefusedError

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


class Client(ApiClient):
    """A client that times replies. `chat` may be called from several threads at once."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        super().__init__(url, api_key)
        self.model = model
        self.standard_only = False

    def health(self) -> Json | None:
        """None unless `/health` answers 200. Only clover-serve is expected to say more than that."""
        with suppress(httpx2.HTTPError):
            response = self._http.get(f"{self.url.removesuffix('/v1')}/health", timeout=10)
            if response.is_success:
                with suppress(ValueError, TypeError):
                    return dict(response.json())
                return {}
        return None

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
