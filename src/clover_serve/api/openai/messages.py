"""Chat Completions' messages and tools, as they are sent and as the conversation holds them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from clover_serve.api.openai.fields import Fields
from clover_serve.chat.conversation import JsonObject, Message, Role, Tool, ToolCall, read_arguments
from clover_serve.errors import RequestError

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Part(Fields):
    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))

    def as_text(self) -> str:
        if self.text is None and self.type != "text":
            # Images, and kinds that clients add later. Agents resend history, so a refusal would be for good.
            return f"[{self.type} omitted]"
        return self.text or ""


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"text": content}]
    if isinstance(content, list):
        return [{"text": part} if isinstance(part, str) else part for part in content]
    return content


class CalledFunction(Fields):
    name: str = ""
    arguments: Any = None

    def as_call(self) -> ToolCall:
        arguments = read_arguments(self.arguments) if isinstance(self.arguments, str) else self.arguments
        return ToolCall(self.name, arguments if isinstance(arguments, dict) else {})


class SentCall(Fields):
    function: CalledFunction | None = None


class SentMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = Field(default_factory=list)
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[SentCall] = Field(default_factory=list)

    def as_message(self) -> Message:
        return Message(
            _ROLES[self.role],
            "".join(part.as_text() for part in self.content),
            self.reasoning,
            tuple(call.function.as_call() for call in self.tool_calls if call.function),
        )


class DeclaredFunction(Fields):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class SentTool(Fields):
    type: str = "function"
    function: DeclaredFunction | None = None

    def as_tool(self) -> Tool | None:
        """None for a hosted tool, such as web search, which only its provider could run."""
        if self.type != "function":
            return None
        if self.function is None:
            raise RequestError("A function tool needs a `function` object with its name.", param="tools")
        return Tool(self.function.name, self.function.description, self.function.parameters)
