"""The chat format's messages, and a whole request in that format."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from clover_serve.chat.conversation import Conversation, Message, Role, ToolCall, read_arguments
from clover_serve.frontend.inputs.base import (
    AnyCase,
    BodyObject,
    Many,
    Turns,
    spelled,
    text_within,
    unsupported,
)
from clover_serve.frontend.inputs.parts import ContentPart, ContentParts, Source, message_of
from clover_serve.frontend.inputs.reply import ReplyFields, SystemField
from clover_serve.frontend.inputs.tools import Nested, ParallelCalls, SentTools, ToolChoiceField, declared
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

MAX_IMAGES = 1024  # in one message

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class SentCall(Nested):
    """A tool call in an earlier turn. All but its `id` is under `function` or `custom`."""

    id: str = Field(default="", description="What the call's result names in tool_call_id.")
    name: str = Field(default="", description="The tool's name.")
    arguments: Any = Field(default=None, description="A function's arguments: an object, or its JSON text.")
    input: str | None = Field(default=None, description="A custom tool's input.")

    def as_call(self) -> ToolCall:
        arguments = read_arguments(self.arguments) if self.input is None else {"input": self.input}
        return ToolCall(self.name, arguments, self.id)


class SentMessage(BodyObject):
    """One turn of the conversation."""

    role: AnyCase[Literal["system", "developer", "user", "assistant", "tool", "function"]] = Field(
        description="Who speaks. `developer` is `system`, and `function` is `tool`."
    )
    content: ContentParts = spelled("content", "parts", default=[], description="Text, or a list of parts.")
    refusal: str = Field(default="", description="An earlier refusal, which is read as text.")
    images: Many[str] = Field(
        default=[], max_length=MAX_IMAGES, description="Images in base64, before the text."
    )
    reasoning_content: str = Field(default="", description="An assistant's reasoning.")
    reasoning: Annotated[str, BeforeValidator(text_within)] = spelled(
        "reasoning", "thinking", default="", description="The same."
    )
    tool_calls: Many[SentCall] = Field(default=[], description="The calls that an assistant made.")
    function_call: SentCall | None = Field(default=None, description="One call, in OpenAI's older form.")
    tool_call_id: str = Field(default="", description="The call that a tool's message answers.")
    name: str = spelled("tool_name", "name", default="", description="The tool whose call it answers.")

    def as_message(self) -> Message:
        role, calls = ROLES[self.role], (*self.tool_calls, self.function_call)
        images = [ContentPart(type="image", source=Source(data=image)) for image in self.images]
        return message_of(
            role,
            [*images, *self.content, *([ContentPart(text=self.refusal)] if self.refusal else [])],
            "",  # the templates join this format's parts with nothing between them
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=tuple(call.as_call() for call in calls if call and call.name),
            call_id=self.tool_call_id,
            tool_name=self.name if role == "tool" else "",
        )


class ChatFields(ReplyFields):
    """A request for the assistant's next turn."""

    messages: Turns[SentMessage] = Field(min_length=1, description="The conversation so far.")
    system: SystemField
    tools: SentTools = Field(default=[])
    tool_choice: ToolChoiceField
    parallel_tool_calls: ParallelCalls
    continue_final_message: bool = Field(
        default=False,
        description="Go on with the last message, which is the assistant's, from where it ends.",
    )
    add_generation_prompt: bool | None = Field(
        default=None, description="If given, the opposite of continue_final_message."
    )

    def as_conversation(self) -> Conversation:
        conversation = self.conversation_of(map(SentMessage.as_message, self.messages), declared(self.tools))
        if not self.continue_final_message:
            return conversation
        if not conversation.can_continue:
            fault = "Only an assistant's message with no tool calls can be continued; end on one."
            raise RequestError(fault, param="continue_final_message")
        return conversation.continuing()

    def chat_request(self, **more: Any) -> GenerationRequest:
        if self.add_generation_prompt == self.continue_final_message:
            fault = "add_generation_prompt must be the opposite of continue_final_message; leave it out."
            raise unsupported(fault, "add_generation_prompt")
        choice = self.tool_choice.as_choice(parallel=self.parallel_tool_calls)
        return self.request_for(self.as_conversation(), tool_choice=choice, **more)
