"""POST /infill, llama-server's route for completing code in an editor."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Literal

from pydantic import BaseModel, Field

from clover_serve.api.errors import failure_of, openai_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Content
from clover_serve.chat.infill import ENDS, Infill, SourceFile
from clover_serve.frontend.generation import ChoiceState, Generation, ReplyUpdate, whole_replies
from clover_serve.frontend.inputs.fields import BodyObject, Many
from clover_serve.frontend.inputs.options import ReplyFields
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import MAX_CHOICES, GenerationRequest
from clover_serve.util.errors import CloverError

MAX_FILES = 1024
MAX_RESPONSE_FIELDS = 64

# Editors send these with every request. They steer llama-server's slots and its chain of samplers.
_NOT_NEEDED = ("id_slot", "cache_prompt", "samplers", "t_max_prompt_ms")


class ExtraFile(BodyObject):
    """Text from elsewhere in the project."""

    filename: str = Field(default="tmp", description="The file that it comes from.")
    text: str = Field(default="", description="The text.")


class InfillBody(ReplyFields, RequestBody):
    """An infill request."""

    input_prefix: str = Field(description="The text before the cursor's line.")
    prompt: str = Field(default="", description="The cursor's line, as far as the cursor.")
    input_suffix: str = Field(default="", description="The text after the cursor.")
    input_extra: Many[ExtraFile] = Field(
        default=[], max_length=MAX_FILES, description="Other files to draw on, the oldest first."
    )
    n_predict: int | None = Field(
        default=None, description="Another name for max_tokens. 0 only fills the cache."
    )
    n_indent: int = Field(default=0, ge=0, description="A line that is indented less ends the reply.")
    t_max_predict_ms: float = Field(
        default=0,
        description="This long after the first token, the next line break ends the reply. 0: never.",
    )
    n_cmpl: int = Field(
        default=1, ge=1, le=MAX_CHOICES, description="How many replies. Several come as a list."
    )
    response_fields: Many[str] = Field(
        default=[], max_length=MAX_RESPONSE_FIELDS, description="Send only these, such as `timings/prompt_n`."
    )

    def as_request(self) -> GenerationRequest:
        gap = Infill(
            self.input_prefix + self.prompt,
            self.input_suffix,
            [SourceFile(extra.filename, extra.text) for extra in self.input_extra],
            self.n_indent,
            self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        fields = self if self.n_predict is None else self.model_copy(update={"max_tokens": self.n_predict})
        return replace(fields.request_for(gap), n=self.n_cmpl, truncate=True)


class Insertion(BaseModel):
    """The text for the gap. With `response_fields`, it holds only those."""

    content: str = ""
    index: int = 0
    model: str = ""
    stop: bool = True
    stop_type: Literal["eos", "limit", "word"] = "eos"
    stopping_word: str = ""
    tokens_evaluated: int = 0
    tokens_cached: int = 0
    tokens_predicted: int = 0
    timings: dict[str, float] = {}


class InfillTranslation(Translation):
    """One request to /infill."""

    def __init__(self, body: JsonObject, loaded: LoadedModel) -> None:
        fields = InfillBody.read(body, loaded, _NOT_NEEDED)
        self.request, self.stream = fields.as_request(), fields.stream
        self._wanted = fields.response_fields
        self._name = loaded.name

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject | list[JsonObject]:
        replies = [self._last(reply, generation.choices[reply.index]) for reply in whole_replies(updates)]
        return replies if len(replies) > 1 else replies[0]

    def opening(self, generation: Generation) -> str:
        return self.keep_alive(generation)

    def keep_alive(self, generation: Generation) -> str:
        return self.events(ReplyUpdate(index=generation.unfinished[0].index), generation)

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        event = self._last(update, generation.choices[update.index]) if update.ending else _piece(update)
        return f"data: {to_json(event)}\n\n"

    def failure(self, error: CloverError) -> str:
        return f"data: {to_json(openai_error(*failure_of(error)))}\n\n"

    def _last(self, update: ReplyUpdate, choice: ChoiceState) -> JsonObject:
        matched, timings = choice.parser.stops.matched, choice.timings
        word = "" if matched is None or matched in ENDS else matched
        reply: JsonObject = _piece(update) | {
            "model": self._name,
            "stop": True,
            "stop_type": "limit" if update.ending == "length" else "word" if word else "eos",
            "stopping_word": word,
            "tokens_evaluated": len(choice.prompt),
            "tokens_cached": timings.cache_n,
            "tokens_predicted": choice.reply_tokens,
            "timings": asdict(timings)
            | _rates("prompt", timings.prompt_n, timings.prompt_ms)
            | _rates("predicted", timings.predicted_n, timings.predicted_ms),
        }
        if not self._wanted:
            return reply
        by_path = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {path: by_path[path] for path in self._wanted if path in by_path}


def _piece(update: ReplyUpdate) -> JsonObject:
    text = "".join(delta.text for delta in update.deltas if isinstance(delta, Content))
    return {"content": text, "index": update.index, "stop": False}


def _rates(phase: str, tokens: int, ms: float) -> JsonObject:
    return {
        f"{phase}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{phase}_per_second": 1000 * tokens / ms if ms else 0.0,
    }
