"""The loader, which makes a `LoadedModel` from a model's folders."""

import logging
from pathlib import Path

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions
from clover_serve.engine import Engine
from clover_serve.frontend.model import LoadedModel
from clover_serve.store.imports import missing_template

log = logging.getLogger(__name__)


def load_model(name: str, options: EngineOptions) -> LoadedModel:
    """The small files come first, so that a fault in one does not cost a load. A manager closes the result."""
    tokenizer = Tokenizer.load(options.model)
    template = load_template(options.model, tokenizer, options.chat_template)
    if template is None:
        log.warning(
            "%s has no chat template, so only /v1/completions will answer. See --chat-template-file.",
            name,
        )
    engine = Engine(options)
    engine.start()
    return LoadedModel(name, engine, tokenizer, template, options.controls)


def load_template(model: Path, tokenizer: Tokenizer, file: Path | None = None) -> ChatTemplate | None:
    """That in `file`, or the model's own, or for a Clover GGUF that has none, the one in Clover's repository."""
    if template := ChatTemplate.load(model, tokenizer, file):
        return template
    return ChatTemplate.load(model, tokenizer, file) if (file := missing_template(model)) else None
