"""What every request's declaration is made of.

A field is of one of three kinds. One that is declared takes effect, and a malformed value is refused. One that is
declared `Unbuilt` would change the reply, and is refused at any but its neutral values. Any other is harmless.
"""

import json
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_HISTORY, MAX_SCHEMA_BYTES
from clover_serve.util.errors import RequestError

T = TypeVar("T")

UNSUPPORTED = "unsupported_value"
_NESTED = ("content", "output", "summary", "tool_calls", "source")


class BodyObject(BaseModel):
    """An object in a request. Null means absent, and 20.0 is 20; no other value is coerced."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # If set, an object of any other `type` goes through `_unknown`: its fields may reuse our names for other things.
    known_types: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        if cls.known_types and isinstance(kind := sent.get("type"), str) and kind not in cls.known_types:
            return cls._unknown(kind, sent)
        return {name: _whole(value) for name, value in sent.items() if value is not None}

    @classmethod
    def _unknown(cls, kind: str, sent: JsonObject) -> JsonObject:
        """What is kept of an object of an unknown type."""
        return {"type": kind}

    @classmethod
    def names(cls) -> set[str]:
        """Every name that is declared, other servers' spellings included."""
        spellings = (field.validation_alias for field in cls.model_fields.values())
        others = (name for each in spellings if isinstance(each, AliasChoices) for name in each.choices)
        return {*cls.model_fields, *map(str, others)}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else value


def spelled(*names: str, description: str, default: Any = None, **limits: Any) -> Any:
    """A field that servers spell in several ways. Of those that a request holds, the first here counts."""
    description += f" Its names are {', '.join(f'`{name}`' for name in names)}."
    return Field(default, validation_alias=AliasChoices(*names), description=description, **limits)


class Unbuilt:
    """Marks a field that would change the reply, and is not built. It takes only values that ask for nothing."""

    def __init__(self, *neutral: Any, instead: str = "leave it out") -> None:
        self.neutral = neutral
        self.advice = instead + "".join(f", or send {json.dumps(value)}" for value in neutral[:1])

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, *_: Any) -> JsonObject:
        return {"enum": [None, *self.neutral], "description": f"Not supported; {self.advice}."}

    def _check(self, value: Any) -> None:
        if value not in self.neutral:
            raise PydanticCustomError(
                UNSUPPORTED, "this value is not supported; {advice}", {"advice": self.advice}
            )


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


Many = Annotated[list[T], Field(fail_fast=True)]  # a fault for each of many items would take much memory
Turns = Annotated[Many[T], BeforeValidator(_within_count)]
Schema = Annotated[JsonObject, AfterValidator(_within_size)]
AnyCase = Annotated[T, BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)]


def text_within(sent: Any) -> str:
    """The text that an object of an unknown shape holds, under the usual names."""
    if isinstance(sent, dict):
        sent = [sent.get(key) for key in ("text", "content", "output", "stdout", "stderr")]
    if isinstance(sent, list):
        return "\n".join(filter(None, map(text_within, sent)))
    return sent if isinstance(sent, str) else ""


def or_text(full_form: Any, field: str) -> BeforeValidator:
    """Lets a string stand for a list of one object, which holds it as `field`."""
    return BeforeValidator(
        lambda value: [{field: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | full_form,
    )


def unsupported(message: str, param: str) -> RequestError:
    return RequestError(message, param=param, code=UNSUPPORTED)


def refusal(error: ValidationError) -> RequestError:
    """The first fault in a body, with the field that holds it."""
    fault = error.errors(include_url=False, include_input=False)[0]
    # The keys of logit_bias are the client's own text, and `param` goes into the log.
    place = fault["loc"][:1] if fault["loc"][:1] == ("logit_bias",) else fault["loc"]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in place).lstrip(".")
    reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    message = f"{param}: {reason.removeprefix('Value error, ')}."
    return RequestError(message, param=param, code=UNSUPPORTED if fault["type"] == UNSUPPORTED else None)
