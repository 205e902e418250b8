"""The request fields that both routes share. The engine checks their ranges."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from clover_serve.chat.conversation import JsonObject
from clover_serve.core import Acceptance, Mode, Request
from clover_serve.errors import RequestError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


class Fields(BaseModel):
    """An object in a request. Types are not coerced, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value


class Settings(Fields):
    """The fields that pass to the engine's request, under its names."""

    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    decode: Mode | None = None
    draft_width: int | None = None
    accept: Acceptance = "exact"
    block_size: int | None = None
    threshold: float | None = None

    def engine_request(self, *, logprobs: int | None) -> Request:
        settings = {name: getattr(self, name) for name in Settings.model_fields}
        return Request(prompt=(), logprobs=logprobs, **settings)


class StreamOptions(Fields):
    include_usage: bool = False


class CommonBody(Settings):
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


# Options that would change the reply and are not implemented, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "echo": (False,),
    "suffix": ("",),
}


def refuse_unsupported(body: JsonObject, options: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in options.items():
        if body.get(name) is not None and body[name] not in harmless:
            allowed = " or ".join(json.dumps(value) for value in harmless)
            raise unsupported(
                f"This value of {name} is not supported; leave it out, or send {allowed}.", name
            )


def unsupported(message: str, param: str) -> RequestError:
    return RequestError(message, param=param, code="unsupported_value")
