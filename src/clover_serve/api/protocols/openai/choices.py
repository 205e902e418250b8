"""What the replies of Chat Completions and Completions share: choices, usage and a stream's framing."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import ClassVar

from clover_serve.api.errors import failure_of, openai_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.openai.fields import CommonBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import Generation, ReplyUpdate, whole_replies
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import CloverError

_DONE = "data: [DONE]\n\n"


class ChoicesTranslation(Translation):
    """A protocol whose reply is a list of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _prepare_reply(self, body: CommonBody, loaded: LoadedModel) -> None:
        self.stream = body.stream
        self._body = body
        self._tokenizer = loaded.tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": loaded.name,
        }

    @abstractmethod
    def _payload(self, update: ReplyUpdate) -> JsonObject:
        """The route's own part of a choice: for one update of a stream, or else for the whole reply."""

    @abstractmethod
    def _logprobs(self, update: ReplyUpdate) -> JsonObject | None:
        """None if the update has none."""

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        choices = [self._choice(reply) for reply in whole_replies(updates)]
        return {**self._head, "choices": choices, **self._totals(generation)}

    def opening(self, generation: Generation) -> str:
        return self.keep_alive(generation)

    def keep_alive(self, generation: Generation) -> str:
        return self._chunk([self._choice(ReplyUpdate(index=generation.unfinished[0].index))])

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        choices, extras = [self._choice(update)], self._extras(update, generation)
        if generation.unfinished:
            return self._chunk(choices, **extras)
        totals = self._totals(generation)
        last = self._chunk(choices, timings=totals["timings"], **extras)
        return last + (self._chunk([], **totals) if self._body.stream_options.include_usage else "") + _DONE

    def failure(self, error: CloverError) -> str:
        return f"data: {to_json(openai_error(*failure_of(error)))}\n\n{_DONE}"

    def _extras(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        """The route's own fields in the chunk of an update."""
        return {}

    def _totals(self, generation: Generation) -> JsonObject:
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.reply_tokens,
            "total_tokens": generation.prompt_tokens + generation.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.timings.cache_n},
        }
        return {"usage": usage, "timings": asdict(generation.timings)}

    def _chunk(self, choices: list[JsonObject], **more: JsonObject) -> str:
        return f"data: {to_json({**self._head, 'choices': choices, **more})}\n\n"

    def _choice(self, update: ReplyUpdate) -> JsonObject:
        choice = {
            "index": update.index,
            **self._payload(update),
            "logprobs": self._logprobs(update),
            "finish_reason": update.ending,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = update.tokens
        return choice

    def _label(self, token: int) -> str:
        """How logprobs name a token. Parts of characters are spelled in hex, so that they stay distinct."""
        spelling = self._tokenizer.spelling(token)
        if self._body.return_tokens_as_token_ids or not spelling:
            return f"token_id:{token}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
