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
from clover_serve.chat.thinking import Thinking
from clover_serve.frontend.inputs.base import (
    AnyCase,
    BodyObject,
    Many,
    Schema,
    Turns,
    Unbuilt,
    or_text,
    spelled,
)
from clover_serve.frontend.inputs.formats import OutputConfig
from clover_serve.frontend.inputs.parts import ContentPart, ContentParts, message_of
from clover_serve.frontend.inputs.reply import LIMIT_NAMES, ReplyFields
from clover_serve.frontend.inputs.tools import ParallelCalls, refuse_built_in
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

# Claude Code's first system block holds a fingerprint that changes, which would make every prompt a new one.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NOT_SPOKEN = ("thinking", "redacted_thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")

LIMIT_TO_THINK = 4096
UNASKED_BUDGET = 4096
"""Reasoning that the client did not ask for is a silence to it, so it takes at most this, or half the limit."""


class DeclaredTool(BodyObject):
    """A tool. A hosted one is skipped."""

    known_types = ("custom", "")

    type: str = Field(default="custom", description="`custom`, for a tool that the client runs.")
    name: str = Field(default="", description="What the model calls it by.")
    description: str | None = Field(default=None, description="What it does, for the model to read.")
    input_schema: Schema | None = Field(default=None, description="A JSON Schema of its arguments.")
    strict: bool = Field(default=False, description="Make its calls fit that schema.")

    def as_tools(self) -> list[Tool]:
        if self.type == "function":
            raise RequestError("That is a Chat Completions tool; give name and input_schema.", param="tools")
        if self.type not in self.known_types:
            refuse_built_in("" if "code_execution" in self.type else self.type)
            return []
        if not self.name:
            raise RequestError("A tool needs a name.", param="tools")
        return [Tool(self.name, self.description, self.input_schema, self.strict)]


class ChangedTool(BodyObject):
    """A tool that is added or withdrawn in mid-conversation."""

    name: str = Field(default="", description="A tool that was declared before.")
    definition: DeclaredTool | None = Field(default=None, description="A new one.")


class SentBlock(ContentPart):
    """A block of a turn: a part of a message, thinking, a call, its result, or a change to the tools."""

    known_types = (*ContentPart.known_types, *_NOT_SPOKEN)

    thinking: str = Field(default="", description="A `thinking` block's reasoning.")
    id: str = Field(default="", description="A `tool_use` block's id.")
    name: str = Field(default="", description="The tool that it calls.")
    input: Any = Field(default=None, description="Its arguments.")
    tool_use_id: str = Field(default="", description="The call that a `tool_result` block answers.")
    is_error: bool = Field(default=False, description="Show the result after `Error: `.")
    tool: ChangedTool = Field(default=ChangedTool(), description="Of a `tool_addition` or a `tool_removal`.")

    def as_result(self) -> Message:
        result = message_of("tool", self.content, call_id=self.tool_use_id)
        if not self.is_error:
            return result
        pieces = result.pieces and ("Error: ", *result.pieces)
        return replace(result, content=f"Error: {result.content}", pieces=pieces)


class SentTurn(BodyObject):
    """One turn of the conversation."""

    role: AnyCase[Literal["user", "assistant", "system"]] = Field(description="Who speaks.")
    content: Annotated[Many[SentBlock], or_text(list[SentBlock], "text")] = Field(
        default=[], description="Text, or a list of blocks."
    )
    output_config: OutputConfig = Field(default=OutputConfig(), description="Sets the effort from here on.")

    def as_messages(self) -> Iterator[Message]:
        spoken: list[ContentPart] = [block for block in self.content if block.type not in _NOT_SPOKEN]
        if self.role == "assistant":
            uses = [block for block in self.content if block.type == "tool_use"]
            calls = tuple(ToolCall(use.name, read_arguments(use.input), use.id) for use in uses)
            reasoning = "".join(block.thinking for block in self.content)
            yield message_of("assistant", spoken, "", reasoning=reasoning, tool_calls=calls)
            return
        yield from (block.as_result() for block in self.content if block.type == "tool_result")
        if spoken or not (self.content or self.role == "system"):
            yield message_of(self.role, spoken)


class ToolUse(BodyObject):
    """Whether the reply may or must call tools."""

    type: Literal["auto", "any", "tool", "none"] = Field(
        default="auto", description="The reply may call tools, must call any, must call one, or may not."
    )
    name: str = Field(default="", description="That one.")
    disable_parallel_tool_use: bool = Field(default=False, description="End the reply after one call.")

    def as_choice(self, *, parallel: bool) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False, best_effort=False)
        parallel &= not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel, best_effort=False)


class CountBody(RequestBody, ReplyFields):
    """A Messages request whose prompt is only counted, so it needs no limit."""

    messages: Turns[SentTurn] = Field(
        min_length=1, description="The conversation. A last message of the assistant's is continued."
    )
    system: ContentParts = Field(default=[], description="The system message.")
    tools: Many[DeclaredTool] = Field(
        default=[], max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: ToolUse = Field(default=ToolUse(), description="Whether the reply may or must call tools.")
    parallel_tool_calls: ParallelCalls
    thread: Annotated[Any, Unbuilt({"type": "create"}, instead="send the whole history")] = None
    compaction: Annotated[Any, Unbuilt(instead="ask the model for a summary")] = None

    def thinks_unasked(self, loaded: LoadedModel) -> bool:
        """Whether to think though the request does not ask: without that, Clover seldom calls its tools."""
        controls = (
            self.controls or loaded.controls or ("checkpoint" if self.accept == "threshold" else "agent")
        )
        chosen = self.as_thinking().enabled is not None or self.output_config.effort == "none"
        has_room = (self.max_tokens or 0) >= LIMIT_TO_THINK
        return controls == "agent" and has_room and not chosen and loaded.thinks and bool(self._tools())

    def as_conversation(self, loaded: LoadedModel) -> Conversation:
        system = [
            part.model_copy(update={"text": _BILLING_HEADER.sub("", part.text)}) if part.text else part
            for part in self.system
        ]
        messages = [each for part in system if (each := message_of("system", [part])).content]
        messages += [message for turn in self.messages for message in turn.as_messages()]
        prefill = ""
        if messages and messages[-1] == Message("assistant", messages[-1].content):
            prefill = messages.pop().content
        conversation: Conversation = self.model_copy(update={"system": []}).conversation_of(
            messages, self._tools()
        )
        conversation = (
            conversation.continuing()
            if conversation.can_continue and not prefill
            else replace(conversation, prefill=prefill)
        )
        unasked, efforts = (
            self.thinks_unasked(loaded),
            (turn.output_config.effort for turn in reversed(self.messages)),
        )
        thinking = (
            Thinking(effort=next(filter(None, efforts), None))
            .over(conversation.thinking)
            .over(Thinking(unasked))
        )
        if unasked and thinking.limit() is None and thinking.budget is None:
            budget = loaded.defaults.thinking.limit()
            most = UNASKED_BUDGET if budget is None else budget
            thinking = replace(thinking, budget=min(most, (self.max_tokens or 0) // 2))
        return replace(conversation, thinking=thinking)

    def _tools(self) -> list[Tool]:
        """Those that are declared or added, and not withdrawn."""
        tools = {tool.name: tool for sent in self.tools for tool in sent.as_tools()}
        withdrawn = set()
        for block in (block for turn in self.messages for block in turn.content):
            if block.type == "tool_removal":
                withdrawn.add(block.tool.name)
            elif block.type == "tool_addition":
                added = (
                    {tool.name: tool for tool in block.tool.definition.as_tools()}
                    if block.tool.definition
                    else {}
                )
                tools |= added
                withdrawn -= {block.tool.name, *added}
        return [tool for name, tool in tools.items() if name not in withdrawn]


class MessagesBody(CountBody):
    """A Messages request."""

    max_tokens: int = spelled(
        *dict.fromkeys(("max_tokens", *LIMIT_NAMES)),
        default=...,
        description="The most tokens of the reply, reasoning included.",
    )

    def as_request(self, loaded: LoadedModel) -> GenerationRequest:
        choice = self.tool_choice.as_choice(parallel=self.parallel_tool_calls)
        request: GenerationRequest = self.request_for(self.as_conversation(loaded), tool_choice=choice)
        return request
