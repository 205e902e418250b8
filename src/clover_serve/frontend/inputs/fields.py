"""The request fields that the protocols and the Python API share. The engine checks their ranges."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from clover_serve.chat.conversation import JsonObject, Message, Role, SentImage
from clover_serve.chat.formats import JsonFormat
from clover_serve.chat.limits import MAX_HISTORY, MAX_SCHEMA_BYTES
from clover_serve.core import ControlsName, SamplingParams
from clover_serve.frontend.defaults import EFFORT_BUDGETS
from clover_serve.util.errors import RequestError

T = TypeVar("T")

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

IMAGE_TYPES = ("image_url", "input_image", "image")
_NESTED = ("content", "output", "summary", "tool_calls")
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)


def _within_size(schema: JsonObject) -> JsonObject:
    if len(json.dumps(schema, separators=(",", ":"))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is over {MAX_SCHEMA_BYTES // 2**10} KiB; simplify it")
    return schema


def _count_parts(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(_count_parts(value[key]) for key in _NESTED if key in value)
    return sum(map(_count_parts, value)) if isinstance(value, list) else 1


def _within_count(turns: Any) -> Any:
    if _count_parts(turns) > MAX_HISTORY:
        raise ValueError(f"the prompt is too long: it has over {MAX_HISTORY:,} messages, parts and calls")
    return turns


def _or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


# For other servers' fields. Programs have always been free to send them with any value.
Lenient = Annotated[T | None, WrapValidator(_or_none)]
EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Many = Annotated[list[T], Field(fail_fast=True)]  # a fault for each of many items would take much memory
Turns = Annotated[Many[T], BeforeValidator(_within_count)]
Schema = Annotated[JsonObject, AfterValidator(_within_size)]
Stops = Annotated[Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]


def or_text(full_form: Any, field: str) -> BeforeValidator:
    """Lets a string stand for a list of one object, which holds it as `field`."""
    return BeforeValidator(
        lambda value: [{field: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | full_form,
    )


class BodyObject(BaseModel):
    """An object in a request. Types are not coerced, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # If set, an object of any other `type` keeps only that: its fields may reuse our names for other things.
    known_types: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if cls.known_types and isinstance(kind := value.get("type"), str) and kind not in cls.known_types:
            return {"type": kind} | ({"text": text} if isinstance(text := value.get("text"), str) else {})
        return {key: item for key, item in value.items() if item is not None}


class ContentPart(BodyObject):
    """A piece of a message. One that the model cannot read becomes the text `[TYPE omitted]`."""

    known_types: ClassVar[tuple[str, ...]] = ("text", "refusal", *IMAGE_TYPES)

    type: str = Field(
        default="text", description="`text`, or an image: `image_url`, `input_image` or `image`."
    )
    text: str | None = Field(default=None, description="The text.")
    refusal: str | None = Field(default=None, description="An earlier refusal, which is read as text.")
    # These take any value, since only a model that reads images may refuse one.
    image_url: Any = Field(default=None, description="An image as a base64 `data:` URL, bare or under `url`.")
    source: Any = Field(default=None, description="In Messages, an image in base64, under `data`.")

    def as_image(self) -> SentImage:
        match self.source or self.image_url:
            case {"data": str(data)}:
                return SentImage(data)
            case {"url": str(url)} | str(url) if head := _DATA_URL.match(url):
                return SentImage(url[head.end() :])
        return SentImage(None)

    def as_text(self) -> str:
        text = self.refusal if self.text is None else self.text
        if text is None and self.type != "text":
            return f"[{self.type} omitted]"  # agents resend their history, so a refusal would be for good
        return text or ""


def _as_part(part: Any) -> Any:
    return {"text": part} if isinstance(part, str) else part


ContentParts = Annotated[
    Many[Annotated[ContentPart, BeforeValidator(_as_part)]], or_text(list[ContentPart], "text")
]


def text_of(parts: Sequence[ContentPart], separator: str = "\n") -> str:
    return separator.join(part.as_text() for part in parts)


def message_of(role: Role, parts: Sequence[ContentPart], separator: str = "\n", **more: Any) -> Message:
    """The templates take images only from users and tools."""
    pieces: list[str | SentImage] = []
    if role in ("user", "tool") and any(part.type in IMAGE_TYPES for part in parts):
        for are_images, group in groupby(parts, lambda part: part.type in IMAGE_TYPES):
            run = list(group)
            pieces += map(ContentPart.as_image, run) if are_images else [text_of(run, separator)]
    return Message(role, text_of(parts, separator), pieces=tuple(pieces), **more)


class SentFormat(BodyObject):
    """The form of the answer: free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = Field(
        default="text", description="Free text, any JSON object, or JSON that fits `schema`."
    )
    schema_: Schema | None = Field(
        default=None, alias="schema", description="A JSON Schema. The model is not shown it."
    )
    strict: bool = Field(default=False, description="Refuse a schema that can be enforced only in part.")

    def as_format(self, param: str) -> JsonFormat | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.schema_ is None:
            raise RequestError(f"{param} has the type json_schema; give its schema too.", param=param)
        return JsonFormat({"type": "object"} if self.schema_ is None else self.schema_, self.strict, param)


_OPTIONS: dict[str, Any] = {
    option.name: (option.type, Field(option.default, description=option.metadata["about"]))
    for option in fields(SamplingParams)
    if "about" in option.metadata
}
_OptionFields = create_model("_OptionFields", __base__=BodyObject, **_OPTIONS)


class ControlsField(BodyObject):
    """The choice of controls, which also bears on the prompt in Messages."""

    controls: ControlsName | None = Field(
        default=None,
        description="`agent` fits the model's default penalties and bonuses to long turns with tools. "
        "`checkpoint` applies them as its authors do.",
    )


class SamplingFields(ControlsField, _OptionFields):  # type: ignore[misc, valid-type]
    """The options of SamplingParams, under their own names."""

    repeat_penalty: float | None = Field(default=None, description="Another name for repetition_penalty.")

    def sampling(self, max_tokens: int | None, **more: Any) -> SamplingParams:
        options: dict[str, Any] = {name: getattr(self, name) for name in _OPTIONS} | {
            "max_tokens": max_tokens
        }
        params = SamplingParams(**options, **more)
        return params.with_defaults(SamplingParams(repetition_penalty=self.repeat_penalty))


class ThinkingFields(BodyObject):
    """The extras that steer the reasoning, beside each protocol's own."""

    thinking_budget: int | None = Field(default=None, ge=0, description="The most tokens of reasoning.")
    chat_template_kwargs: JsonObject = Field(
        default={}, description="Variables for the template, such as enable_thinking."
    )
    enable_thinking: Lenient[bool] = Field(default=None, description="Switches thinking on or off.")
    think: Lenient[bool | EffortLevel] = Field(default=None, description="The same, or a level of effort.")

    @property
    def other_effort(self) -> str | None:
        """The effort that other servers' fields ask for. The protocol's own field wins."""
        asked = self.enable_thinking if self.think is None else self.think
        return ("high" if asked else "none") if isinstance(asked, bool) else asked

    def variables(self, effort: str | None) -> JsonObject:
        effort = effort or self.other_effort
        own = {"enable_thinking": effort != "none"} if effort else {}
        return own | {name: value for name, value in self.chat_template_kwargs.items() if value is not None}

    def budget(self, effort: str | None) -> int | None:
        if self.thinking_budget is not None:
            return self.thinking_budget
        return EFFORT_BUDGETS.get(effort or self.other_effort or "")


def unsupported(message: str, param: str) -> RequestError:
    return RequestError(message, param=param, code="unsupported_value")


def first_fault(error: ValidationError) -> tuple[str, str]:
    fault = error.errors(include_url=False, include_input=False)[0]
    # The keys of logit_bias are the client's own text, and `param` goes into the log.
    place = fault["loc"][:1] if fault["loc"][:1] == ("logit_bias",) else fault["loc"]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
    reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return param, f"{param}: {reason.removeprefix('Value error, ')}."
