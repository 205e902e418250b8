"""The request fields that Chat Completions and Completions share."""

from typing import Any

from pydantic import Field

from clover_serve.api.protocols.body import RequestBody
from clover_serve.frontend.inputs.fields import BodyObject
from clover_serve.frontend.inputs.options import ReplyFields
from clover_serve.frontend.request import MAX_CHOICES

UNSUPPORTED: dict[str, tuple[Any, ...]] = {"best_of": (1,)}


class StreamOptions(BodyObject):
    include_usage: bool = Field(default=False, description="End the stream with a chunk that has `usage`.")


class CommonBody(ReplyFields, RequestBody):
    """A request whose reply is a list of choices."""

    n: int = Field(
        default=1,
        ge=1,
        le=MAX_CHOICES,
        description="How many replies. Their seeds are seed, seed + 1 and so on.",
    )
    stream_options: StreamOptions = Field(default=StreamOptions(), description="What else a stream holds.")
    return_token_ids: bool = Field(default=False, description="Add choices[].token_ids.")
    return_tokens_as_token_ids: bool = Field(
        default=False, description="Name the tokens in logprobs `token_id:N`."
    )
