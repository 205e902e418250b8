"""What is being served, and the one request that every protocol is translated into."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from clover_serve.api.record import Record
from clover_serve.chat.conversation import Conversation
from clover_serve.chat.reply import ChatReply, PlainReply, Reply
from clover_serve.chat.template import ChatTemplate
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
class Order:
    """A request in no protocol's terms."""

    prompt: Conversation | str | Sequence[int]  # text and tokens are continued as they are
    settings: Request  # its prompt is empty until `Served.prepare` has the tokens
    stop: Sequence[str] = ()
    max_calls: int | None = None  # 0: the tools stay in the prompt, but nothing is read as a call


@dataclass(frozen=True)
class Served:
    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate | None
    created: int = field(default_factory=lambda: int(time.time()))

    def prepare(self, order: Order) -> tuple[Request, Reply]:
        """The engine's request, and the reader for its reply. Too slow for the event loop."""
        reply: Reply
        if isinstance(order.prompt, Conversation):
            if self.template is None:
                raise RequestError(
                    f"{self.name} has no chat template; use /v1/completions.", param="messages"
                )
            prompt = self.template.encode(order.prompt)
            tokens, thinking_off = prompt.tokens, not prompt.thinking
            reply = ChatReply(
                thinking=prompt.thinking,
                tools=() if order.max_calls == 0 else order.prompt.tools,
                stop=order.stop,
                max_calls=order.max_calls,
            )
        else:
            tokens = tuple(self.tokenizer.encode(p) if isinstance(p := order.prompt, str) else p)
            thinking_off = self.tokenizer.closed_thinking(tokens)
            reply = PlainReply(order.stop)
        return replace(order.settings, prompt=tokens, thinking_off=thinking_off), reply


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
