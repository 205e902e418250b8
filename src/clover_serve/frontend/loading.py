"""The loader, which makes a `LoadedModel` from a model's folders."""

import logging

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions
from clover_serve.engine import Engine
from clover_serve.frontend.model import LoadedModel

log = logging.getLogger(__name__)


def load_model(name: str, options: EngineOptions) -> LoadedModel:
    """The small files come first, so that a fault in one does not cost a load. A manager closes the result."""
    tokenizer = Tokenizer.load(options.model)
    template = ChatTemplate.load(options.model, tokenizer)
    if template is None:
        log.warning("%s has no chat template, so only /v1/completions will answer.", name)
    engine = Engine(options)
    engine.start()
    return LoadedModel(name, engine, tokenizer, template, options.controls)
