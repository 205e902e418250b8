"""A Responses request, as it is sent and as a GenerationRequest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.conversation import (
    Conversation,
    JsonObject,
    Message,
    Tool,
    ToolCall,
    qualified,
    read_arguments,
)
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.frontend.inputs.fields import (
    BodyObject,
    ContentParts,
    Many,
    Schema,
    SentFormat,
    ThinkingFields,
    Turns,
    message_of,
    or_text,
    text_of,
)
from clover_serve.frontend.inputs.messages import ROLES
from clover_serve.frontend.inputs.options import ToolChoiceFields
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

CUSTOM_PARAMETERS: JsonObject = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
"""A custom tool takes free text. The model knows only functions, so it is shown one with a single string."""


class Item(BodyObject):
    """An item of the history. One of an unknown type records the work of a hosted tool, and is skipped."""

    known_types = (
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    )

    type: str = Field(
        default="message",
        description="`message`, `reasoning`, `item_reference`, a call such as `function_call`, or its output.",
    )
    role: Literal["system", "developer", "user", "assistant"] = Field(
        default="user", description="Who speaks a message."
    )
    content: ContentParts = Field(default=[], description="The text or parts of a message, or of reasoning.")
    summary: ContentParts = Field(default=[], description="Stands for reasoning that has no content.")
    call_id: str = Field(default="", description="What pairs a call with its output.")
    name: str = Field(default="", description="The tool that was called.")
    namespace: str | None = Field(default=None, description="That tool's namespace.")
    arguments: Any = Field(
        default=None, description="A function call's arguments: an object, or its JSON text."
    )
    input: str = Field(default="", description="A custom tool call's text.")
    output: ContentParts = Field(default=[], description="A call's result.")

    def as_message(self) -> Message | None:
        match self.type:
            case "message":
                return message_of(ROLES[self.role], self.content, "" if self.role == "assistant" else "\n")
            case "reasoning":
                return Message("assistant", reasoning=text_of(self.content or self.summary))
            case "function_call" | "custom_tool_call":
                sent = self.arguments if self.type == "function_call" else {"input": self.input}
                call = ToolCall(qualified(self.namespace, self.name), read_arguments(sent), self.call_id)
                return Message("assistant", tool_calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return message_of("tool", self.output, call_id=self.call_id)
        return None


class Function(BodyObject):
    """A tool. One that only its provider could run, such as web search, is skipped."""

    known_types = ("function", "custom", "namespace")

    type: str = Field(
        default="function", description="`function`, `custom` or `namespace`. Any other tool is skipped."
    )
    name: str = Field(default="", description="What the model calls it by.")
    description: str | None = Field(default=None, description="What it does, for the model to read.")
    parameters: Schema | None = Field(default=None, description="A JSON Schema of its arguments.")
    strict: bool = Field(default=False, description="Make its calls fit that schema.")

    def as_tools(self, namespace: str | None = None) -> list[Tool]:
        if self.type not in ("function", "custom"):
            return []
        if not self.name:
            raise RequestError("A tool needs a name beside its type.", param="tools")
        parameters = CUSTOM_PARAMETERS if self.type == "custom" else self.parameters
        return [Tool(qualified(namespace, self.name), self.description, parameters, self.strict, namespace)]


class ToolOrNamespace(Function):
    tools: Many[Function] = Field(default=[], max_length=MAX_TOOLS, description="A namespace's tools.")

    def as_tools(self, namespace: str | None = None) -> list[Tool]:
        if self.type != "namespace":
            return super().as_tools()
        tools = [tool for function in self.tools for tool in function.as_tools(self.name)]
        if tools and self.description:  # the prompt has no place for a group, so its first tool speaks for it
            about = f"{tools[0].description or ''}\n\nAbout the {self.name} tools: {self.description}"
            tools[0] = replace(tools[0], description=about.lstrip())
        return tools


class Effort(BodyObject):
    effort: str | None = Field(default=None, description="`none` switches thinking off; low levels limit it.")


class Text(BodyObject):
    format: SentFormat = Field(default=SentFormat(), description="Make the answer JSON.")


class ResponsesBody(ToolChoiceFields, ThinkingFields, RequestBody):
    """A Responses request."""

    input: Annotated[Turns[Item], or_text(list[Item], "content")] = Field(
        description="A user's text, or the items of the conversation."
    )
    instructions: str | None = Field(
        default=None, description="The system message. It is not carried over to the next response."
    )
    tools: Many[ToolOrNamespace] = Field(
        default=[], max_length=MAX_TOOLS, description="What the model may call."
    )
    max_output_tokens: int | None = Field(
        default=None, description="The most tokens of the reply, reasoning included."
    )
    reasoning: Effort = Field(default=Effort(), description="How much the model thinks.")
    text: Text = Field(default=Text(), description="The form of the answer.")
    prompt_cache_key: str | None = Field(
        default=None, description="Lets a compaction request reuse the cache."
    )

    store: bool = Field(
        default=True, description="Keep the response in memory, for a later request to continue."
    )
    previous_response_id: str | None = Field(
        default=None, description="A stored response, whose input and output come before `input`."
    )

    def as_request(self) -> GenerationRequest:
        tools = tuple(tool for sent in self.tools for tool in sent.as_tools())
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"tools holds more than {MAX_TOOLS} functions; send fewer.", param="tools")
        system = [Message("system", self.instructions)] if self.instructions else []
        return GenerationRequest(
            Conversation((*system, *_turns(self.input)), tools, self.variables(self.reasoning.effort)),
            self.sampling(self.max_output_tokens),
            tool_choice=self.as_choice(),
            output_format=self.text.format.as_format("text.format"),
            thinking_budget=self.budget(self.reasoning.effort),
            conversation_key=self.prompt_cache_key,
            controls=self.controls,
        )


def _turns(items: Sequence[Item]) -> Iterator[Message]:
    """One turn of the assistant's comes back as several items: its reasoning, its text, and each call."""
    run: list[Message] = []
    for message in filter(None, map(Item.as_message, items)):
        starts_anew = message.role != "assistant" or (message.reasoning and run and not run[-1].reasoning)
        if run and starts_anew:
            yield _joined(run)
            run = []
        if message.role == "assistant":
            run.append(message)
        else:
            yield message
    if run:
        yield _joined(run)


def _joined(run: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(message.content for message in run if message.content),
        "\n\n".join(message.reasoning for message in run if message.reasoning),
        tuple(call for message in run for call in message.tool_calls),
    )
