"""The shapes of Anthropic's replies, for the OpenAPI document. The tests hold the real replies to them."""

from typing import Any, Literal

from pydantic import BaseModel

from clover_serve.core import Timings


class AnthropicFault(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicFault


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class TokenCount(BaseModel):
    input_tokens: int


class MessageUsage(TokenCount):
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(BaseModel):
    id: str
    model: str
    timings: Timings
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage
