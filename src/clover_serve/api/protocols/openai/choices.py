"""What Chat Completions and Completions share: choices, usage and a stream's framing."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import ClassVar, TypeVar

from pydantic import Field

from clover_serve.api.errors import failure_of, openai_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import Generation, ReplyUpdate, whole_replies
from clover_serve.frontend.inputs.base import BodyObject, spelled
from clover_serve.frontend.request import MAX_CHOICES
from clover_serve.util.errors import CloverError

_DONE = "data: [DONE]\n\n"


class StreamOptions(BodyObject):
    """What a stream holds beside the reply."""

    include_usage: bool = Field(default=False, description="End the stream with a chunk that has `usage`.")


class ChoicesFields(RequestBody):
    """The fields of a request whose reply is a list of choices."""

    n: int = spelled(
        *("n", "n_cmpl"),
        default=1,
        ge=1,
        le=MAX_CHOICES,
        description="How many replies, with seeds from seed on.",
    )
    stream_options: StreamOptions = Field(default=StreamOptions(), description="What else a stream holds.")
    return_progress: bool = Field(
        default=False, description="Add the prompt's progress to a stream and, in a chat, drafts and blocks."
    )
    return_token_ids: bool = spelled(
        "return_token_ids", "return_tokens", default=False, description="Add choices[].token_ids."
    )
    return_tokens_as_token_ids: bool = Field(
        default=False, description="Name the tokens in logprobs `token_id:N`."
    )


Body = TypeVar("Body", bound=ChoicesFields)


class ChoicesTranslation(Translation[Body]):
    """A protocol whose reply is a list of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._ends_with_usage = body.stream_options.include_usage
        self._tells_progress = body.stream and body.return_progress
        self._tells_ids, self._tokens_as_ids = body.return_token_ids, body.return_tokens_as_token_ids
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
        }

    @abstractmethod
    def _payload(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        """The route's own part of a choice, with its logprobs: for one update of a stream, or for the whole reply."""

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        choices = [self._choice(reply, generation) for reply in whole_replies(updates)]
        return {**self._head, "model": self.model, "choices": choices, **self._totals(generation)}

    def opening(self, generation: Generation) -> str:
        return self.keep_alive(generation)

    def keep_alive(self, generation: Generation) -> str:
        return self._chunk([self._choice(ReplyUpdate(index=generation.unfinished[0].index), generation)])

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        choices, extras = [self._choice(update, generation)], self._extras(update, generation)
        if generation.unfinished or not update.ending:
            return self._chunk(choices, **extras)
        totals = self._totals(generation)
        last = self._chunk(choices, timings=totals["timings"], **extras)
        return last + (self._chunk([], **totals) if self._ends_with_usage else "") + _DONE

    def failure(self, error: CloverError) -> str:
        return f"data: {to_json(openai_error(*failure_of(error)))}\n\n{_DONE}"

    def _extras(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        """The fields beside `choices` in the chunk of an update."""
        return {"prompt_progress": asdict(update.prefill)} if update.prefill else {}

    def _totals(self, generation: Generation) -> JsonObject:
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.reply_tokens,
            "total_tokens": generation.prompt_tokens + generation.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.timings.cache_n},
        }
        return {"usage": usage, "timings": asdict(generation.timings)}

    def _chunk(self, choices: list[JsonObject], **more: JsonObject) -> str:
        return f"data: {to_json({**self._head, 'model': self.model, 'choices': choices, **more})}\n\n"

    def _choice(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        choice = {"index": update.index, **self._payload(update, generation), "finish_reason": update.ending}
        return choice | {"token_ids": update.tokens} if self._tells_ids else choice
