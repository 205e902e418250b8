"""The shapes of OpenAI's replies, for the OpenAPI document. The tests hold the real replies to them."""

from typing import Any, Literal

from pydantic import BaseModel

from clover_serve.chat.parser import Ending
from clover_serve.core import Timings


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: Fault


class CachedTokens(BaseModel):
    cached_tokens: int


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | None = None


class Generated(BaseModel):
    id: str
    model: str
    timings: Timings


class Choice(BaseModel):
    index: int
    finish_reason: Ending
    logprobs: dict[str, Any] | None
    token_ids: list[int] | None = None


class CompletionChoice(Choice):
    text: str


class Completion(Generated):
    object: Literal["text_completion"]
    created: int
    choices: list[CompletionChoice]
    usage: Usage


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Choice):
    message: ChatMessage


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str


class TextItem(BaseModel):
    type: Literal["message", "reasoning"]
    id: str
    status: Literal["completed", "incomplete"]
    content: list[OutputPart]


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    id: str
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: CachedTokens
    output_tokens_details: ReasoningTokens


class Response(Generated):
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[TextItem | CallItem]
    usage: ResponseUsage


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: int
    max_model_len: int


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class InputItems(BaseModel):
    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
