"""What the body of every generating request holds over HTTP, beside its prompt and its sampling."""

import json
import logging
from collections.abc import Container, Mapping
from typing import Any, Self

from pydantic import BaseModel, Field

from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.inputs.fields import SamplingFields, unsupported
from clover_serve.frontend.model import LoadedModel

log = logging.getLogger(__name__)

_MOST_NAMED = 16  # ignored fields of one request
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


class RequestBody(SamplingFields):
    """The base of each protocol's request."""

    model: str = Field(default="", description="Any name, unless the server switches models.")
    stream: bool = Field(default=False, description="Send the reply as it grows, in server-sent events.")

    @classmethod
    def read(cls, body: JsonObject, loaded: LoadedModel, handled: Container[str] = ()) -> Self:
        """Validate a body, and log each field that it ignores once. The caller sees to those in `handled`."""
        fields = cls.model_validate(body)
        warn_of_ignored(body, fields, loaded, handled)
        return fields


def warn_of_ignored(
    body: JsonObject, fields: BaseModel, loaded: LoadedModel, handled: Container[str] = ()
) -> None:
    values = vars(fields)
    ignored = [
        name
        for name, sent in body.items()
        if sent is not None and values.get(name) is None and name not in handled
    ]
    for name in ignored[:_MOST_NAMED]:
        why = "its value was not understood" if name in values else "this server does not know it"
        loaded.warn_once(log, f"The request field {name[:80]!a} is ignored: {why}.")


def refuse_unsupported(body: JsonObject, options: Mapping[str, tuple[Any, ...]]) -> None:
    """`options` would change the reply and are not implemented. With each go the values that ask for nothing."""
    for name, harmless in options.items():
        if body.get(name) is not None and body[name] not in harmless:
            instead = "".join(f", or send {json.dumps(value)}" for value in harmless)
            raise unsupported(f"This value of {name} is not supported; leave it out{instead}.", name)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
