"""What the body of every generating request holds over HTTP, beside its prompt and its sampling."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.inputs.fields import SamplingFields, unsupported


class RequestBody(SamplingFields):
    """The base of each protocol's request."""

    model: str = Field(default="", description="Any name is accepted.")
    stream: bool = False


def refuse_unsupported(body: JsonObject, options: Mapping[str, tuple[Any, ...]]) -> None:
    """`options` would change the reply and are not implemented. With each go the values that ask for nothing."""
    for name, harmless in options.items():
        if body.get(name) is not None and body[name] not in harmless:
            instead = "".join(f", or send {json.dumps(value)}" for value in harmless)
            raise unsupported(f"This value of {name} is not supported; leave it out{instead}.", name)
