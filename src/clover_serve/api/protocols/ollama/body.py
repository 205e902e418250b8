"""Ollama's chat and generate requests, as they are sent and as GenerationRequests."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from clover_serve.api.protocols.body import RequestBody
from clover_serve.api.protocols.logprobs import TopLogprobs
from clover_serve.api.protocols.ollama.context import read_context
from clover_serve.chat.conversation import Conversation
from clover_serve.chat.infill import Infill
from clover_serve.frontend.inputs.base import Many, Turns, Unbuilt, unsupported
from clover_serve.frontend.inputs.messages import MAX_IMAGES, SentMessage
from clover_serve.frontend.inputs.reply import ReplyFields, SystemField
from clover_serve.frontend.inputs.tools import ParallelCalls, SentTools, ToolChoiceField, declared
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest, RawPrompt
from clover_serve.util.durations import parse_duration

Duration = Annotated[
    float | None,
    BeforeValidator(
        lambda sent: parse_duration(sent) if isinstance(sent, str) else sent,
        json_schema_input_type=float | str | None,
    ),
]


class OllamaBody(RequestBody, ReplyFields):
    """What the two requests share."""

    stream: bool = Field(default=True, description="Send the reply as it grows, one JSON object to a line.")
    system: SystemField
    truncate: bool = Field(
        default=True, description="Leave out the oldest part of a prompt that is too long."
    )
    logprobs: bool = Field(default=False, description="Give each token's log-probability.")
    top_logprobs: TopLogprobs
    keep_alive: Duration = Field(
        default=None,
        description="How long the model stays in memory afterwards: seconds, or a duration such as `5m`. "
        "Negative: for ever.",
    )

    @property
    def idle_seconds(self) -> float | None:
        return math.inf if self.keep_alive is not None and self.keep_alive < 0 else self.keep_alive

    @property
    @abstractmethod
    def has_prompt(self) -> bool:
        """If not, the request only loads or unloads the model."""

    def as_request(self, loaded: LoadedModel) -> GenerationRequest:
        request: GenerationRequest = self.with_penalty_window().request_for(
            self._prompt(loaded),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            truncate=self.truncate,
            **self._more(),
        )
        return request

    @abstractmethod
    def _prompt(self, loaded: LoadedModel) -> Conversation | RawPrompt: ...

    def _more(self) -> dict[str, Any]:
        return {}


class ChatBody(OllamaBody):
    """A chat request."""

    messages: Turns[SentMessage] = Field(
        default=[], description="The conversation. A last message of the assistant's is continued."
    )
    tools: SentTools = Field(default=[])
    tool_choice: ToolChoiceField
    parallel_tool_calls: ParallelCalls

    @property
    def has_prompt(self) -> bool:
        return bool(self.messages)

    def _prompt(self, loaded: LoadedModel) -> Conversation:
        conversation = self.conversation_of(map(SentMessage.as_message, self.messages), declared(self.tools))
        return conversation.continuing() if conversation.can_continue else conversation

    def _more(self) -> dict[str, Any]:
        choice = self.tool_choice.as_choice(parallel=self.parallel_tool_calls)
        return {"tool_choice": replace(choice, best_effort=False)}


class GenerateBody(OllamaBody):
    """A generate request."""

    prompt: str = Field(default="", description="A user's message; with raw or suffix, text to continue.")
    messages: Annotated[Any, Unbuilt([], instead="use /api/chat")] = None
    images: Many[str] = Field(default=[], max_length=MAX_IMAGES, description="Images in base64.")
    context: Many[int] = Field(
        default=[], description="The `context` of the reply that this request follows."
    )
    suffix: str = Field(default="", description="The text after the reply, which then fills the gap.")
    raw: bool = Field(
        default=False, description="Use no chat template. Control strings are then control tokens."
    )

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.suffix or self.images)

    def _prompt(self, loaded: LoadedModel) -> Conversation | RawPrompt:
        if self.raw or self.suffix:
            if needs_template := next(
                (name for name in ("system", "images", "context") if getattr(self, name)), None
            ):
                raise unsupported(
                    f"{needs_template} needs the chat template; leave raw and suffix out.", needs_template
                )
            return Infill(self.prompt, self.suffix) if self.suffix else self.prompt
        history = read_context(self.context, loaded)
        history = [turn for turn in history if not (self.system and turn.role == "system")]
        user = SentMessage.model_validate({"role": "user", "content": self.prompt, "images": self.images})
        return self.conversation_of([*history, user.as_message()])
