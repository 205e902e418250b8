"""A Messages request, as it is sent and as a GenerationRequest."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.choice import ToolChoice
from clover_serve.chat.conversation import Conversation, Message, Tool, ToolCall, read_arguments
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.core import ControlsName
from clover_serve.frontend.inputs.fields import (
    IMAGE_TYPES,
    BodyObject,
    ContentPart,
    ContentParts,
    ControlsField,
    Many,
    Schema,
    SentFormat,
    Stops,
    ThinkingFields,
    Turns,
    message_of,
    or_text,
    text_of,
)
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

# Claude Code's first system block holds a fingerprint that changes, which would make every prompt a new one.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NOT_SPOKEN = ("thinking", "redacted_thinking", "tool_use", "tool_result")

LIMIT_TO_THINK = 4096
UNASKED_BUDGET = 4096
"""Reasoning that the client did not ask for is a silence to it, so it takes at most this, or half the limit."""


class SentBlock(ContentPart):
    known_types = ("text", "thinking", "tool_use", "tool_result", *IMAGE_TYPES)

    thinking: str = Field(default="", description="A `thinking` block's reasoning.")
    id: str = Field(default="", description="A `tool_use` block's id.")
    name: str = Field(default="", description="The tool that it calls.")
    input: Any = Field(default=None, description="Its arguments.")
    tool_use_id: str = Field(default="", description="The call that a `tool_result` block answers.")
    content: ContentParts = Field(default=[], description="That result.")
    is_error: bool = Field(default=False, description="Show the result after `Error: `.")

    def as_result(self) -> Message:
        result = message_of("tool", self.content, call_id=self.tool_use_id)
        if not self.is_error:
            return result
        pieces = result.pieces and ("Error: ", *result.pieces)
        return replace(result, content=f"Error: {result.content}", pieces=pieces)


class SentTurn(BodyObject):
    role: Literal["user", "assistant", "system"] = Field(description="Who speaks.")
    content: Annotated[Many[SentBlock], or_text(list[SentBlock], "text")] = Field(
        default=[], description="Text, or a list of blocks."
    )

    def as_messages(self) -> Iterator[Message]:
        spoken: list[ContentPart] = [block for block in self.content if block.type not in _NOT_SPOKEN]
        if self.role == "assistant":
            uses = [block for block in self.content if block.type == "tool_use"]
            calls = tuple(ToolCall(use.name, read_arguments(use.input), use.id) for use in uses)
            yield Message("assistant", text_of(spoken, ""), "".join(b.thinking for b in self.content), calls)
            return
        results = [block.as_result() for block in self.content if block.type == "tool_result"]
        yield from results
        if spoken or not results:
            yield message_of(self.role, spoken)


class DeclaredTool(BodyObject):
    """A tool. One of any `type` but `custom` could be run only by its provider, and is skipped."""

    known_types = ("custom",)

    type: str = Field(default="custom", description="A tool of any type but `custom` is skipped.")
    name: str = Field(default="", description="What the model calls it by.")
    description: str | None = Field(default=None, description="What it does, for the model to read.")
    input_schema: Schema | None = Field(default=None, description="A JSON Schema of its arguments.")
    strict: bool = Field(default=False, description="Make its calls fit that schema.")

    def as_tool(self) -> Tool:
        if not self.name:
            raise RequestError("A tool needs a name.", param="tools")
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolUse(BodyObject):
    type: Literal["auto", "any", "tool", "none"] = Field(
        default="auto", description="The reply may call tools, must call any, must call one, or may not."
    )
    name: str = Field(default="", description="That one.")
    disable_parallel_tool_use: bool = Field(default=False, description="End the reply after one call.")

    def as_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class ThinkingConfig(BodyObject):
    type: str = Field(default="enabled", description="Any type but `disabled` switches thinking on.")
    budget_tokens: int | None = Field(default=None, ge=0, description="The most tokens of reasoning.")


class OutputConfig(BodyObject):
    effort: str | None = Field(default=None, description="Low levels limit the reasoning.")
    format: SentFormat | None = Field(default=None, description="Make the answer JSON.")


class CountBody(ThinkingFields, ControlsField):
    """The fields that make the prompt."""

    messages: Turns[SentTurn] = Field(
        min_length=1, description="The conversation. A last message of the assistant's is continued."
    )
    system: ContentParts = Field(default=[], description="The system message.")
    tools: Many[DeclaredTool] = Field(
        default=[], max_length=MAX_TOOLS, description="What the model may call."
    )
    thinking: ThinkingConfig | None = Field(
        default=None, description="Whether the model thinks, and for how long."
    )
    max_tokens: int = Field(
        default=0, description="The reply's limit, which bears on whether the model thinks unasked."
    )
    output_config: OutputConfig = Field(
        default=OutputConfig(), description="The effort, and the form of the answer."
    )

    def thinks_unasked(self, controls: ControlsName | None) -> bool:
        """Whether to think though the request does not ask: without that, Clover seldom calls its tools."""
        chosen = (
            self.thinking
            or self.other_effort
            or self.output_config.effort == "none"
            or self.chat_template_kwargs.get("enable_thinking") is not None
        )
        has_tools = any(tool.type == "custom" for tool in self.tools)
        agent = (self.controls or controls) != "checkpoint"
        return agent and has_tools and not chosen and self.max_tokens >= LIMIT_TO_THINK

    def as_conversation(self, controls: ControlsName | None) -> Conversation:
        """`controls` are those for a request that names none."""
        thinks = self.thinks_unasked(controls) or self.other_effort not in (None, "none")
        if self.thinking:
            thinks = self.thinking.type != "disabled"
        system = [_BILLING_HEADER.sub("", part.as_text()) for part in self.system]
        messages = [Message("system", text) for text in system if text]
        messages += [message for turn in self.messages for message in turn.as_messages()]
        last = messages[-1]
        is_prefill = last == Message("assistant", last.content)
        return Conversation(
            tuple(messages[:-1] if is_prefill else messages),
            tuple(tool.as_tool() for tool in self.tools if tool.type == "custom"),
            self.variables("high" if thinks else "none"),
            prefill=last.content if is_prefill else "",
        )


class MessagesBody(CountBody, RequestBody):
    """A Messages request."""

    max_tokens: int = Field(description="The most tokens of the reply, reasoning included.")
    stop_sequences: Stops = Field(
        default=[], description="Strings that end the answer. No part of one is sent."
    )
    tool_choice: ToolUse = Field(default=ToolUse(), description="Whether the reply may or must call tools.")
    output_format: SentFormat = Field(
        default=SentFormat(), description="An older name for output_config.format."
    )

    def as_request(self, controls: ControlsName | None, default_budget: int | None) -> GenerationRequest:
        budget = self.thinking.budget_tokens if self.thinking else None
        if budget is None or self.thinking_budget is not None:
            budget = self.budget(self.output_config.effort)
        if budget is None and self.thinks_unasked(controls):
            budget = min(UNASKED_BUDGET if default_budget is None else default_budget, self.max_tokens // 2)
        return GenerationRequest(
            self.as_conversation(controls),
            self.sampling(self.max_tokens),
            self.stop_sequences,
            self.tool_choice.as_choice(),
            output_format=(self.output_config.format or self.output_format).as_format("output_config.format"),
            thinking_budget=budget,
            controls=self.controls,
        )
