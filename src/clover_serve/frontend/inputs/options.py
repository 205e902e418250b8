"""The chat format's options for a reply, `tool_choice` among them, and a whole request in that format."""

from dataclasses import replace
from typing import Annotated, get_args

from pydantic import BeforeValidator, Field, model_validator

from clover_serve.chat.choice import CallMode, ToolChoice
from clover_serve.chat.conversation import Conversation, qualified
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.frontend.inputs.fields import (
    BodyObject,
    Many,
    SamplingFields,
    Schema,
    SentFormat,
    Stops,
    unsupported,
)
from clover_serve.frontend.inputs.guided import GuidedFields
from clover_serve.frontend.inputs.messages import History
from clover_serve.frontend.request import GenerationRequest, RawPrompt

MAX_BIASES = 1024

OneOrMoreStops = Annotated[
    Stops,
    BeforeValidator(
        lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | Stops
    ),
    Field(description="Strings that end the answer. No part of one is sent."),
]


class NamedSchema(BodyObject):
    """The wrapper around a schema. Its name is not used."""

    schema_: Schema | None = Field(
        default=None, alias="schema", description="A JSON Schema. The model is not shown it."
    )
    strict: bool = Field(default=False, description="Refuse a schema that can be enforced only in part.")


class ResponseFormat(SentFormat):
    """An output format whose schema may be under `json_schema`."""

    json_schema: NamedSchema | None = Field(
        default=None, description="The schema, where Chat Completions puts it."
    )

    @model_validator(mode="after")
    def _unwrap(self) -> "ResponseFormat":
        if self.json_schema:
            self.schema_ = self.json_schema.schema_
            self.strict |= self.json_schema.strict
        return self


class ReplyFields(GuidedFields, SamplingFields):
    """The limit, the stop strings and the format of a reply."""

    max_tokens: int | None = Field(
        default=None,
        description="The most tokens of the reply, reasoning included. With a raw prompt, 0 only reads it.",
    )
    max_completion_tokens: int | None = Field(
        default=None, description="Another name for max_tokens, and the one that wins."
    )
    stop: OneOrMoreStops = Field(default=[])
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)] | None
    ] = Field(
        default={}, max_length=MAX_BIASES, description="Token ids, each with a number to add to its logit."
    )
    response_format: ResponseFormat = Field(default=ResponseFormat(), description="Make the answer JSON.")

    def request_for(self, prompt: Conversation | RawPrompt, logprobs: int | None = None) -> GenerationRequest:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        biases = tuple({int(token): bias for token, bias in self.logit_bias.items() if bias}.items())
        return GenerationRequest(
            prompt,
            self.sampling(limit, logit_bias=biases, logprobs=logprobs),
            self.stop,
            output_format=self.response_format.as_format("response_format") or self.guided_format(),
            controls=self.controls,
        )


class Named(BodyObject):
    """A reference to a function."""

    name: str = Field(default="", description="The function's name.")


class ChosenTool(Named):
    """A tool that is chosen. Chat Completions puts the name under `function`, and Responses beside the type."""

    type: str = Field(
        default="function", description="`function` or `custom`; in tool_choice, also `allowed_tools`."
    )
    function: Named | None = Field(
        default=None, description="The function, where Chat Completions puts its name."
    )
    namespace: str | None = Field(default=None, description="The function's namespace.")

    def full_name(self) -> str:
        return qualified(self.namespace, (self.function or self).name)


class AllowedTools(BodyObject):
    """The only tools that the reply may call."""

    mode: CallMode = Field(default="auto", description="Whether the reply may or must call one.")
    tools: Many[ChosenTool] = Field(
        default=[], max_length=MAX_TOOLS, description="The only tools that it may call."
    )


class SentChoice(ChosenTool, AllowedTools):
    """`tool_choice`, in any of its forms."""

    allowed_tools: AllowedTools | None = Field(
        default=None, description="`mode` and `tools`, where Chat Completions puts them."
    )

    def as_choice(self, *, parallel: bool) -> ToolChoice:
        if self.type in ("function", "custom"):
            return ToolChoice("required", (self.full_name(),), parallel=False)
        if self.type == "allowed_tools":
            allowed = self.allowed_tools or self
            names = tuple(tool.full_name() for tool in allowed.tools if tool.type in ("function", "custom"))
            return ToolChoice(allowed.mode, names, parallel)
        if mode := next((mode for mode in get_args(CallMode) if mode == self.type), None):
            return ToolChoice(mode, parallel=parallel)
        raise unsupported(
            "tool_choice must be auto, none, required, a function or allowed_tools.", "tool_choice"
        )


class ToolChoiceFields(BodyObject):
    """Whether the reply may or must call tools, and how many."""

    tool_choice: Annotated[
        SentChoice,
        BeforeValidator(
            lambda choice: {"type": choice} if isinstance(choice, str) else choice,
            json_schema_input_type=CallMode | SentChoice,
        ),
    ] = Field(
        default_factory=lambda: SentChoice(type="auto"),
        description="Whether the reply may call tools, must, or must call a certain one.",
    )
    parallel_tool_calls: bool = Field(default=True, description="If false, the reply ends after one call.")

    def as_choice(self) -> ToolChoice:
        return self.tool_choice.as_choice(parallel=self.parallel_tool_calls)


class ChatFields(ReplyFields, ToolChoiceFields, History):
    """A request for the assistant's next turn."""

    def chat_request(self, logprobs: int | None = None) -> GenerationRequest:
        if self.add_generation_prompt == self.continue_final_message:
            fault = "add_generation_prompt must be the opposite of continue_final_message; leave it out."
            raise unsupported(fault, "add_generation_prompt")
        return replace(
            self.request_for(self.as_conversation(), logprobs),
            tool_choice=self.as_choice(),
            thinking_budget=self.budget(self.reasoning_effort),
        )
