"""What the replies of Chat Completions and Completions share: choices, usage and a stream's framing."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import ClassVar

from clover_serve.api.errors import openai_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.openai.fields import CommonBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.model import LoadedModel

_DONE = "data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


class Envelope(Translation):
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
    def _payload(self, step: ReplyUpdate) -> JsonObject:
        """The route's own part of a choice: for one step of a stream, or else for the whole reply."""

    @abstractmethod
    def _logprobs(self, step: ReplyUpdate) -> JsonObject: ...

    def whole(self, steps: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        choices = []
        for choice in generation.choices:
            own = [step for step in steps if step.index == choice.index]
            joined = ReplyUpdate(
                [delta for step in own for delta in step.deltas],
                [token for step in own for token in step.tokens],
                [logprobs for step in own for logprobs in step.logprobs],
                choice.reply.ending,
                choice.index,
            )
            choices.append(self._choice(joined))
        return {**self._head, "choices": choices, **self._totals(generation)}

    def opening(self, generation: Generation) -> str:
        return self.keep_alive(generation)

    def keep_alive(self, generation: Generation) -> str:
        return self._chunk([self._choice(ReplyUpdate(index=generation.unfinished[0].index))])

    def events(self, step: ReplyUpdate, generation: Generation) -> str:
        choices, extras = [self._choice(step)], self._extras(step, generation)
        if generation.unfinished:
            return self._chunk(choices, **extras)
        totals = self._totals(generation)
        last = self._chunk(choices, timings=totals["timings"], **extras)
        return last + (self._chunk([], **totals) if self._body.stream_options.include_usage else "") + _DONE

    def failure(self, message: str) -> str:
        return f"data: {to_json(openai_error(500, message))}\n\n{_DONE}"

    def _extras(self, step: ReplyUpdate, generation: Generation) -> JsonObject:
        """The route's own fields in the chunk of a step."""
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

    def _choice(self, step: ReplyUpdate) -> JsonObject:
        choice = {
            "index": step.index,
            **self._payload(step),
            "logprobs": self._logprobs(step) if step.logprobs else None,
            "finish_reason": step.ending,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = step.tokens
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


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
