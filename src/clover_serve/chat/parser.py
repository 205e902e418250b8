"""Splits a reply's text into reasoning, content and tool calls, the same however the text arrives."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from clover_serve.chat.calls import CallReader
from clover_serve.chat.conversation import Tool
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Delta, Reasoning
from clover_serve.chat.filters import StopStrings, TrailingSpace
from clover_serve.chat.grammar.layout import ANSWER_GAP
from clover_serve.chat.scanner import Scanner, Waiting
from clover_serve.chat.tokenizer import END_THINK, THINK, TOOL_CALL

Ending = Literal["stop", "length", "tool_calls"]


class OutputParser(Protocol):
    """Reads one reply. Once `ending` is set, it takes no more text."""

    ending: Ending | None
    in_reasoning: bool
    stops: StopStrings

    def add(self, text: str, *, spelled: bool = False) -> list[Delta]:
        """What the new text settles. It may end the reply, as a stop string does.

        `spelled`: the text is known to come from ordinary tokens, and not from a control token.
        """

    def finish(self, *, cut: bool) -> list[Delta]:
        """All that was held back. `cut`: the token limit ended the reply, and not the model."""


class PlainParser:
    """The parser of a raw completion: everything up to a stop string is content."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stops = StopStrings(stop)
        self.ending: Ending | None = None
        self.in_reasoning = False

    def add(self, text: str, *, spelled: bool = False) -> list[Delta]:
        text = self.stops.add(text)
        if self.stops.matched:
            self.ending = "stop"
        return [Content(text)] if text else []

    def finish(self, *, cut: bool) -> list[Delta]:
        self.ending = "length" if cut else "stop"
        text = self.stops.flush()
        return [Content(text)] if text else []


class NoReply(PlainParser):
    """The parser of a request that only has its prompt read. The token that the engine must sample is dropped."""


class ChatParser:
    """The parser of an assistant's turn.

    Reasoning and content lose the whitespace around them, as in templates, but for the answer's first indentation.
    """

    def __init__(
        self,
        *,
        thinking: bool,
        tools: Sequence[Tool] = (),
        stop: Sequence[str] = (),
        max_calls: int | None = None,
        constrained: bool = False,  # a grammar shapes the reply, so there is nothing to repair
        prefilled: bool = False,  # the answer, or else the reasoning, began in the prompt, so its first space counts
        verbatim: bool = False,  # a grammar of text shapes the answer, so all its spaces and tags count
    ) -> None:
        self.ending: Ending | None = None
        self.in_reasoning = False
        self._tools = tools
        self._max_calls = max_calls
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, tools, self._add_to_call, constrained=constrained)
        self._constrained = constrained
        self._call_count = 0
        self._custom_arguments: list[str] | None = None  # of the open call, if its tool takes free text
        self._offsets: deque[int] = deque()  # where each character of the content that is held back was read
        self.stops = StopStrings(stop)
        self._verbatim = verbatim
        self._has_reasoning = prefilled and thinking
        self._has_content = (prefilled and not thinking) or verbatim
        self._indent: str | None = ""  # the answer's first line so far. None on a line that began with a tag
        self._reasoning_space, self._content_space = TrailingSpace(), TrailingSpace()
        self._on_cut: Callable[[str], None] | None = None  # where undecided text goes if nothing follows it
        self._parser = self._read(thinking)

    def add(self, text: str, *, spelled: bool = False) -> list[Delta]:
        self._scanner.feed(text, spelled=spelled)
        next(self._parser, None)
        return self._drain()

    def finish(self, *, cut: bool) -> list[Delta]:
        # After a cut the parser is not resumed: it would take the cut for the end of the turn.
        if not cut:
            self._scanner.ended = True
            next(self._parser, None)
        elif self._on_cut:
            self._on_cut(self._scanner.take(len(self._scanner.text)))
        self._write_content(self.stops.flush())
        # A call that the model left unfinished must not be run, and `length` is what tells a client so.
        self._end("length" if cut or self._calls.inside else None)
        return self._drain()

    def _read(self, thinking: bool) -> Waiting[None]:
        scanner = self._scanner
        self._on_cut = self._add_cut_reasoning if thinking else self._add_cut_content
        # The model may open the block itself, whether or not the prompt has.
        if thinking or not self._has_content:
            end = yield from scanner.after_control(THINK, (yield from scanner.after_space(0)))
            scanner.take(end)
            thinking = thinking or end > 0
        if thinking:
            self._indent, self.in_reasoning = None, True
            yield from self._read_reasoning()
            self._on_cut, self.in_reasoning = None, False
            if self._verbatim:
                scanner.take((yield from scanner.after(ANSWER_GAP, 0)))
        yield from self._read_answer()

    def _read_reasoning(self) -> Waiting[None]:
        scanner = self._scanner
        self._on_cut = None
        if not self._has_reasoning:
            yield from scanner.take_space()
        self._on_cut = self._add_reasoning
        while (yield from scanner.take_until_tag(self._add_reasoning)):
            if end := (yield from scanner.after_control(END_THINK, 0)):
                scanner.take(end)
                scanner.at_line_start = True
                return
            opens_call = not self._constrained and (yield from self._calls.opening())
            if opens_call and (yield from self._calls_end_the_turn()):
                return
            self._add_reasoning(scanner.take(1))

    def _calls_end_the_turn(self) -> Waiting[bool]:
        """A call inside reasoning is real if only whole calls are left. Otherwise it is only reasoning."""
        scanner = self._scanner
        end = yield from scanner.find_control(END_THINK)
        if not (yield from scanner.ends_at(end + len(END_THINK))):
            return False
        trial = ChatParser(thinking=False, tools=self._tools)
        deltas = trial.add(scanner.text[:end]) + trial.finish(cut=False)
        if deltas[-1:] != [CallEnd()] or any(isinstance(delta, Content) for delta in deltas):
            return False
        scanner.text = scanner.text[:end]
        return True

    def _read_answer(self) -> Waiting[None]:
        scanner = self._scanner
        self._on_cut = self._add_cut_content
        while (yield from scanner.take_until_tag(self._add_content)) and not self.ending:
            if not (opening := (yield from self._calls.opening())):
                self._add_content(scanner.take(1))
                continue
            self._write_content(self.stops.flush())
            self._on_cut = self._indent = None
            yield from self._calls.read(opening)
            self._call_count += 1
            if self._call_count == self._max_calls and not self._calls.inside:
                self._end()
                return
            yield from self._calls.take_wrapper_end()
            self._on_cut = self._add_cut_content

    def _add_to_call(self, delta: Delta) -> None:
        """The model calls a custom tool as a function of one string, which is all that the client wants."""
        match delta, self._custom_arguments:
            case CallStart(), _ if any(tool.custom and tool.name == delta.name for tool in self._tools):
                self._custom_arguments = []
                self._deltas.append(CallStart(delta.name, custom=True))
            case Arguments(), list(pieces):
                pieces.append(delta.text)
            case CallEnd(), list(pieces):
                arguments = json.loads("".join(pieces) or "{}")
                text = arguments.get("input", next(iter(arguments.values()), ""))
                self._deltas += [Arguments(text if isinstance(text, str) else json.dumps(text)), delta]
                self._custom_arguments = None
            case _:
                self._deltas.append(delta)

    def _add_reasoning(self, text: str) -> None:
        if text := self._reasoning_space.add(text):
            self._deltas.append(Reasoning(text))

    def _add_cut_reasoning(self, text: str) -> None:
        self._add_reasoning(text.lstrip())

    def _add_content(self, text: str) -> None:
        # The layout before the answer goes first, so that a stop string such as "\n" cannot match it.
        if not self._has_content:
            text = self._after_blank_lines(text)
            self._has_content = bool(text)
        self._offsets.extend(range(self._scanner.num_taken - len(text), self._scanner.num_taken))
        self._write_content(self.stops.add(text))
        if self.stops.matched:
            self._end()

    def _after_blank_lines(self, text: str) -> str:
        visible = text.lstrip()
        _, line_break, space = text[: len(text) - len(visible)].rpartition("\n")
        if line_break:
            self._indent = space
        elif self._indent is not None:
            self._indent += space
        return (self._indent or "") + visible if visible else ""

    def _add_cut_content(self, text: str) -> None:
        if not text.startswith(TOOL_CALL):  # a call that was cut before its name
            self._add_content(text)

    def _write_content(self, text: str) -> None:
        if text := text if self._verbatim else self._content_space.add(text):
            self._deltas.append(Content(text, [self._offsets.popleft() for _ in text]))

    def _end(self, ending: Ending | None = None) -> None:
        self.ending = self.ending or ending or ("tool_calls" if self._call_count else "stop")

    def _drain(self) -> list[Delta]:
        deltas = self._deltas.copy()
        self._deltas.clear()
        return deltas
