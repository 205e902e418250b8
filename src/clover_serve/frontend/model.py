"""A loaded model: an engine, with the tokenizer and the chat template that turn text into its requests."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from llguidance import LLMatcher

from clover_serve.chat.attachments import with_attachments_read
from clover_serve.chat.conversation import Conversation
from clover_serve.chat.images import ImageDecoder
from clover_serve.chat.recall import ToolRecall
from clover_serve.chat.template import ChatTemplate, Prompt
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import ControlsName, EngineInfo, EngineStats, Event, ImageSpan, Request, SamplingParams
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.store.in_use import InUse
from clover_serve.util.errors import RequestError

MAX_WARNINGS = 1024


class AcceptedRequest(Protocol):
    """A request that the engine has accepted."""

    @property
    def sampling(self) -> SamplingParams:
        """With the model's defaults filled in."""

    def cancel(self) -> None: ...


class EngineClient(Protocol):
    """The part of the engine that the front end uses."""

    on_memory_pressure: Callable[[], None]  # called when other programs need the memory of an idle model

    @property
    def info(self) -> EngineInfo: ...

    @property
    def healthy(self) -> bool: ...

    @property
    def stats(self) -> EngineStats: ...

    def compile(self, grammar: str) -> LLMatcher | None: ...

    def submit(self, request: Request, listener: Callable[[Event], None]) -> AcceptedRequest: ...

    def unload(self) -> None:
        """As `close`, but its conversations are spilled for the next engine."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class LoadedModel:
    """A model that is in memory, and what is remembered between its requests."""

    name: str
    engine: EngineClient
    tokenizer: Tokenizer
    template: ChatTemplate | None
    controls: ControlsName | None = None  # for requests that name none
    folder: Path | None = None
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    created: int = field(default_factory=lambda: int(time.time()))
    recall: ToolRecall = field(default_factory=ToolRecall)
    image_decoder: ImageDecoder = field(default_factory=ImageDecoder)
    in_use: InUse = field(default_factory=InUse)  # keeps `rm` from its folders, also while it is asleep
    warned: set[str] = field(default_factory=set)

    def unload(self) -> None:
        """Give back the memory of the weights and the caches. Text can still be rendered and tokenized."""
        self.engine.unload()
        self.image_decoder.forget()

    def warn_once(self, log: logging.Logger, message: str) -> None:
        if message not in self.warned:
            if len(self.warned) >= MAX_WARNINGS:  # a client chooses the words of some
                self.warned.clear()
            self.warned.add(message)
            log.warning("%s", message)

    def render(self, conversation: Conversation) -> Prompt:
        if self.template is None:
            raise RequestError(f"{self.name} has no chat template; use /v1/completions.", param="messages")
        conversation = self.defaults.conversation_for(self.read_attachments(conversation))
        return self.template.encode(conversation, self.engine.info.context, self.engine.info.images)

    def read_attachments(self, conversation: Conversation) -> Conversation:
        info = self.engine.info
        return with_attachments_read(conversation, self.image_decoder, info.images, info.context)

    @cached_property
    def thinks(self) -> bool:
        """Whether the model thinks for a request that does not say."""
        return self.template is not None and self.template.thinks(
            self.defaults.conversation_for(Conversation(()))
        )

    def decode_images(self, prompt: Prompt) -> tuple[ImageSpan, ...]:
        info = self.engine.info
        if info.images is None or len(prompt.tokens) >= info.context:  # the engine will refuse such a prompt
            return ()
        return tuple(
            ImageSpan(at, self.image_decoder.decode(image, info.images)) for at, image in prompt.images
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, self.engine.info.context)

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self.engine.info.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"The ids in {param} must be from 0 to {size - 1}.", param=param)
