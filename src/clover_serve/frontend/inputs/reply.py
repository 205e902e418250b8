"""The fields that shape a reply. Every generating route and the Python API take them all, in every spelling."""

from collections.abc import Iterable
from dataclasses import fields
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from clover_serve.chat.conversation import Conversation, JsonObject, Message, Tool
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.chat.thinking import OFF, Effort, Thinking
from clover_serve.core import ControlsName, SamplingParams
from clover_serve.frontend.inputs.base import AnyCase, BodyObject, Many, spelled
from clover_serve.frontend.inputs.formats import FormatFields
from clover_serve.frontend.inputs.parts import ContentParts, message_of
from clover_serve.frontend.inputs.unbuilt import UNBUILT
from clover_serve.frontend.request import GenerationRequest, RawPrompt
from clover_serve.util.errors import RequestError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 1024
PENALTY_WINDOW = 64  # the default of repeat_last_n in Ollama and llama-server

LIMIT_NAMES = (
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "num_predict",
    "max_tokens",
    "max_new_tokens",
)
_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
# What each of llama-server's samplers is set to, if `samplers` leaves it out.
_SWITCHED_OFF: dict[str, dict[str, Any]] = {
    "penalties": _PENALTIES,
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
}
_OPTIONS: dict[str, Any] = {
    option.name: (option.type, Field(option.default, description=option.metadata["about"]))
    for option in fields(SamplingParams)
    if "about" in option.metadata
}
_UNBUILT: dict[str, Any] = {name: (Annotated[Any, marker], None) for name, marker in UNBUILT.items()}

Stops = Annotated[Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
OneOrMoreStops = Annotated[
    Stops,
    BeforeValidator(
        lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | Stops
    ),
]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)] | None],
    Field(max_length=MAX_BIASES),
    BeforeValidator(lambda sent: {} if sent == [] else sent),  # llama-server's default
]


SystemField = Annotated[
    ContentParts, spelled("system", "instructions", default=[], description="The system message.")
]


class ThinkingOptions(BodyObject):
    """`reasoning` or `thinking`, as OpenAI, Anthropic and OpenRouter take them."""

    type: AnyCase[str] | None = Field(
        default=None, description="Any type but `disabled` switches thinking on."
    )
    enabled: bool | None = Field(default=None, description="Switches thinking on or off.")
    effort: AnyCase[str] | None = Field(
        default=None, description="`none` switches it off; low levels limit it."
    )
    budget_tokens: int | None = spelled(
        "budget_tokens", "max_tokens", ge=-1, description="The most tokens of it."
    )

    def as_thinking(self) -> Thinking:
        enabled = self.enabled if self.type is None else self.type not in OFF
        wanted = Thinking(enabled, budget=self.budget_tokens).over(Thinking.at(self.effort))
        if self.effort in OFF:
            return Thinking.at(self.effort)
        return wanted.over(Thinking(enabled=True)) if self.budget_tokens else wanted


def _thinking_options(sent: Any) -> Any:
    return (
        {"enabled": sent} if isinstance(sent, bool) else {"effort": sent} if isinstance(sent, str) else sent
    )


SentThinking = Annotated[
    ThinkingOptions,
    BeforeValidator(
        _thinking_options, json_schema_input_type=ThinkingOptions | bool | Effort | Literal["on", "off"]
    ),
]


class ReplyFields(create_model("Tabled", __base__=FormatFields, **_OPTIONS, **_UNBUILT)):  # type: ignore[misc]
    """The options of SamplingParams under their own names, and the limit, the format and the thinking."""

    max_tokens: int | None = spelled(
        *LIMIT_NAMES, description="The most tokens of the reply, reasoning included. 0 only reads the prompt."
    )
    stop: OneOrMoreStops = spelled(
        "stop",
        "stop_sequences",
        default=[],
        description="Strings that end the answer. No part of one is sent.",
    )
    repetition_penalty: float | None = spelled(
        "repetition_penalty", "repeat_penalty", description="Divides the logit of a token that has been used."
    )
    logit_bias: Biases = Field(default={}, description="Token ids, each with a number to add to its logit.")
    samplers: Many[str] | None = Field(
        default=None,
        max_length=64,
        description="As in llama-server: the defaults of those not listed are off.",
    )
    controls: ControlsName | None = Field(
        default=None,
        description="`agent` fits the model's default penalties and bonuses to long turns with tools. "
        "`checkpoint` applies them as its authors do.",
    )

    reasoning_effort: AnyCase[str] | None = Field(
        default=None, description="`none` switches thinking off; low levels limit it."
    )
    reasoning: SentThinking = Field(default=ThinkingOptions(), description="Whether and how much to think.")
    thinking: SentThinking = Field(default=ThinkingOptions(), description="The same, as Anthropic spells it.")
    think: AnyCase[Literal[True, False, Effort]] | None = spelled(
        "think", "enable_thinking", description="Switches thinking on or off, or gives a level of effort."
    )
    thinking_budget: int | None = spelled(
        *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget"),
        *("reasoning_budget_tokens", "max_thinking_tokens"),
        ge=-1,
        description="The most tokens of reasoning. -1: no limit.",
    )
    chat_template_kwargs: JsonObject = Field(
        default={}, description="Variables for the template, such as enable_thinking."
    )

    options: JsonObject = Field(default={}, description="Any of these fields, where Ollama puts them.")

    @model_validator(mode="before")
    @classmethod
    def _gathered(cls, sent: Any) -> Any:
        """The fields with those of `options`, less the values that stand for none."""
        if not isinstance(sent, dict):
            return sent
        options = sent["options"] if isinstance(sent.get("options"), dict) else {}
        sent = sent | {name: value for name, value in options.items() if name in _NAMES and value is not None}
        if isinstance(limit := sent.get("num_predict"), int | float) and limit <= 0:
            sent["num_predict"] = -1
        has_limit = any(sent.get(name) not in (None, -1) for name in LIMIT_NAMES)
        return {
            name: value
            for name, value in sent.items()
            if not ((value == "" and name in _NAMES) or (has_limit and value == -1 and name in LIMIT_NAMES))
        }

    def as_thinking(self) -> Thinking:
        """Where fields disagree, the first of these wins."""
        switch = self.chat_template_kwargs.get("enable_thinking")
        asked = [
            Thinking(switch if isinstance(switch, bool) else None, budget=self.thinking_budget),
            Thinking.at(self.reasoning_effort),
            self.reasoning.as_thinking(),
            self.thinking.as_thinking(),
            Thinking.at(self.think),
            Thinking(effort=self.output_config.effort),
        ]
        return reduce(Thinking.over, asked)

    def conversation_of(self, messages: Iterable[Message], tools: Iterable[Tool] = ()) -> Conversation:
        """A tool that is declared again takes the place of its first declaration."""
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) > MAX_TOOLS:
            raise RequestError(f"tools holds more than {MAX_TOOLS} functions; send fewer.", param="tools")
        variables = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        turns = list(messages)
        # Open WebUI sends its system message both ways.
        if (system := message_of("system", self.system or [])).content and turns[:1] != [system]:
            turns.insert(0, system)
        return Conversation(tuple(turns), tuple(by_name.values()), variables, thinking=self.as_thinking())

    def request_for(
        self,
        prompt: Conversation | RawPrompt,
        *,
        logprobs: int | None = None,
        **more: Any,
    ) -> GenerationRequest:
        """`more` is what the route's own fields ask for."""
        return GenerationRequest(
            prompt,
            self._sampling(logprobs),
            self.stop,
            output_format=self.as_format(),
            raw_thinking_budget=None if isinstance(prompt, Conversation) else self.as_thinking().limit(),
            controls=self.controls,
            **more,
        )

    def with_penalty_window(self) -> Self:
        """The same fields as Ollama and llama-server read them: a penalty covers the last 64 tokens, and 0 is none."""
        asks = any(getattr(self, name) not in (None, 0, neutral) for name, neutral in _PENALTIES.items())
        changes = {"repeat_last_n": PENALTY_WINDOW} if asks and self.repeat_last_n is None else {}
        changed: Self = self.model_copy(
            update=changes | ({"repetition_penalty": 1} if self.repetition_penalty == 0 else {})
        )
        return changed

    def _sampling(self, logprobs: int | None) -> SamplingParams:
        unlisted = _SWITCHED_OFF.keys() - self.samplers if self.samplers else ()
        off = {name: value for sampler in unlisted for name, value in _SWITCHED_OFF[sampler].items()}
        biases = tuple({int(token): bias for token, bias in self.logit_bias.items() if bias}.items())
        options = {name: getattr(self, name) for name in _OPTIONS}
        sent = SamplingParams(**options, max_tokens=self.max_tokens, logprobs=logprobs, logit_bias=biases)
        return sent.with_defaults(SamplingParams(**off))


_NAMES = ReplyFields.names()
