"""POST /v1/chat/completions."""

from collections import defaultdict
from dataclasses import asdict

from pydantic import Field

from clover_serve.api.protocols.logprobs import TopLogprobs, logprob_entries
from clover_serve.api.protocols.openai.choices import ChoicesFields, ChoicesTranslation
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.inputs.messages import ChatFields
from clover_serve.frontend.message import MessageWriter, whole_message
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import GenerationRequest
from clover_serve.util.errors import RequestError


class ChatBody(ChoicesFields, ChatFields):
    """A Chat Completions request."""

    logprobs: bool = Field(
        default=False, description="Give the log-probability of each token of the content."
    )
    top_logprobs: TopLogprobs


class ChatTranslation(ChoicesTranslation[ChatBody]):
    """One request in Chat Completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def request(self, body: ChatBody, loaded: LoadedModel) -> GenerationRequest:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._writers: defaultdict[int, MessageWriter] = defaultdict(MessageWriter)
        self._scores = body.logprobs
        logprobs = body.top_logprobs if body.logprobs else None
        return body.chat_request(logprobs=logprobs, n=body.n, progress=self._tells_progress)

    def opening(self, generation: Generation) -> str:
        starts = [self._choice(ReplyUpdate(index=choice.index), generation) for choice in generation.choices]
        return "".join(self._chunk([start | {"delta": {"role": "assistant"}}]) for start in starts)

    def _extras(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        if update.block_progress:
            spell = generation.tokenizer.reply_bytes
            block = [
                None if id_ is None else spell(id_).decode(errors="replace")
                for id_ in update.block_progress.ids
            ]
            return {"progress": {"block": block}}
        if self._tells_progress and not update.prefill:
            return {"progress": {"timings": asdict(generation.timings), "drafted": update.drafted}}
        return super()._extras(update, generation)

    def _totals(self, generation: Generation) -> JsonObject:
        totals = super()._totals(generation)
        totals["usage"]["completion_tokens_details"] = {"reasoning_tokens": generation.reasoning_tokens}
        return totals

    def _payload(self, update: ReplyUpdate, generation: Generation) -> JsonObject:
        logprobs = None
        if update.answer_scores or (self._scores and not self.stream):
            entries = logprob_entries(update.answer_scores, generation.tokenizer, as_ids=self._tokens_as_ids)
            logprobs = {"content": entries, "refusal": None}
        if self.stream:
            return {"delta": self._writers[update.index].fields(update.deltas), "logprobs": logprobs}
        return {"message": whole_message(update.deltas) | {"refusal": None}, "logprobs": logprobs}
