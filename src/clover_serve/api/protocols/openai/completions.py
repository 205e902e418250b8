"""POST /v1/completions: continuing a text, filling a gap in one, and scoring one."""

import codecs
from collections import defaultdict
from functools import partial
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from clover_serve.api.protocols.logprobs import finite, token_label
from clover_serve.api.protocols.openai.choices import ChoicesFields, ChoicesTranslation
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Content, text_of
from clover_serve.chat.infill import Infill
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import MAX_LOGPROBS, Logprobs
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.inputs.reply import ReplyFields
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest, RawPrompt
from clover_serve.util.errors import RequestError

_ONE_PROMPT = [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]
_PROMPTS = {"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}}]}


class CompletionBody(ChoicesFields, ReplyFields):
    """A Completions request."""

    prompt: Annotated[Any, WithJsonSchema(_PROMPTS)] = Field(
        description="Text or token ids to continue, or a list of those. In text, control strings are control tokens."
    )
    suffix: str = Field(default="", description="The text after the reply, which then fills the gap.")
    echo: bool = Field(
        default=False, description="Put the prompt before the reply, in the text and the logprobs."
    )
    logprobs: int | None = Field(
        default=None, ge=0, le=MAX_LOGPROBS, description="Score each token, and this many alternatives to it."
    )

    def as_request(self) -> GenerationRequest:
        first, *more = map(self._raw_prompt, self._prompts())
        request: GenerationRequest = self.request_for(
            first,
            logprobs=self.logprobs,
            n=self.n,
            more_prompts=more,
            prompt_logprobs=self.echo and self.logprobs is not None,
            progress=self.stream and self.return_progress,
        )
        return request

    def _prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and any(isinstance(item, str | list) for item in self.prompt)
        return self.prompt if several else [self.prompt]

    def _raw_prompt(self, sent: Any) -> RawPrompt:
        if not (isinstance(sent, str) or (isinstance(sent, list) and all(type(id_) is int for id_ in sent))):
            raise RequestError(
                "prompt must be a string, a list of token ids, or a list of those.", param="prompt"
            )
        if not self.suffix:
            return sent
        if self.echo or not isinstance(sent, str):
            raise RequestError("With a suffix, send the prompt as text, and leave echo out.", param="suffix")
        return Infill(sent, self.suffix)


class _Offsets:
    """Where each of a choice's tokens starts in its text, in characters."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._end = 0

    def add(self, spelling: bytes) -> int:
        start = self._end
        self._end += len(self._utf8.decode(spelling))
        return start


class CompletionTranslation(ChoicesTranslation[CompletionBody]):
    """One request in Completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def request(self, body: CompletionBody, loaded: LoadedModel) -> GenerationRequest:
        self._echo, self._scores_prompt = body.echo, body.echo and body.logprobs is not None
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)
        return body.as_request()

    def _payload(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        echoed = generation.tokenizer.decode(update.prompt) if self._echo else ""
        text = echoed + text_of(update.deltas, Content)
        return {"text": text, "logprobs": self._logprobs(update, generation.tokenizer)}

    def _logprobs(self, update: ReplyUpdate, tokenizer: Tokenizer) -> JsonObject | None:
        prompt = update.prompt if self._scores_prompt else ()
        if not (prompt or update.logprobs):
            return None
        label = partial(token_label, tokenizer=tokenizer, as_id=self._tokens_as_ids)

        def top(token: int, entry: Logprobs) -> dict[str, float]:
            """This protocol always lists the chosen token, even when it is not among the best."""
            return {label(id_): finite(logprob) for id_, logprob in (*entry.top, (token, entry.chosen))}

        tokens = [*prompt, *update.tokens]
        # Nothing comes before the prompt's first token, so it has no score.
        entries = [*[None][: len(prompt)], *update.prompt_logprobs, *update.logprobs]
        spellings = [*map(tokenizer.spelling, prompt), *map(tokenizer.reply_bytes, update.tokens)]
        return {
            "tokens": [label(token) for token in tokens],
            "token_logprobs": [entry and finite(entry.chosen) for entry in entries],
            "top_logprobs": [
                entry and top(token, entry) for token, entry in zip(tokens, entries, strict=True)
            ],
            "text_offset": [self._offsets[update.index].add(spelling) for spelling in spellings],
        }
