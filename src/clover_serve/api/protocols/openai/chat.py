"""POST /v1/chat/completions."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace

from pydantic import Field

from clover_serve.api.protocols.fields import refuse_unsupported
from clover_serve.api.protocols.openai.envelope import Envelope, finite
from clover_serve.api.protocols.openai.fields import UNSUPPORTED, CommonBody, ToolUse
from clover_serve.api.protocols.openai.messages import History
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Delta, Reasoning
from clover_serve.core import MAX_LOGPROBS
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

_UNSUPPORTED = UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}


class ChatBody(CommonBody, ToolUse, History):
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    return_progress: bool = Field(
        default=False, description="Add timings, drafts and diffusion's blocks to a stream."
    )

    def as_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return replace(
            self.request_for(self.as_conversation(), self.top_logprobs if self.logprobs else None),
            tool_choice=self.as_choice(),
            thinking_budget=self.budget(self.reasoning_effort),
            progress=self.stream and self.return_progress,
        )


class ChatCompletion(Envelope):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        fields = ChatBody.model_validate(body)
        self.order = fields.as_request()
        self._prepare_reply(fields, loaded)
        self._writers = [_MessageWriter() for _ in range(fields.n)]

    def opening(self, generation: Generation) -> str:
        starts = [self._choice(ReplyUpdate(index=choice.index)) for choice in generation.choices]
        return "".join(self._chunk([start | {"delta": {"role": "assistant"}}]) for start in starts)

    def _extras(self, step: ReplyUpdate, generation: Generation) -> JsonObject:
        if step.block_progress:
            spell = self._tokenizer.reply_bytes
            block = [
                None if id_ is None else spell(id_).decode(errors="replace")
                for id_ in step.block_progress.ids
            ]
            return {"progress": {"block": block}}
        if self.order.progress:
            return {"progress": {"timings": asdict(generation.timings), "drafted": step.drafted}}
        return {}

    def _totals(self, generation: Generation) -> JsonObject:
        totals = super()._totals(generation)
        totals["usage"]["completion_tokens_details"] = {"reasoning_tokens": generation.reasoning_tokens}
        return totals

    def _payload(self, step: ReplyUpdate) -> JsonObject:
        if self.stream:
            return {"delta": self._writers[step.index].fields(step.deltas)}
        return {"message": whole_message(step.deltas)}

    def _logprobs(self, step: ReplyUpdate) -> JsonObject:
        def described(token: int, logprob: float) -> JsonObject:
            spelling = self._tokenizer.spelling(token)
            return {"token": self._label(token), "logprob": finite(logprob), "bytes": list(spelling)}

        return {
            "content": [
                described(token, entry.chosen) | {"top_logprobs": [described(*pair) for pair in entry.top]}
                for token, entry in zip(step.tokens, step.logprobs, strict=True)
            ]
        }


class _MessageWriter:
    """Turns one reply's deltas into a message's fields."""

    def __init__(self) -> None:
        self._calls = 0

    def fields(self, deltas: Sequence[Delta]) -> JsonObject:
        reasoning: list[str] = []
        content: list[str] = []
        names: dict[int, str] = {}  # of the calls that start here, by index
        arguments: dict[int, list[str]] = {}
        for delta in deltas:
            match delta:
                case Reasoning():
                    reasoning.append(delta.text)
                case Content():
                    content.append(delta.text)
                case CallStart():
                    names[self._calls], arguments[self._calls] = delta.name, []
                    self._calls += 1
                case Arguments():
                    arguments.setdefault(self._calls - 1, []).append(delta.text)
        calls = [_call_json(index, names.get(index), "".join(pieces)) for index, pieces in arguments.items()]
        fields = {"reasoning_content": "".join(reasoning), "content": "".join(content), "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}


def whole_message(deltas: Sequence[Delta]) -> JsonObject:
    """A call that was cut is left out. A stream has already sent its start, as unfinished JSON."""
    fields, ended = _MessageWriter().fields(deltas), sum(isinstance(delta, CallEnd) for delta in deltas)
    if calls := fields.pop("tool_calls", [])[:ended]:
        fields["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
    return {"role": "assistant", "content": None, "reasoning_content": None, **fields}


def _call_json(index: int, name: str | None, arguments: str) -> JsonObject:
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    call_id = f"call{secrets.token_hex(12)}"  # letters and digits only: some clients strip the rest
    return {
        "index": index,
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
