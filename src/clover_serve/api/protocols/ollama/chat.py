"""POST /api/chat and /api/generate. A stream is lines of JSON, and a whole reply is like its last line."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import ClassVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from clover_serve.api.errors import ollama_error
from clover_serve.api.exchange import Translation, answer, json_response, read_json, to_json, wake
from clover_serve.api.protocols.body import finite, refuse_unsupported, warn_of_ignored
from clover_serve.api.protocols.ollama.body import ChatBody, GenerateBody, Lifetime, OllamaBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Content, Delta, Reasoning
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.message import CallCollector
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import CloverError

_UNSUPPORTED = {"template": ("",), "context": ([],)}


class OllamaTranslation(Translation):
    """What the replies of the two routes share."""

    media_type = "application/x-ndjson"
    body: ClassVar[type[OllamaBody]]
    prompt_fields: ClassVar[tuple[str, ...]]  # a request with none of them only loads or unloads the model

    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        fields = self.body.model_validate(body)
        warn_of_ignored(body, fields, loaded, {*_UNSUPPORTED, "format"})
        warn_of_ignored(body.get("options") or {}, fields.options, loaded)
        self.request, self.stream, self.idle_seconds = fields.as_request(), fields.stream, fields.idle_seconds
        self._name = fields.model or loaded.name  # clients match replies to the name that they sent
        self._tokenizer = loaded.tokenizer
        self._calls = CallCollector()
        self._started = time.monotonic()

    @staticmethod
    @abstractmethod
    def _payload(text: str, more: JsonObject) -> JsonObject:
        """The route's own part of a line. `more` holds any reasoning and calls."""

    @classmethod
    async def handle(cls, http: Request, manager: ModelManager) -> Response:
        body = await read_json(http)
        if any(body.get(name) not in (None, "", []) for name in cls.prompt_fields):
            return await answer(http, manager, cls, body)
        asked = Lifetime.model_validate(body)
        if asked.idle_seconds == 0:
            manager.sleep(await run_in_threadpool(manager.find, asked.model))
        else:
            await wake(manager, asked.model, asked.idle_seconds)
        done = {"done": True, "done_reason": "unload" if asked.idle_seconds == 0 else "load"}
        return json_response(_head(asked.model or manager.ready().name) | cls._payload("", {}) | done)

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        reply = ReplyUpdate.joined(updates)
        return self._piece(reply) | self._totals(reply, generation)

    def waiting(self) -> str:
        """Clients parse every line, so a blank one would not do."""
        return _line(self._piece(ReplyUpdate()))

    def opening(self, generation: Generation) -> str:
        return self.waiting()

    def keep_alive(self, generation: Generation) -> str:
        return self.waiting()

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        # Some clients read no text from the last line, so it has none.
        piece = _line(self._piece(update)) if update.deltas or update.logprobs else ""
        return piece + (
            _line(self._piece(ReplyUpdate()) | self._totals(update, generation)) if update.ending else ""
        )

    def failure(self, error: CloverError) -> str:
        return _line(ollama_error(str(error)))

    def _piece(self, update: ReplyUpdate) -> JsonObject:
        first = len(self._calls.whole)
        calls = [_call_json(call, index) for index, call in enumerate(self._calls.add(update.deltas), first)]
        more = {"thinking": _text(update.deltas, Reasoning), "tool_calls": calls}
        payload = self._payload(
            _text(update.deltas, Content), {key: item for key, item in more.items() if item}
        )
        return _head(self._name) | payload | {"done": False} | self._logprobs(update)

    def _logprobs(self, update: ReplyUpdate) -> JsonObject:
        def described(token: int, logprob: float) -> JsonObject:
            spelling = self._tokenizer.spelling(token)
            return {
                "token": spelling.decode(errors="replace"),
                "logprob": finite(logprob),
                "bytes": list(spelling),
            }

        entries = [
            described(token, entry.chosen) | {"top_logprobs": [described(*pair) for pair in entry.top]}
            for token, entry in zip(update.tokens, update.logprobs, strict=False)
        ]
        return {"logprobs": entries} if entries else {}

    def _totals(self, last: ReplyUpdate, generation: Generation) -> JsonObject:
        timings, seconds = generation.timings, time.monotonic() - self._started
        return {
            "done": True,
            "done_reason": "length" if last.ending == "length" else "stop",
            "total_duration": _nanoseconds(seconds),
            "load_duration": _nanoseconds(generation.submitted - self._started),
            "prompt_eval_count": generation.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(timings.prompt_ms / 1000),
            "eval_count": generation.reply_tokens,
            "eval_duration": _nanoseconds(timings.predicted_ms / 1000),
        }


class ChatTranslation(OllamaTranslation):
    """One request to /api/chat."""

    body = ChatBody
    prompt_fields = ("messages",)

    @staticmethod
    def _payload(text: str, more: JsonObject) -> JsonObject:
        return {"message": {"role": "assistant", "content": text, **more}}


class GenerateTranslation(OllamaTranslation):
    """One request to /api/generate."""

    body = GenerateBody
    prompt_fields = ("prompt", "suffix", "images")

    @staticmethod
    def _payload(text: str, more: JsonObject) -> JsonObject:
        return {"response": text, **more}


def _head(name: str) -> JsonObject:
    return {"model": name, "created_at": datetime.now(UTC).isoformat()}


def _line(value: JsonObject) -> str:
    return f"{to_json(value)}\n"


def _text(deltas: Sequence[Delta], kind: type[Content] | type[Reasoning]) -> str:
    return "".join(
        delta.text for delta in deltas if isinstance(delta, Content | Reasoning) and type(delta) is kind
    )


def _call_json(call: JsonObject, index: int) -> JsonObject:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"] or "{}")
    return {"id": call["id"], "function": {"index": index, "name": name, "arguments": arguments}}


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by these."""
    return max(round(seconds * 1e9), 1)
