"""POST /api/chat and /api/generate. A stream is lines of JSON, and a whole reply is like its last line."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from clover_serve.api.errors import ollama_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.logprobs import logprob_entries
from clover_serve.api.protocols.ollama.body import OllamaBody
from clover_serve.api.protocols.ollama.context import write_context
from clover_serve.chat.conversation import Conversation, JsonObject, Message
from clover_serve.chat.deltas import Content, Delta, Reasoning, text_of
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.message import CallCollector
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.store.names import name_key
from clover_serve.util.errors import CloverError


class OllamaTranslation(Translation[OllamaBody]):
    """What the replies of the two routes share."""

    media_type = "application/x-ndjson"

    def __init__(self, body: OllamaBody) -> None:
        super().__init__(body)
        self._name_sent = body.model
        self._calls = CallCollector()
        self._started = time.monotonic()
        self.generates = body.has_prompt
        self._unloads = body.idle_seconds == 0

    def request(self, body: OllamaBody, loaded: LoadedModel) -> GenerationRequest:
        return body.as_request(loaded)

    @abstractmethod
    def _payload(self, text: str, more: JsonObject) -> JsonObject:
        """The route's own part of a line. `more` holds any reasoning and calls."""

    def without_generation(self) -> JsonObject:
        return (
            self._head()
            | self._payload("", {})
            | {"done": True, "done_reason": "unload" if self._unloads else "load"}
        )

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        reply = ReplyUpdate.joined(updates)
        return self._piece(reply, generation) | self._totals(reply, generation)

    def waiting(self) -> str:
        """Clients parse every line, so a blank one would not do."""
        return _line(self._empty())

    def opening(self, generation: Generation) -> str:
        return self.waiting()

    def keep_alive(self, generation: Generation) -> str:
        return self.waiting()

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        # Some clients read no text from the last line, so it has none.
        piece = _line(self._piece(update, generation)) if update.deltas or update.logprobs else ""
        return piece + (_line(self._empty() | self._totals(update, generation)) if update.ending else "")

    def failure(self, error: CloverError) -> str:
        return _line(ollama_error(str(error)))

    def _head(self) -> JsonObject:
        """Clients match a reply to the name that they sent, so that spelling is kept if it is this model's."""
        name = self._name_sent if name_key(self._name_sent) == name_key(self.model) else self.model
        return {"model": name, "created_at": datetime.now(UTC).isoformat()}

    def _empty(self) -> JsonObject:
        return self._head() | self._payload("", {}) | {"done": False}

    def _piece(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        first = len(self._calls.whole)
        calls = [_call_json(call, index) for index, call in enumerate(self._calls.add(update.deltas), first)]
        more = {"thinking": text_of(update.deltas, Reasoning), "tool_calls": calls}
        payload = self._payload(
            text_of(update.deltas, Content), {key: item for key, item in more.items() if item}
        )
        scores = logprob_entries(zip(update.tokens, update.logprobs, strict=False), generation.tokenizer)
        return self._empty() | payload | ({"logprobs": scores} if scores else {})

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

    def _payload(self, text: str, more: JsonObject) -> JsonObject:
        return {"message": {"role": "assistant", "content": text, **more}}


class GenerateTranslation(OllamaTranslation):
    """One request to /api/generate. Unless it is raw, its last line has a `context`."""

    def request(self, body: OllamaBody, loaded: LoadedModel) -> GenerationRequest:
        request, self._deltas = super().request(body, loaded), list[Delta]()
        self._most = loaded.engine.info.context
        turns = request.prompt.messages if isinstance(request.prompt, Conversation) else ()
        self._turns = [replace(turn, pieces=()) for turn in turns]
        return request

    def _payload(self, text: str, more: JsonObject) -> JsonObject:
        return {"response": text, **more}

    def _piece(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        self._deltas += update.deltas
        return super()._piece(update, generation)

    def _totals(self, last: ReplyUpdate, generation: Generation) -> JsonObject:
        totals = super()._totals(last, generation)
        if not self._turns:
            return totals
        reply = Message("assistant", text_of(self._deltas, Content), text_of(self._deltas, Reasoning))
        return totals | {"context": write_context([*self._turns, reply], generation.tokenizer, self._most)}


def _line(value: JsonObject) -> str:
    return f"{to_json(value)}\n"


def _call_json(call: JsonObject, index: int) -> JsonObject:
    called = call[call["type"]]
    arguments = {"input": called["input"]} if "input" in called else json.loads(called["arguments"] or "{}")
    return {"id": call["id"], "function": {"index": index, "name": called["name"], "arguments": arguments}}


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by these."""
    return max(round(seconds * 1e9), 1)
