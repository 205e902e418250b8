"""What is being served."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from clover_serve.api.record import Record
from clover_serve.chat.conversation import Conversation
from clover_serve.chat.recall import ToolRecall
from clover_serve.chat.template import ChatTemplate, Prompt
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineInfo, EngineStats, Event, Request
from clover_serve.errors import RequestError, UnavailableError


class Job(Protocol):
    def cancel(self) -> None: ...


class Engine(Protocol):
    """The part of the engine that the server uses."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def healthy(self) -> bool: ...

    @property
    def stats(self) -> EngineStats: ...

    def submit(self, request: Request, listener: Callable[[Event], None]) -> Job: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate | None
    created: int = field(default_factory=lambda: int(time.time()))
    recall: ToolRecall = field(default_factory=ToolRecall)

    def render(self, conversation: Conversation) -> Prompt:
        if self.template is None:
            raise RequestError(f"{self.name} has no chat template; use /v1/completions.", param="messages")
        return self.template.encode(conversation, self.engine.info.context)

    def encode(self, text: str) -> list[int]:
        self.tokenizer.refuse_if_vast(text, self.engine.info.context)
        return self.tokenizer.encode(text)

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self.engine.info.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"The ids in {param} must be from 0 to {size - 1}.", param=param)


@dataclass
class Service:
    """The server's state. It answers before there is a model, to say that one is loading."""

    served: Served | None = None
    keep_alive_seconds: float = 10.0  # agents give up on a silent stream
    observers: list[Callable[[Record], None]] = field(default_factory=list)  # told of each ended generation

    def ready(self) -> Served:
        if self.served is None:
            raise UnavailableError("The model is still loading; try again when /health answers 200.")
        return self.served
