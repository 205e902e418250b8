"""POST /infill, llama-server's route for completing code in an editor."""

from collections.abc import Sequence
from dataclasses import asdict

from pydantic import Field

from clover_serve.api.errors import failure_of, openai_error
from clover_serve.api.exchange import Translation, to_json
from clover_serve.api.protocols.body import RequestBody
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Content, text_of
from clover_serve.chat.infill import ENDS, Infill, SourceFile
from clover_serve.frontend.generation import ChoiceState, Generation, ReplyUpdate, whole_replies
from clover_serve.frontend.inputs.base import BodyObject, Many, spelled
from clover_serve.frontend.inputs.reply import ReplyFields
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.request import MAX_CHOICES, GenerationRequest
from clover_serve.util.errors import CloverError

MAX_FILES = 1024
MAX_RESPONSE_FIELDS = 64


class ExtraFile(BodyObject):
    """Text from elsewhere in the project."""

    filename: str = Field(default="tmp", description="The file that it comes from.")
    text: str = Field(default="", description="The text.")


class InfillBody(RequestBody, ReplyFields):
    """An infill request."""

    input_prefix: str = Field(description="The text before the cursor's line.")
    prompt: str = Field(default="", description="The cursor's line, as far as the cursor.")
    input_suffix: str = Field(default="", description="The text after the cursor.")
    input_extra: Many[ExtraFile] = Field(
        default=[], max_length=MAX_FILES, description="Other files to draw on, the oldest first."
    )
    n_indent: int = Field(default=0, ge=0, description="A line that is indented less ends the reply.")
    t_max_predict_ms: float = Field(
        default=0,
        description="This long after the first token, the next line break ends the reply. 0: never.",
    )
    return_progress: bool = Field(default=False, description="Add the prompt's progress to a stream.")
    n: int = spelled(
        "n_cmpl",
        "n",
        default=1,
        ge=1,
        le=MAX_CHOICES,
        description="How many replies. Several come as a list.",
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
        request: GenerationRequest = self.with_penalty_window().request_for(
            gap, n=self.n, truncate=True, progress=self.stream and self.return_progress
        )
        return request


class InfillTranslation(Translation[InfillBody]):
    """One request to /infill."""

    def request(self, body: InfillBody, loaded: LoadedModel) -> GenerationRequest:
        self._wanted, self._context = body.response_fields, loaded.engine.info.context
        return body.as_request()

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
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if update.ending == "length" else "word" if word else "eos",
            "stopping_word": word,
            "truncated": choice.truncated,
            "generation_settings": {"n_ctx": self._context},
            "tokens_evaluated": len(choice.prompt),
            "tokens_cached": timings.cache_n,
            "tokens_predicted": choice.reply_tokens,
            "timings": asdict(timings)
            | _rates("prompt", timings.prompt_n, timings.prompt_ms)
            | _rates("predicted", timings.predicted_n, timings.predicted_ms),
        }
        if not self._wanted:
            return reply
        by_path = reply | {
            f"{part}/{name}": value
            for part in ("timings", "generation_settings")
            for name, value in reply[part].items()
        }
        return {path: by_path[path] for path in self._wanted if path in by_path}


def _piece(update: ReplyUpdate) -> JsonObject:
    piece = {"content": text_of(update.deltas, Content), "index": update.index, "stop": False}
    return piece | {"prompt_progress": asdict(update.prefill)} if update.prefill else piece


def _rates(phase: str, tokens: int, ms: float) -> JsonObject:
    return {
        f"{phase}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{phase}_per_second": 1000 * tokens / ms if ms else 0.0,
    }
