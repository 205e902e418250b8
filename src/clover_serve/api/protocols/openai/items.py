"""A Responses request, as it is sent and as a GenerationRequest."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from clover_serve.api.protocols.body import RequestBody
from clover_serve.api.protocols.logprobs import TopLogprobs
from clover_serve.chat.conversation import (
    JsonObject,
    Message,
    Tool,
    ToolCall,
    cannot_see,
    qualified,
    read_arguments,
)
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.frontend.inputs.base import (
    AnyCase,
    BodyObject,
    Many,
    Turns,
    Unbuilt,
    or_text,
    text_within,
    unsupported,
)
from clover_serve.frontend.inputs.formats import TextOptions
from clover_serve.frontend.inputs.messages import ROLES
from clover_serve.frontend.inputs.parts import ContentParts, message_of, text_of
from clover_serve.frontend.inputs.reply import ReplyFields, SystemField, ThinkingOptions
from clover_serve.frontend.inputs.tools import (
    TOOL_SEARCH,
    ChosenTool,
    ParallelCalls,
    SentTools,
    ToolChoiceField,
    declared,
)
from clover_serve.frontend.request import GenerationRequest

LOGPROBS = "message.output_text.logprobs"


class CacheOptions(BodyObject):
    """How a request uses the cache."""

    prewarm: bool = Field(default=False, description="Only put the prompt in the cache.")


class ToolUpdate(BodyObject):
    """A change to the tools, from an item on. A list stands for `add`."""

    add: SentTools = Field(default=[])
    remove: Many[ChosenTool] = Field(default=[], max_length=MAX_TOOLS, description="Tools to withdraw.")
    replace: SentTools | None = Field(default=None, description="The only tools from here on.")

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, sent: Any) -> Any:
        return {"add": sent} if isinstance(sent, list) else sent

    def applied_to(self, tools: Sequence[Tool]) -> list[Tool]:
        gone = {tool.full_name for tool in self.remove}
        kept = tools if self.replace is None else declared(self.replace)
        return [*(tool for tool in kept if gone.isdisjoint((tool.name, tool.namespace))), *declared(self.add)]


class Item(BodyObject):
    """An item of the history. One of an unknown type records a hosted tool's work, and only its output is kept."""

    known_types = (
        *("message", "agent_message", "reasoning", "current_time_reminder"),
        *("additional_tools", "configuration_update"),
        *("function_call", "custom_tool_call", "tool_search_call"),
        *("function_call_output", "custom_tool_call_output", "tool_search_output"),
    )

    type: str = Field(
        default="message",
        description="`message`, `reasoning`, `item_reference`, `additional_tools`, a call, or a call's output.",
    )
    role: AnyCase[Literal["system", "developer", "user", "assistant"]] = Field(
        default="user", description="Who speaks a message."
    )
    content: ContentParts = Field(default=[], description="The text or parts of a message, or of reasoning.")
    summary: ContentParts = Field(default=[], description="Stands for reasoning that has no content.")
    call_id: str = Field(default="", description="What pairs a call with its output.")
    name: str = Field(default="", description="The tool that was called.")
    namespace: str | None = Field(default=None, description="That tool's namespace.")
    arguments: Any = Field(default=None, description="A call's arguments: an object, or its JSON text.")
    input: str = Field(default="", description="A custom tool call's text.")
    output: ContentParts = Field(default=[], description="A call's result.")
    execution: str = Field(default="client", description="A search for tools is shown if the client made it.")
    current_time: str = Field(default="", description="The time, of which the model is reminded.")
    tools: ToolUpdate = Field(default=ToolUpdate(), description="More tools, or a change to them.")
    reasoning: ThinkingOptions | None = Field(default=None, description="Takes the place of the request's.")
    text: TextOptions | None = Field(default=None, description="Takes the place of the request's.")

    tool_calls: Annotated[Any, Unbuilt([], instead="send function_call items")] = None

    @classmethod
    def _unknown(cls, kind: str, sent: JsonObject) -> JsonObject:
        if kind.startswith("input_"):  # a part that was sent without its message
            return {"content": [sent]}
        result = text_within(sent.get("output"))
        return {"type": "function_call_output", "output": result} if result else {"type": kind}

    def as_message(self) -> Message | None:
        match self.type:
            case "message" | "agent_message":
                return message_of(ROLES[self.role], self.content, "" if self.role == "assistant" else "\n")
            case "reasoning":
                return Message("assistant", reasoning=text_of(self.content or self.summary))
            case "function_call" | "custom_tool_call":
                sent = self.arguments if self.type == "function_call" else {"input": self.input}
                return self._call(qualified(self.namespace, self.name), sent)
            case "function_call_output" | "custom_tool_call_output":
                return message_of("tool", self.output, call_id=self.call_id)
            case "tool_search_call" if self.execution == "client":
                return self._call(TOOL_SEARCH, self.arguments)
            case "tool_search_output" if self.execution == "client":
                found = ", ".join(tool.name for tool in declared(self.tools.add)) or "none"
                return Message("tool", f"Tools that you can now call: {found}", call_id=self.call_id)
            case "current_time_reminder":
                return Message("system", f"The time is {self.current_time}.")
            case "compaction":
                return Message("user", cannot_see("summary of earlier turns", "another server encrypted it"))
            case "compaction_trigger":
                raise unsupported("This server compacts no history; ask the model for a summary.", "input")
        return None

    def _call(self, name: str, arguments: Any) -> Message:
        return Message("assistant", tool_calls=(ToolCall(name, read_arguments(arguments), self.call_id),))


class ResponsesBody(RequestBody, ReplyFields):
    """A Responses request."""

    input: Annotated[Turns[Item], or_text(list[Item], "content")] = Field(
        description="A user's text, or the items of the conversation."
    )
    system: SystemField
    tools: SentTools = Field(default=[])
    tool_choice: ToolChoiceField
    parallel_tool_calls: ParallelCalls
    prompt_cache_options: CacheOptions = Field(default=CacheOptions(), description="How to use the cache.")
    include: Many[str] = Field(default=[], description=f"With `{LOGPROBS}`, score each token of the text.")
    top_logprobs: TopLogprobs
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled", description="`auto` leaves out the oldest turns of a prompt that is too long."
    )
    prompt_cache_key: str | None = Field(
        default=None, description="Lets a compaction request reuse the cache."
    )
    store: bool = Field(
        default=True, description="Keep the response in memory, for a later request to continue."
    )
    previous_response_id: str | None = Field(
        default=None, description="A stored response, whose input and output come before `input`."
    )
    background: Annotated[Any, Unbuilt(False)] = None
    conversation: Annotated[Any, Unbuilt(instead="use previous_response_id")] = None
    prompt: Annotated[Any, Unbuilt(instead="use instructions")] = None

    _sent: JsonObject  # a Response repeats its request, and stores its items, as they were sent

    @model_validator(mode="wrap")
    @classmethod
    def _keeping_what_was_sent(cls, sent: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(sent)
        body._sent = sent
        return body

    def as_request(self) -> GenerationRequest:
        tools, body = list(declared(self.tools)), self.model_copy()
        for item in self.input:
            tools = item.tools.applied_to(tools) if item.tools.model_fields_set else tools
            body.reasoning, body.text = item.reasoning or body.reasoning, item.text or body.text
        body.max_tokens = 0 if self.prompt_cache_options.prewarm else self.max_tokens
        return body.request_for(
            body.conversation_of(_turns(self.input), tools),
            logprobs=self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None,
            tool_choice=self.tool_choice.as_choice(parallel=self.parallel_tool_calls),
            truncate=self.truncation == "auto",
            conversation_key=self.prompt_cache_key,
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
