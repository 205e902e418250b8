"""POST /v1/chat/completions."""

from dataclasses import asdict, replace

from pydantic import Field

from clover_serve.api.protocols.body import finite, refuse_unsupported
from clover_serve.api.protocols.openai.choices import ChoicesTranslation
from clover_serve.api.protocols.openai.fields import UNSUPPORTED, CommonBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.core import MAX_LOGPROBS
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.inputs.options import ChatFields
from clover_serve.frontend.message import MessageWriter, whole_message
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError

_UNSUPPORTED = UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "echo": (False,),
    "suffix": ("",),
}


class ChatBody(CommonBody, ChatFields):
    """A Chat Completions request."""

    logprobs: bool = Field(default=False, description="Give each token's log-probability.")
    top_logprobs: int = Field(
        default=0, ge=0, le=MAX_LOGPROBS, description="And those of this many alternatives."
    )
    return_progress: bool = Field(
        default=False, description="Add timings, drafts and diffusion's blocks to a stream."
    )

    def as_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        request = self.chat_request(self.top_logprobs if self.logprobs else None)
        return replace(request, n=self.n, progress=self.stream and self.return_progress)


class ChatTranslation(ChoicesTranslation):
    """One request in Chat Completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        fields = ChatBody.read(body, loaded, _UNSUPPORTED)
        self.request = fields.as_request()
        self._prepare_reply(fields, loaded)
        self._writers = [MessageWriter() for _ in range(fields.n)]

    def opening(self, generation: Generation) -> str:
        starts = [self._choice(ReplyUpdate(index=choice.index)) for choice in generation.choices]
        return "".join(self._chunk([start | {"delta": {"role": "assistant"}}]) for start in starts)

    def _extras(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        if update.block_progress:
            spell = self._tokenizer.reply_bytes
            block = [
                None if id_ is None else spell(id_).decode(errors="replace")
                for id_ in update.block_progress.ids
            ]
            return {"progress": {"block": block}}
        if self.request.progress:
            return {"progress": {"timings": asdict(generation.timings), "drafted": update.drafted}}
        return {}

    def _totals(self, generation: Generation) -> JsonObject:
        totals = super()._totals(generation)
        totals["usage"]["completion_tokens_details"] = {"reasoning_tokens": generation.reasoning_tokens}
        return totals

    def _payload(self, update: ReplyUpdate) -> JsonObject:
        if self.stream:
            return {"delta": self._writers[update.index].fields(update.deltas)}
        return {"message": whole_message(update.deltas) | {"refusal": None}}

    def _logprobs(self, update: ReplyUpdate) -> JsonObject | None:
        if not update.logprobs:
            return None

        def described(token: int, logprob: float) -> JsonObject:
            spelling = self._tokenizer.spelling(token)
            return {"token": self._label(token), "logprob": finite(logprob), "bytes": list(spelling)}

        return {
            "content": [
                described(token, entry.chosen) | {"top_logprobs": [described(*pair) for pair in entry.top]}
                for token, entry in zip(update.tokens, update.logprobs, strict=True)
            ],
            "refusal": None,
        }
