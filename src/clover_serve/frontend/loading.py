"""The loader, which makes a `LoadedModel` from a model's folders."""

import gc
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import mlx.core as mx
from cachetools import TTLCache, cached

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineInfo, EngineOptions, EngineStats, Event, Request
from clover_serve.engine import Engine
from clover_serve.engine.carryover import Carryover
from clover_serve.engine.memory import TooLargeError
from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.frontend.model import LoadedModel
from clover_serve.model.config import TargetConfig
from clover_serve.store.damage import damage_in
from clover_serve.store.fitting import Budget, fits, recommendation
from clover_serve.store.imports import missing_template
from clover_serve.store.in_use import InUse
from clover_serve.store.names import name_key
from clover_serve.store.resolve import resolve
from clover_serve.store.stored import StoredModel, find_stored, stored_models
from clover_serve.util.errors import CloverError, UnavailableError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.vision import image_rules

log = logging.getLogger(__name__)

OPENED_SECONDS = 60
QWEN_CONTEXT = 262_144


class Unstarted:
    """Stands for the engine of a model that has not been loaded. Memory may yet make its context shorter."""

    healthy = False
    stats = EngineStats()

    def __init__(self, options: EngineOptions) -> None:
        config = TargetConfig.read(JsonFields.read(options.model / "config.json"))
        context = options.context or config.context
        self.options = options
        self.info = EngineInfo(context, config.vocabulary, (), "", "", "", image_rules(options, context))
        self.on_memory_pressure: Callable[[], None] = lambda: None

    def compile(self, grammar: str) -> None: ...

    def submit(self, request: Request, listener: Callable[[Event], None]) -> NoReturn:
        raise UnavailableError("The model is not loaded.")

    def unload(self) -> None: ...

    def close(self) -> None: ...


def open_model(name: str, options: EngineOptions, download: bool = True) -> LoadedModel:
    """A model as if it were asleep. Only its small files are read, so that a fault in one does not cost a load."""
    tokenizer = Tokenizer.load(options.model)
    template = load_template(options.model, tokenizer, options.chat_template, download)
    return LoadedModel(name, Unstarted(options), tokenizer, template, options.controls, options.model)


def load_model(name: str, options: EngineOptions) -> LoadedModel:
    """A model with its engine running. A manager closes it."""
    return _woken(open_model(name, options))


def load_template(
    model: Path, tokenizer: Tokenizer, file: Path | None = None, download: bool = True
) -> ChatTemplate | None:
    """That in `file`, or the model's own, or for a Clover GGUF that has none, the one in Clover's repository."""
    if template := ChatTemplate.load(model, tokenizer, file):
        return template
    return ChatTemplate.load(model, tokenizer, file) if (file := missing_template(model, download)) else None


@dataclass
class ModelLoader:
    """A server's source of models: the one that its flags name, the user's own folders, and those in the store."""

    first: StoredModel
    options: EngineOptions  # the first model's
    defaults: RequestDefaults
    offered: Sequence[StoredModel] = ()

    def __post_init__(self) -> None:
        # The spilled conversations and the warm-ups, across unloads and switches.
        self._carryover = Carryover()
        self._cards: dict[tuple[str, float], ModelCard] = {}  # by name and date. A load makes one exact
        # Clients that count tokens do so often, and building a tokenizer takes a second.
        self._recently_opened = cached(TTLCache(1, OPENED_SECONDS), lock=threading.Lock())(self._open)

    def cards(self) -> list[ModelCard]:
        own = [model for model in (self.first, *self.offered) if not damage_in(model.path)]
        cards = []
        for model in [*own, *(model for model in stored_models() if self._own(model.name) is None)]:
            with suppress(CloverError, OSError):
                cards.append(self._card(model))
        return cards

    def find(self, name: str) -> StoredModel | None:
        return self._own(name) or find_stored(name)

    def open(self, name: str) -> LoadedModel:
        if (model := self.find(name)) and (damage := damage_in(model.path)):
            raise CloverError(damage)
        return self._recently_opened(name)

    def load(self, name: str) -> LoadedModel:
        """The first load, which may fetch a missing chat template."""
        return self.reload(self._open(name, download=True))

    def reload(self, asleep: LoadedModel) -> LoadedModel:
        loaded = _woken(asleep, self._carryover)
        if model := self.find(loaded.name):
            self._cards[_dated(model)] = ModelCard.of(loaded)
        return loaded

    def _own(self, name: str) -> StoredModel | None:
        models = (self.first, *self.offered)
        names = ((model, each) for model in models for each in (model.name, model.other_name) if each)
        return next((model for model, each in names if name_key(each) == name_key(name)), None)

    def _open(self, name: str, download: bool = False) -> LoadedModel:
        if not (model := self.find(name)):
            raise CloverError("It has been removed.")
        options = self.options
        if model is not self.first:
            # By its path, which cannot lead to the Hub. Only the demo's name finds the demo's drafter.
            found = resolve(name if name == "demo" else str(model.path), None, options.wire_memory)
            options = replace(
                self._options_for(found.model), drafter=found.drafter, keep_mtp=found.drafter_by_shape
            )
        return replace(open_model(model.name, options, download), defaults=self.defaults)

    def _options_for(self, folder: Path) -> EngineOptions:
        """The flags, less those that are about the first model's own files."""
        longest = TargetConfig.read(JsonFields.read(folder / "config.json")).longest_context
        context = self.options.context and min(self.options.context, longest)
        return replace(
            self.options,
            model=folder,
            context=context,
            drafter=None,
            mmproj=None,
            chat_template=None,
            image_tokens=None,
        )

    def _card(self, model: StoredModel) -> ModelCard:
        if (key := _dated(model)) not in self._cards:
            if model.path.is_dir():
                card = ModelCard.read(model.name, model.path, Unstarted(self._options_for(model.path)).info)
            else:  # every GGUF that can be imported has Qwen's template, tokens and context
                card = ModelCard(model.name, self.options.context or QWEN_CONTEXT, int(key[1]), model.path)
            self._cards[key] = card
        return self._cards[key]


def _dated(model: StoredModel) -> tuple[str, float]:
    return model.name, model.path.stat().st_mtime


def _woken(asleep: LoadedModel, carryover: Carryover | None = None) -> LoadedModel:
    assert isinstance(asleep.engine, Engine | Unstarted)
    options = asleep.engine.options
    if asleep.template is None and isinstance(asleep.engine, Unstarted):
        log.warning(
            "%s has no chat template, so only /v1/completions will answer. See --chat-template-file.",
            asleep.name,
        )
    in_use = InUse(options.model, options.drafter, options.mmproj)
    return replace(asleep, engine=_started(Engine(options, asleep.tokenizer, carryover)), in_use=in_use)


def _started(engine: Engine) -> Engine:
    try:
        engine.start()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold whatever weights had been read
        gc.collect()
        mx.clear_cache()
        if isinstance(error, TooLargeError):
            advice = recommendation(fits(Budget.here(engine.options.memory_limit)))
            raise TooLargeError(f"{error} {advice}") from None
        raise
    return engine
