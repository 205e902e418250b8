"""POST /v1/responses."""

import itertools
import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from clover_serve.api.errors import failure_of
from clover_serve.api.exchange import to_json
from clover_serve.api.protocols.blocks import BlockTranslation, ContentBlock
from clover_serve.api.protocols.logprobs import logprob_entries
from clover_serve.api.protocols.openai.echo import echoed
from clover_serve.api.protocols.openai.items import ResponsesBody
from clover_serve.api.protocols.openai.store import ResponseStore
from clover_serve.chat.conversation import Conversation, JsonObject, Tool
from clover_serve.chat.parser import Ending
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.logprobs import ScoredToken
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import CloverError

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class ResponsesTranslation(BlockTranslation[ResponsesBody]):
    """One request in Responses."""

    def __init__(self, body: ResponsesBody, store: ResponseStore) -> None:
        super().__init__(body)
        self._store = store
        self._numbers = itertools.count()
        self._settings = {name: value for name, value in body._sent.items() if name != "input"}
        self._echoed = self._settings | {"max_output_tokens": body.max_tokens}
        if not isinstance(self._echoed.get("reasoning"), dict | None):
            self._echoed["reasoning"] = {"effort": body.reasoning.as_thinking().effort}
        self._started: JsonObject = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "completed_at": None,
        }

    def request(self, body: ResponsesBody, loaded: LoadedModel) -> GenerationRequest:
        sent = body._sent["input"]
        items = [{"content": sent}] if isinstance(sent, str) else sent
        if (history := self._store.history(body.previous_response_id, items)) != items:
            body = ResponsesBody.model_validate(self._settings | {"input": history})
        self._keep = partial(self._store.put, history=to_json(history)) if body.store else None
        request = body.as_request()
        assert isinstance(request.prompt, Conversation)
        self._tools = {tool.name: tool for tool in request.prompt.tools}
        self._entries = partial(logprob_entries, tokenizer=loaded.tokenizer)
        self._started["model"] = self.model
        return request

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        self._started |= echoed(self._echoed, generation.sampling)
        return super().whole(updates, generation)

    def opening(self, generation: Generation) -> str:
        # One specification requires `usage` from the start, and the other forbids null.
        self._started |= echoed(self._echoed, generation.sampling) | {"usage": _usage(generation)}
        created = self._frame({"type": "response.created", "response": self._started})
        return created + self.keep_alive(generation)

    def keep_alive(self, generation: Generation) -> str:
        return self._frame({"type": "response.in_progress", "response": self._started})

    def failure(self, error: CloverError) -> str:
        status, message, _, code = failure_of(error)
        code = code or ("invalid_prompt" if status == 400 else "server_error")
        failed = {"model": self.model, "status": "failed", "error": {"code": code, "message": message}}
        return self._frame({"type": "response.failed", "response": self._started | failed})

    def _frame(self, *events: JsonObject) -> str:
        return super()._frame(*(event | {"sequence_number": next(self._numbers)} for event in events))

    def _opened(self, block: ContentBlock) -> list[JsonObject]:
        item: JsonObject = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        (part,), item["content"] = item["content"], []
        return [added, _about(block, "content_part.added", part=part)]

    def _grown(self, block: ContentBlock, text: str, scores: Sequence[ScoredToken]) -> list[JsonObject]:
        if block.kind == "reasoning":
            return [_about(block, "reasoning_text.delta", delta=text)]
        if block.kind == "content":
            return [_about(block, "output_text.delta", delta=text, logprobs=self._entries(scores))]
        if self._tool(block).searches:
            return []
        return [
            _about(
                block,
                "custom_tool_call_input.delta" if block.custom else "function_call_arguments.delta",
                delta=text,
            )
        ]

    def _closed(self, block: ContentBlock) -> list[JsonObject]:
        item = self._item(block)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if block.kind != "call":
            text = _about(block, "reasoning_text.done", text=block.text)
            if block.kind == "content":
                text = _about(
                    block, "output_text.done", text=block.text, logprobs=self._entries(block.scores)
                )
            return [text, _about(block, "content_part.done", part=item["content"][0]), done]
        # Codex runs any call that is done, whatever its status. A cut one has no input, or JSON that is unfinished.
        if self._tool(block).searches:
            return [done]
        if block.custom:
            return [_about(block, "custom_tool_call_input.done", input=item["input"]), done]
        return [_about(block, "function_call_arguments.done", name=item["name"], arguments=block.text), done]

    def _ended(self, ending: Ending, generation: Generation) -> list[JsonObject]:
        response = self._reply(self._finished_blocks(), ending, generation)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _reply(self, blocks: Sequence[ContentBlock], ending: Ending, generation: Generation) -> JsonObject:
        response = self._started | {
            "status": "incomplete" if ending == "length" else "completed",
            "completed_at": None if ending == "length" else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if ending == "length" else None,
            "output": [self._item(block) for block in blocks],
            "usage": _usage(generation),
            "timings": asdict(generation.timings),
        }
        if self._keep:  # before the client hears of it
            self._keep(response)
        return response

    def _item(self, block: ContentBlock) -> JsonObject:
        item = {"id": _item_id(block), "status": "incomplete" if block.cut else "completed"}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [thought]}
        if block.kind == "content":
            part = {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": self._entries(block.scores),
            }
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        tool, item["call_id"] = self._tool(block), f"call{block.id}"
        if tool.searches:
            arguments = {} if block.cut else json.loads(block.text or "{}")
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": arguments}
        item |= {"name": tool.bare_name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if block.custom:
            return {"type": "custom_tool_call", **item, "input": block.text}
        return {"type": "function_call", **item, "arguments": block.text}

    def _tool(self, block: ContentBlock) -> Tool:
        return self._tools.get(block.name) or Tool(block.name)


def _usage(generation: Generation) -> JsonObject:
    return {
        "input_tokens": generation.prompt_tokens,
        "input_tokens_details": {"cached_tokens": generation.timings.cache_n, "cache_write_tokens": 0},
        "output_tokens": generation.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        "total_tokens": generation.prompt_tokens + generation.reply_tokens,
    }


def _item_id(block: ContentBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _about(block: ContentBlock, event: str, **fields: object) -> JsonObject:
    place = {} if block.kind == "call" else {"content_index": 0}
    return {
        "type": f"response.{event}",
        "item_id": _item_id(block),
        "output_index": block.index,
        **place,
        **fields,
    }
