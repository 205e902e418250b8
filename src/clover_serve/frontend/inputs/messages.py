"""The chat format's messages and tools, as they are sent and as the conversation holds them."""

from typing import Any, Literal

from pydantic import Field

from clover_serve.chat.conversation import Conversation, Message, Role, Tool, ToolCall, read_arguments
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.frontend.inputs.fields import (
    BodyObject,
    ContentParts,
    EffortLevel,
    Lenient,
    Many,
    Schema,
    ThinkingFields,
    Turns,
    message_of,
)
from clover_serve.util.errors import RequestError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class CalledFunction(BodyObject):
    """A function that was called, with its arguments as JSON text or an object."""

    name: str = Field(default="", description="The function's name.")
    arguments: Any = Field(default=None, description="An object, or its JSON text.")


class SentCall(BodyObject):
    """A tool call in an earlier turn."""

    id: str = Field(default="", description="What the call's result names in tool_call_id.")
    function: CalledFunction | None = Field(default=None, description="What was called.")


class SentMessage(BodyObject):
    """One turn of the conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = Field(
        description="Who speaks. `developer` is `system`, and `function` is `tool`."
    )
    content: ContentParts = Field(default=[], description="Text, or a list of parts.")
    reasoning_content: str = Field(default="", description="An assistant's reasoning.")
    reasoning: str = Field(default="", description="Another name for reasoning_content.")
    tool_calls: Many[SentCall] = Field(default=[], description="The calls that an assistant made.")
    tool_call_id: str = Field(default="", description="The call that a tool's message answers.")

    def as_message(self) -> Message:
        calls = tuple(
            ToolCall(call.function.name, read_arguments(call.function.arguments), call.id)
            for call in self.tool_calls
            if call.function
        )
        reasoning = self.reasoning_content or self.reasoning
        # The templates join this format's parts with nothing between them.
        return message_of(
            ROLES[self.role],
            self.content,
            "",
            reasoning=reasoning,
            tool_calls=calls,
            call_id=self.tool_call_id,
        )


class DeclaredFunction(BodyObject):
    """A function that the model may call."""

    name: str = Field(description="What the model calls it by.")
    description: str | None = Field(default=None, description="What it does, for the model to read.")
    parameters: Schema | None = Field(default=None, description="A JSON Schema of its arguments.")
    strict: bool = Field(default=False, description="Make its calls fit that schema.")


class SentTool(BodyObject):
    """A tool. One of any `type` but `function` is skipped."""

    known_types = ("function",)

    type: str = Field(default="function", description="A tool of any type but `function` is skipped.")
    function: DeclaredFunction | None = Field(default=None, description="The function.")

    def as_tool(self) -> Tool:
        if (function := self.function) is None:
            raise RequestError("A function tool needs a `function` object with its name.", param="tools")
        return Tool(function.name, function.description, function.parameters, function.strict)


class ReasoningOptions(BodyObject):
    """`reasoning`, as Ollama and OpenRouter take it."""

    enabled: bool | None = Field(default=None, description="Switches thinking on or off.")
    effort: EffortLevel | None = Field(default=None, description="As reasoning_effort.")
    max_tokens: int | None = Field(default=None, ge=0, description="The most tokens of reasoning.")


class History(ThinkingFields):
    """The fields that make the prompt."""

    messages: Turns[SentMessage] = Field(min_length=1, description="The conversation so far.")
    tools: Many[SentTool] = Field(default=[], max_length=MAX_TOOLS, description="What the model may call.")
    reasoning_effort: str | None = Field(
        default=None, description="`none` switches thinking off; low levels limit it."
    )
    reasoning: Lenient[ReasoningOptions | bool | EffortLevel | Literal["on", "off"]] = Field(
        default=None, description="Another way to switch thinking, or to give its effort or its limit."
    )

    continue_final_message: bool = Field(
        default=False,
        description="Go on with the last message, which is the assistant's, from where it ends.",
    )
    add_generation_prompt: bool | None = Field(
        default=None, description="If given, the opposite of continue_final_message."
    )

    @property
    def other_effort(self) -> str | None:
        match self.reasoning:
            case False | "off" | ReasoningOptions(enabled=False):
                asked: str | None = "none"
            case ReasoningOptions(effort=str(level)):
                asked = level
            case True | "on" | ReasoningOptions(enabled=True):
                asked = "high"
            case other:
                asked = other if isinstance(other, str) else None
        return super().other_effort or asked

    def budget(self, effort: str | None) -> int | None:
        limit = self.reasoning.max_tokens if isinstance(self.reasoning, ReasoningOptions) else None
        return limit if limit is not None and self.thinking_budget is None else super().budget(effort)

    def as_conversation(self) -> Conversation:
        conversation = Conversation(
            tuple(message.as_message() for message in self.messages),
            tuple(tool.as_tool() for tool in self.tools if tool.type == "function"),
            self.variables(self.reasoning_effort),
        )
        if not self.continue_final_message:
            return conversation
        if not conversation.can_continue:
            fault = "Only an assistant's message with no tool calls can be continued; end on one."
            raise RequestError(fault, param="continue_final_message")
        return conversation.continuing()
