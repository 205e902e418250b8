"""POST /v1/completions."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from clover_serve.api.protocols.body import refuse_unsupported
from clover_serve.api.protocols.openai.choices import ChoicesTranslation, finite
from clover_serve.api.protocols.openai.fields import UNSUPPORTED, CommonBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Content
from clover_serve.chat.tokenizer import Detokenizer
from clover_serve.core import MAX_LOGPROBS
from clover_serve.frontend.generation import ReplyUpdate
from clover_serve.frontend.inputs.fields import unsupported
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import RequestError


class CompletionBody(CommonBody):
    """A Completions request."""

    prompt: Annotated[
        Any, WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]})
    ]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)


class CompletionTranslation(ChoicesTranslation):
    """One request in Completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        refuse_unsupported(body, UNSUPPORTED)
        fields = CompletionBody.read(body, loaded, UNSUPPORTED)
        self.request = replace(fields.request_for(_prompt(fields.prompt), fields.logprobs), n=fields.n)
        self._prepare_reply(fields, loaded)
        self._texts = [Detokenizer(loaded.tokenizer) for _ in range(fields.n)]
        self._offsets = [0] * fields.n  # of each reply's next token, in characters

    def _payload(self, update: ReplyUpdate) -> JsonObject:
        return {"text": "".join(delta.text for delta in update.deltas if isinstance(delta, Content))}

    def _logprobs(self, update: ReplyUpdate) -> JsonObject:
        offsets = []
        for token in update.tokens:
            offsets.append(self._offsets[update.index])
            self._offsets[update.index] += len(self._texts[update.index].add(token))
        return {
            "tokens": [self._label(token) for token in update.tokens],
            "token_logprobs": [finite(entry.chosen) for entry in update.logprobs],
            # This protocol always lists the chosen token, even when it is not among the best.
            "top_logprobs": [
                {self._label(id_): finite(logprob) for id_, logprob in (*entry.top, (token, entry.chosen))}
                for token, entry in zip(update.tokens, update.logprobs, strict=True)
            ],
            "text_offset": offsets,
        }


def _prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        if len(prompt) > 1:
            raise unsupported("Several prompts in one request are not supported; send one each.", "prompt")
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt)):
        return prompt
    raise RequestError("prompt must be a string or a list of token ids.", param="prompt")
