"""POST /v1/messages, and its count_tokens."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict

from clover_serve.api.errors import anthropic_error, failure_of
from clover_serve.api.protocols.anthropic.body import CountBody, MessagesBody
from clover_serve.api.protocols.blocks import BlockTranslation, ContentBlock
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.parser import Ending
from clover_serve.frontend.generation import Generation
from clover_serve.frontend.logprobs import ScoredToken
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import CloverError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(body: CountBody, loaded: LoadedModel) -> JsonObject:
    return {"input_tokens": len(loaded.render(body.as_conversation(loaded)).tokens)}


class MessagesTranslation(BlockTranslation[MessagesBody]):
    """One request in Messages."""

    def request(self, body: MessagesBody, loaded: LoadedModel) -> GenerationRequest:
        self._sends_reasoning = not body.thinks_unasked(loaded)
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }
        return body.as_request(loaded)

    def opening(self, generation: Generation) -> str:
        # How much is cached is not known yet. The counts in `message_delta` replace these.
        empty: JsonObject = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(generation),
        }
        return self._frame({"type": "message_start", "message": self._head | empty})

    def waiting(self) -> str:
        return self._frame({"type": "ping"})

    def keep_alive(self, generation: Generation) -> str:
        return self.waiting()

    def failure(self, error: CloverError) -> str:
        status, message, *_ = failure_of(error)
        return self._frame(anthropic_error(status, message))

    def _opened(self, block: ContentBlock) -> list[JsonObject]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _block_json(block)}]

    def _grown(self, block: ContentBlock, text: str, scores: Sequence[ScoredToken]) -> list[JsonObject]:
        kind, field = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}]

    def _closed(self, block: ContentBlock) -> list[JsonObject]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ended(self, ending: Ending, generation: Generation) -> list[JsonObject]:
        last = {"type": "message_delta", "delta": _stop(ending, generation), **_totals(generation)}
        return [last, {"type": "message_stop"}]

    def _reply(self, blocks: Sequence[ContentBlock], ending: Ending, generation: Generation) -> JsonObject:
        content = [_block_json(block) for block in blocks]
        return {**self._head, "content": content, **_stop(ending, generation), **_totals(generation)}


def _block_json(block: ContentBlock) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = json.loads(block.text or "{}")
    return {"type": "tool_use", "id": f"toolu{block.id}", "name": block.name, "input": arguments}


def _stop(ending: Ending, generation: Generation) -> JsonObject:
    matched = generation.choices[0].parser.stops.matched if ending == "stop" else None
    return {"stop_reason": "stop_sequence" if matched else _STOP_REASONS[ending], "stop_sequence": matched}


def _usage(generation: Generation) -> JsonObject:
    cached = generation.timings.cache_n
    return {
        "input_tokens": generation.prompt_tokens - cached,  # unlike OpenAI's count, it excludes the cached
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.reply_tokens,
    }


def _totals(generation: Generation) -> JsonObject:
    return {"usage": _usage(generation), "timings": asdict(generation.timings)}
