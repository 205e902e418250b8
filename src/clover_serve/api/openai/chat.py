"""POST /v1/chat/completions."""

import secrets
from collections.abc import Sequence

from pydantic import Field

from clover_serve.api.generation import Step
from clover_serve.api.openai.envelope import Envelope, finite
from clover_serve.api.openai.fields import UNSUPPORTED, CommonBody, refuse_unsupported
from clover_serve.api.openai.messages import SentMessage, SentTool
from clover_serve.api.service import Order, Served
from clover_serve.chat.conversation import Conversation, JsonObject
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Delta, Reasoning
from clover_serve.core import MAX_LOGPROBS
from clover_serve.errors import RequestError

_UNSUPPORTED = UNSUPPORTED | {
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}


class ChatBody(CommonBody):
    messages: list[SentMessage] = Field(min_length=1)
    tools: list[SentTool] = Field(default_factory=list)
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def as_order(self) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        variables = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        variables |= {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        conversation = Conversation(
            tuple(message.as_message() for message in self.messages),
            tuple(tool for sent in self.tools if (tool := sent.as_tool())),
            variables,
        )
        settings = self.engine_request(logprobs=self.top_logprobs if self.logprobs else None)
        max_calls = 0 if self.tool_choice == "none" else None if self.parallel_tool_calls else 1
        return Order(conversation, settings, self.stop, max_calls)


class ChatCompletion(Envelope):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: JsonObject, served: Served) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        fields = ChatBody.model_validate(body)
        self.order = fields.as_order()
        self._prepare_reply(fields, served)
        self._calls_started = self._calls_ended = 0

    def opening(self) -> str:
        return self._chunk([self._choice(Step()) | {"delta": {"role": "assistant"}}])

    def _payload(self, step: Step) -> JsonObject:
        fields = self._fields(step.deltas)
        if self.stream:
            return {"delta": fields}
        # A call that was cut is left out. A stream has already sent its start, as unfinished JSON.
        if calls := fields.pop("tool_calls", [])[: self._calls_ended]:
            fields["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        return {"message": {"role": "assistant", "content": None, "reasoning_content": None, **fields}}

    def _fields(self, deltas: Sequence[Delta]) -> JsonObject:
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
                    names[self._calls_started] = delta.name
                    arguments[self._calls_started] = []
                    self._calls_started += 1
                case Arguments():
                    arguments.setdefault(self._calls_started - 1, []).append(delta.text)
                case CallEnd():
                    self._calls_ended += 1
        calls = [_call_json(index, names.get(index), "".join(pieces)) for index, pieces in arguments.items()]
        fields = {"reasoning_content": "".join(reasoning), "content": "".join(content), "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, step: Step) -> JsonObject:
        def described(token: int, logprob: float) -> JsonObject:
            spelling = self._tokenizer.spelling(token)
            return {"token": self._label(token), "logprob": finite(logprob), "bytes": list(spelling)}

        return {
            "content": [
                described(token, entry.chosen) | {"top_logprobs": [described(*pair) for pair in entry.top]}
                for token, entry in zip(step.tokens, step.logprobs, strict=True)
            ]
        }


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
