"""Ollama's chat and generate requests, as they are sent and as GenerationRequests."""

import math
import re
from abc import abstractmethod
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from clover_serve.chat.conversation import Conversation, Message
from clover_serve.chat.formats import JsonFormat
from clover_serve.chat.infill import Infill
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.core import MAX_LOGPROBS
from clover_serve.frontend.inputs.fields import (
    BodyObject,
    ContentPart,
    Many,
    SamplingFields,
    Schema,
    ThinkingFields,
    Turns,
    unsupported,
)
from clover_serve.frontend.inputs.messages import SentMessage, SentTool
from clover_serve.frontend.inputs.options import OneOrMoreStops
from clover_serve.frontend.request import GenerationRequest, RawPrompt
from clover_serve.util.errors import RequestError

MAX_IMAGES = 1024  # in one message
MAX_NAME = 4096  # of a model, which every line of a stream repeats

_UNITS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_DURATION = re.compile(rf"[-+]?(?:(?:{_TERM})+|[0-9]+)")


def _seconds(duration: Any) -> Any:
    """A duration as Go writes it, such as `1h30m`, or a bare number of seconds."""
    if not isinstance(duration, str):
        return duration
    if len(duration) > 64 or not _DURATION.fullmatch(duration):
        raise ValueError('give seconds, or a duration such as "5m"')
    terms = re.findall(_TERM, duration) or [(duration.lstrip("+-"), "s")]
    return sum(float(count) * _UNITS[unit] for count, unit in terms) * (-1.0 if duration[0] == "-" else 1.0)


def _schema(sent: Any) -> Any:
    if isinstance(sent, str) and sent not in ("", "json"):
        raise ValueError('give "json", or a JSON Schema')
    return {"type": "object"} if sent == "json" else None if sent == "" else sent


Images = Annotated[Many[str], Field(max_length=MAX_IMAGES, description="Images in base64.")]


class ModelOptions(SamplingFields):
    """Sampling. Options that size or load a model, such as num_ctx, are the server's own flags here."""

    num_predict: int | None = Field(default=None, description="The most tokens of the reply. -1: no limit.")
    stop: OneOrMoreStops = Field(default=[])


class OllamaMessage(SentMessage):
    """One turn of the conversation."""

    thinking: str = Field(default="", description="An assistant's reasoning.")
    images: Images = Field(default=[])

    def as_message(self) -> Message:
        images = [_image_part(image) for image in self.images]
        changes = {
            "content": [*images, *self.content],
            "reasoning_content": self.thinking or self.reasoning_content,
        }
        return SentMessage.as_message(self.model_copy(update=changes))


def _image_part(image: str) -> ContentPart:
    return ContentPart(type="image", source=image if image.startswith("data:") else {"data": image})


class Lifetime(BodyObject):
    """Which model is wanted, and for how long. A request with no prompt asks for nothing else."""

    model: str = Field(
        default="", max_length=MAX_NAME, description="Any name, unless the server switches models."
    )
    keep_alive: Annotated[
        float | None, BeforeValidator(_seconds, json_schema_input_type=float | str | None)
    ] = Field(
        default=None,
        description="How long the model stays in memory afterwards: seconds, or a duration such as `5m`. "
        "Negative: for ever.",
    )

    @property
    def idle_seconds(self) -> float | None:
        return math.inf if self.keep_alive is not None and self.keep_alive < 0 else self.keep_alive


class OllamaBody(ThinkingFields, Lifetime):
    """What the two requests share."""

    stream: bool = Field(default=True, description="Send the reply as it grows, one JSON object to a line.")
    options: ModelOptions = Field(default=ModelOptions(), description="How the reply is sampled.")
    format: Annotated[Schema | None, BeforeValidator(_schema, json_schema_input_type=str | Schema | None)] = (
        Field(default=None, description="`json`, or a JSON Schema that the answer fits.")
    )
    truncate: bool = Field(
        default=True, description="Leave out the oldest part of a prompt that is too long."
    )
    logprobs: bool = Field(default=False, description="Give each token's log-probability.")
    top_logprobs: int = Field(
        default=0, ge=0, le=MAX_LOGPROBS, description="And those of this many alternatives."
    )

    def as_request(self) -> GenerationRequest:
        options, limit = self.options, self.options.num_predict
        return GenerationRequest(
            self._prompt(),
            options.sampling(
                -1 if limit is not None and limit <= 0 else limit,
                logprobs=self.top_logprobs if self.logprobs else None,
            ),
            options.stop,
            output_format=None if self.format is None else JsonFormat(self.format, param="format"),
            thinking_budget=self.budget(None),
            truncate=self.truncate,
            controls=options.controls,
        )

    @abstractmethod
    def _prompt(self) -> Conversation | RawPrompt: ...


class ChatBody(OllamaBody):
    """A chat request."""

    messages: Turns[OllamaMessage] = Field(
        default=[], description="The conversation. A last message of the assistant's is continued."
    )
    tools: Many[SentTool] = Field(default=[], max_length=MAX_TOOLS, description="What the model may call.")

    def _prompt(self) -> Conversation:
        conversation = Conversation(
            tuple(message.as_message() for message in self.messages),
            tuple(tool.as_tool() for tool in self.tools if tool.type == "function"),
            self.variables(None),
        )
        return conversation.continuing() if conversation.can_continue else conversation


class GenerateBody(OllamaBody):
    """A generate request."""

    prompt: str = Field(default="", description="A user's message; with raw or suffix, text to continue.")
    system: str = Field(default="", description="The system message.")
    images: Images = Field(default=[])
    suffix: str = Field(default="", description="The text after the reply, which then fills the gap.")
    raw: bool = Field(
        default=False, description="Use no chat template. Control strings are then control tokens."
    )

    def _prompt(self) -> Conversation | RawPrompt:
        if self.raw and self.system:
            raise RequestError("A raw prompt has no template to hold system; leave one out.", param="system")
        if (self.raw or self.suffix) and self.images:
            raise unsupported("Images need the chat template; leave raw and suffix out.", "images")
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if self.raw:
            return self.prompt
        user = OllamaMessage.model_validate({"role": "user", "content": self.prompt, "images": self.images})
        system = [Message("system", self.system)] if self.system else []
        return Conversation((*system, user.as_message()), variables=self.variables(None))
