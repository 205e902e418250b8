"""The Python API: Chat Completions' fields in, and a reply out, with no HTTP between."""

import os
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from queue import SimpleQueue
from typing import Any, Literal, Self, get_args

from pydantic import ValidationError

from clover_serve.chat.deltas import Content
from clover_serve.core import BackendName, ControlsName, EngineOptions, Event, Failed, Mode, Precision, Tokens
from clover_serve.frontend.generation import ChoiceState, GenerationError, ReplyUpdate
from clover_serve.frontend.inputs.fields import first_fault
from clover_serve.frontend.inputs.options import ChatFields
from clover_serve.frontend.loading import load_model
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.message import whole_message
from clover_serve.frontend.request import prepare
from clover_serve.store.resolve import resolve
from clover_serve.util.disk import as_path
from clover_serve.util.errors import CloverError, RequestError

Prompt = str | list[dict[str, Any]]

FIELDS = ChatFields.model_fields.keys() - {"messages"}


@dataclass(frozen=True)
class Reply:
    """A finished reply."""

    message: dict[str, Any]  # as in Chat Completions, so it can be appended to the history
    finish_reason: str
    token_ids: list[int]
    timings: dict[str, float]

    @property
    def text(self) -> str:
        """The answer, without the reasoning."""
        return self.message["content"] or ""


class Model:
    """A loaded model, made by `load`. Any number of threads may use it at once, and their requests share passes."""

    def __init__(self, manager: ModelManager) -> None:
        self._loaded = manager.ready()
        self._close = weakref.finalize(self, manager.close)

    def generate(self, prompt: Prompt, **fields: Any) -> Reply:
        """`prompt` is a user's message, or a list of messages. `fields` are those of Chat Completions."""
        choice, stream = self._ask(prompt, fields)
        updates = list(stream)
        message = whole_message([delta for update in updates for delta in update.deltas])
        tokens = [token for update in updates for token in update.tokens]
        return Reply(message, str(choice.parser.ending), tokens, asdict(choice.timings))

    def stream(self, prompt: Prompt, **fields: Any) -> Iterator[str]:
        """The answer's text, piece by piece. Dropping the iterator cancels the request."""
        with closing(self._ask(prompt, fields)[1]) as updates:
            for update in updates:
                yield from (delta.text for delta in update.deltas if isinstance(delta, Content))

    def close(self) -> None:
        """End all requests, and free the memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, prompt: Prompt, fields: dict[str, Any]) -> tuple[ChoiceState, Generator[ReplyUpdate]]:
        if unknown := fields.keys() - FIELDS:
            raise RequestError(f"{min(unknown)} is not a field. The fields are {', '.join(sorted(FIELDS))}.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            asked = ChatFields.model_validate({"messages": messages, **fields}).chat_request()
        except ValidationError as error:
            param, message = first_fault(error)
            raise RequestError(message, param=param) from None
        [(request, parser)] = prepare(asked, self._loaded)
        choice = ChoiceState(0, request, parser, self._loaded.tokenizer)

        def updates() -> Generator[ReplyUpdate]:
            events: SimpleQueue[Event] = SimpleQueue()
            job = self._loaded.engine.submit(request, events.put)
            try:
                while not parser.ending:
                    if isinstance(event := events.get(), Failed):
                        raise GenerationError(event.message)
                    if isinstance(event, Tokens):
                        yield from choice.updates(event)
            finally:
                job.cancel()

        return choice, updates()


def load(
    model: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] | None = None,
    decode: Mode = "auto",
    context: int | None = None,
    dtype: Precision = "auto",
    kernels: BackendName = "auto",
    kv_bits: Literal[8, 4] | None = None,
    controls: ControlsName | None = None,
    chat_template_file: str | os.PathLike[str] | None = None,
) -> Model:
    """Download if need be, load and warm up. The arguments are the flags of `clover-serve serve`."""
    for name, value, allowed in [
        ("decode", decode, get_args(Mode)),
        ("dtype", dtype, get_args(Precision)),
        ("kernels", kernels, get_args(BackendName)),
        ("kv_bits", kv_bits, (8, 4, None)),
        ("controls", controls, (*get_args(ControlsName), None)),
    ]:
        if value not in allowed:
            raise CloverError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    found = resolve(os.fspath(model), None if drafter is None else os.fspath(drafter))
    options = EngineOptions(
        found.model,
        found.drafter,
        decode,
        kernels,
        dtype,
        context,
        kv_bits=kv_bits,
        controls=controls,
        chat_template=as_path(os.fspath(chat_template_file)) if chat_template_file else None,
    )
    return Model(ModelManager(load_model(found.name, options)))
