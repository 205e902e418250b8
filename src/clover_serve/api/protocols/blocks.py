"""A reply as a row of blocks that open, grow and close, which is how Responses and Messages both stream."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from clover_serve.api.exchange import Body, Translation, to_json
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Reasoning
from clover_serve.chat.parser import Ending
from clover_serve.frontend.generation import Generation, ReplyUpdate
from clover_serve.frontend.logprobs import ScoredToken

Kind = Literal["reasoning", "content", "call"]


@dataclass
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call."""

    kind: Kind
    index: int
    name: str = ""  # of the function that a call names
    custom: bool = False  # that tool takes free text
    # Some clients keep only letters and digits.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)  # of a run of text, if they were asked for
    cut: bool = False  # the reply ended inside it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockTranslation(Translation[Body]):
    """A protocol whose reply is content blocks. Each hook gives events as objects, named by their `type`."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._blocks: list[ContentBlock] = []
        self._open: ContentBlock | None = None
        self._sends_reasoning = True

    @abstractmethod
    def _opened(self, block: ContentBlock) -> list[JsonObject]: ...

    @abstractmethod
    def _grown(self, block: ContentBlock, text: str, scores: Sequence[ScoredToken]) -> list[JsonObject]: ...

    @abstractmethod
    def _closed(self, block: ContentBlock) -> list[JsonObject]: ...

    @abstractmethod
    def _ended(self, ending: Ending, generation: Generation) -> list[JsonObject]: ...

    @abstractmethod
    def _reply(
        self, blocks: Sequence[ContentBlock], ending: Ending, generation: Generation
    ) -> JsonObject: ...

    def whole(self, updates: Sequence[ReplyUpdate], generation: Generation) -> JsonObject:
        for update in updates:
            list(self._advance(update))
        return self._reply(self._finished_blocks(), updates[-1].ending or "stop", generation)

    def events(self, update: ReplyUpdate, generation: Generation) -> str:
        events = list(self._advance(update))
        return self._frame(*events, *(self._ended(update.ending, generation) if update.ending else ()))

    def _finished_blocks(self) -> list[ContentBlock]:
        return [block for block in self._blocks if not (block.cut and block.kind == "call")]

    def _frame(self, *events: JsonObject) -> str:
        return "".join(f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events)

    def _advance(self, update: ReplyUpdate) -> Iterator[JsonObject]:
        unsent = update.answer_scores
        for delta in update.deltas:
            if isinstance(delta, CallStart):
                yield from self._start("call", delta.name, delta.custom)
            elif isinstance(delta, CallEnd):
                yield from self._close()
            elif self._sends_reasoning or not isinstance(delta, Reasoning):
                if not isinstance(delta, Arguments):
                    kind: Kind = "reasoning" if isinstance(delta, Reasoning) else "content"
                    if self._open is None or self._open.kind != kind:
                        yield from self._start(kind)
                scores, unsent = (unsent, ()) if isinstance(delta, Content) else ((), unsent)
                self._blocks[-1].pieces.append(delta.text)
                self._blocks[-1].scores += scores
                yield from self._grown(self._blocks[-1], delta.text, scores)
        if update.ending and self._open:
            self._open.cut = update.ending == "length"
            yield from self._close()

    def _start(self, kind: Kind, name: str = "", custom: bool = False) -> Iterator[JsonObject]:
        yield from self._close()
        self._open = ContentBlock(kind, len(self._blocks), name, custom)
        self._blocks.append(self._open)
        yield from self._opened(self._open)

    def _close(self) -> Iterator[JsonObject]:
        if self._open:
            yield from self._closed(self._open)
        self._open = None
