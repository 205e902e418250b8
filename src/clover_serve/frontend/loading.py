"""The loader, which makes a `LoadedModel` from a model's folders."""

import gc
import logging
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions
from clover_serve.engine import Engine
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.frontend.model import LoadedModel
from clover_serve.store.imports import missing_template
from clover_serve.store.resolve import resolve
from clover_serve.store.stored import StoredModel, stored_models
from clover_serve.util.errors import CloverError

log = logging.getLogger(__name__)


def load_model(name: str, options: EngineOptions, download: bool = True) -> LoadedModel:
    """The small files come first, so that a fault in one does not cost a load. A manager closes the result."""
    tokenizer = Tokenizer.load(options.model)
    template = load_template(options.model, tokenizer, options.chat_template, download)
    if template is None:
        log.warning(
            "%s has no chat template, so only /v1/completions will answer. See --chat-template-file.",
            name,
        )
    return LoadedModel(name, _started(options), tokenizer, template, options.controls, options.model)


def load_template(
    model: Path, tokenizer: Tokenizer, file: Path | None = None, download: bool = True
) -> ChatTemplate | None:
    """That in `file`, or the model's own, or for a Clover GGUF that has none, the one in Clover's repository."""
    if template := ChatTemplate.load(model, tokenizer, file):
        return template
    return ChatTemplate.load(model, tokenizer, file) if (file := missing_template(model, download)) else None


@dataclass
class ModelLoader:
    """A server's source of models: the one that its flags name, and those in the store."""

    first: StoredModel
    options: EngineOptions  # the first model's
    defaults: RequestDefaults

    def stored(self) -> list[StoredModel]:
        taken = (self.first.name, self.first.other_name)
        return [self.first, *(model for model in stored_models() if model.name not in taken)]

    def load(self, name: str, download: bool = False) -> LoadedModel:
        """`download` lets a missing chat template be fetched."""
        options = self.options
        if name != self.first.name:
            if not (path := next((model.path for model in stored_models() if model.name == name), None)):
                raise CloverError("It has been removed.")
            # By its path, which cannot lead to the Hub. Only the demo's name finds the demo's drafter.
            found = resolve(name if name == "demo" else str(path), None, options.wire_memory)
            options = replace(
                options,
                model=found.model,
                drafter=found.drafter,
                keep_mtp=found.drafter_by_shape,
                mmproj=None,
                chat_template=None,
            )
        return replace(load_model(name, options, download), defaults=self.defaults)

    def reload(self, asleep: LoadedModel) -> LoadedModel:
        assert isinstance(asleep.engine, Engine)
        return replace(asleep, engine=_started(asleep.engine.options))


def _started(options: EngineOptions) -> Engine:
    engine = Engine(options)
    try:
        engine.start()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold whatever weights had been read
        gc.collect()
        mx.clear_cache()
        raise
    return engine
