"""Reads Qwen's tool calls as they are written, and turns their parameters into JSON.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

This only looks like XML. Nothing in a value is escaped, so a value may hold any of these tags, and only
what follows a closing tag tells whether it closes anything. Unless a grammar shapes the call, the model's usual slips
are mended: JSON in place of the tags, and closing tags that are missing, doubled or misnamed.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from clover_serve.chat.choice import tools_by_name
from clover_serve.chat.conversation import JsonObject, Tool
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Delta
from clover_serve.chat.formats import GrammarFormat
from clover_serve.chat.grammar.layout import (
    END_FUNCTION,
    END_PARAMETER,
    FUNCTION,
    INPUT_CLOSING,
    PARAMETER,
    VALUE_ENDS,
)
from clover_serve.chat.grammar.trials import derives
from clover_serve.chat.limits import load_json
from clover_serve.chat.scanner import Scanner, Waiting
from clover_serve.chat.tokenizer import END_TOOL_CALL, TOOL_CALL
from clover_serve.chat.values import Parameter, dumped, fits, to_json

_CALL_TAGS = (
    "function",
    "tool",
    "param",
    "invoke",
)  # how the names of a call's own tags begin, right or wrong
_MOST_STRAY_TAGS = 4


class CallOpening(NamedTuple):
    """The start of a call."""

    name: str
    end: int  # the offset after it
    arguments: JsonObject | None = None  # if the whole call was one JSON object


class CallReader:
    """The parser of tool calls, which emits their names and arguments as deltas."""

    def __init__(
        self, scanner: Scanner, tools: Sequence[Tool], emit: Callable[[Delta], None], *, constrained: bool
    ) -> None:
        self._scanner = scanner
        self._tools = tools_by_name(tools)
        self._constrained = constrained
        self._emit = emit
        self.inside = False  # a call has started and not ended
        self._tool = Tool("")  # of that call
        self._given: set[str] = set()  # the keys that its arguments hold

    def opening(self) -> Waiting[CallOpening | None]:
        """The start of the call that opens here, if one does."""
        scanner = self._scanner
        if not self._tools or (self._constrained and not (yield from scanner.after_control(TOOL_CALL, 0))):
            return None
        if at := (yield from scanner.after(TOOL_CALL, 0)):
            at = yield from scanner.after_space(at)
            if tag := (yield from scanner.named_tag(FUNCTION, at)):
                return CallOpening(*tag)
            return (yield from self._element_opening(at)) or (yield from self._json_opening(at))
        # The model sometimes omits the wrapper. A declared function that starts a line is still a call.
        tag = (yield from scanner.named_tag(FUNCTION, 0)) if scanner.at_line_start else None
        return CallOpening(*tag) if tag and tag[0] in self._tools else None

    def read(self, opening: CallOpening) -> Waiting[None]:
        """Take the call that `opening` found. If the text ends inside it, its JSON stays unfinished."""
        self._scanner.take(opening.end)
        self.inside = True
        self._tool, self._given = self._tools.get(opening.name) or Tool(opening.name), set()
        self._emit(CallStart(self._tool.name))
        self._emit(Arguments("{"))
        arguments = opening.arguments
        if arguments is None:
            arguments, end = yield from self._json_object((yield from self._scanner.after_space(0)))
            self._scanner.take(end)
        for key, value in (arguments or {}).items():
            self._write_key(key)
            self._emit(Arguments(dumped(value)))
        if arguments is not None or (yield from self._read_parameters()):
            self.inside = False
            self._emit(Arguments("}"))
            self._emit(CallEnd())

    def take_wrapper_end(self) -> Waiting[None]:
        """Take the closing tags after a call. Those that close nothing are not content either."""
        scanner = self._scanner
        while (tag := (yield from scanner.closing_tag((yield from scanner.after_space(0))))) and (
            tag[0] == END_TOOL_CALL[2:-1] or (tag[0].startswith(_CALL_TAGS) and not self._constrained)
        ):
            scanner.take(tag[1])

    def _element_opening(self, at: int) -> Waiting[CallOpening | None]:
        """`<function>NAME</function>`, with the arguments after it."""
        if not (start := (yield from self._scanner.after("<function>", at))):
            return None
        for name in self._tools:
            if end := (yield from self._scanner.after(name + END_FUNCTION, start)):
                return CallOpening(name, end)
        return None

    def _json_opening(self, at: int) -> Waiting[CallOpening | None]:
        """`{"name": ..., "arguments": ...}`, as earlier Qwen models wrote calls."""
        call, end = yield from self._json_object(at)
        if call is None or not isinstance(name := call.get("name"), str) or name not in self._tools:
            return None
        beside = {key: value for key, value in call.items() if key != "name"}
        arguments = call.get("arguments", call.get("parameters", beside)) or {}
        arguments = _parsed_object(arguments) if isinstance(arguments, str) else arguments
        return CallOpening(name, end, arguments) if isinstance(arguments, dict) else None

    def _json_object(self, at: int) -> Waiting[tuple[JsonObject | None, int]]:
        """The object at `at` and the offset after it, or None and 0."""
        end = yield from self._scanner.after_object(at)
        found = _parsed_object(self._scanner.text[at:end]) if end else None
        return found, 0 if found is None else end

    def _read_parameters(self) -> Waiting[bool]:
        """Whether a tag, of any kind, closed them: the turn may end there without losing part of a value."""
        scanner = self._scanner
        closed = False
        while (yield from scanner.take_until_tag(lambda _layout: None)):
            if tag := (yield from scanner.named_tag(PARAMETER, 0)):
                key, end = tag
                scanner.take(end)
                scanner.take((yield from scanner.after("\n", 0)))
                closed = yield from self._read_parameter(key)
            elif end := (yield from scanner.after(END_FUNCTION, 0)) or (
                yield from scanner.after(END_TOOL_CALL, 0)
            ):
                scanner.take(end)
                return True
            else:
                scanner.take(1)
        return closed

    def _read_parameter(self, key: str) -> Waiting[bool]:
        """A string is written as it arrives, and any other type once it is whole. False if the text ends first."""
        read = self._read_exact if self._constrained else partial(self._read_value, key)
        if self._constrained and isinstance(self._tool.input_format, GrammarFormat):
            return (yield from self._read_input(key, self._tool.input_format.text))
        if key in self._given:  # the first may have been streamed already, so it stands
            return (yield from read(lambda _text: None))
        parameter = Parameter.of(self._tool.parameters or {}, key)
        if parameter.types == {"string"}:
            self._write_key(key)
            string = _StreamedString(self._emit)
            if closed := (yield from read(string.add)):
                self._emit(Arguments('"'))
            return closed
        pieces: list[str] = []
        if not (yield from read(pieces.append)):
            return False
        text = "".join(pieces).removesuffix("\n")
        if text.strip() or parameter.may_be_text or parameter.required or self._constrained:
            is_promised, schema = self._constrained and self._tool.strict, self._tool.parameters or {}
            value = to_json(text, parameter, saturate=self._constrained and bool(parameter.types))
            is_guess = is_promised and parameter.may_be_text and not value.startswith('"')
            if is_guess and not (fits(schema, key, value) or fits(schema, key, text.strip())):
                value = json.dumps(text, ensure_ascii=False)  # the grammar let it pass as a string
            self._write_key(key)
            self._emit(Arguments(value))
        return True

    def _read_input(self, key: str, grammar: str) -> Waiting[bool]:
        """Take a custom tool's input, which runs to `</tool_call>` but for some tail of the closing tags.

        The longest tail that leaves a text of the tool's grammar is layout.
        """
        scanner = self._scanner
        end = yield from scanner.find_control(END_TOOL_CALL)
        if end == len(scanner.text):
            return False
        text = scanner.take(end)
        tails = [INPUT_CLOSING[start:] for start in range(len(INPUT_CLOSING) + 1)]
        inputs = [text.removesuffix(tail) for tail in tails if text.endswith(tail)]
        self._write_key(key)
        self._emit(Arguments(dumped(next((one for one in inputs if derives(grammar, one)), inputs[0]))))
        return True

    def _write_key(self, key: str) -> None:
        self._emit(Arguments(f"{', ' if self._given else ''}{dumped(key)}: "))
        self._given.add(key)

    def _read_exact(self, sink: Callable[[str], None]) -> Waiting[bool]:
        """Take a value exactly as the grammar delimits it, since a guess could undo what it guarantees."""
        scanner = self._scanner
        while (yield from scanner.take_until_tag(sink)):
            for ending in VALUE_ENDS:
                if (yield from scanner.after(ending, 0)):
                    return True
            sink(scanner.take(1))
        return False

    def _read_value(self, key: str, sink: Callable[[str], None]) -> Waiting[bool]:
        """Take a value up to its closing tag. False if the text ends first."""
        scanner = self._scanner
        quoted = 0  # calls that the value itself has opened, as a document about this format would
        has_markup = False  # it has opened a tag that a slip could be mistaken for, so nothing is mended
        while (yield from scanner.take_until_tag(sink)):
            if (yield from self._closes_turn()):
                return True
            if at := (yield from scanner.after(END_PARAMETER, 0)):
                at = yield from scanner.after_space(at)
                ends_function = yield from self._ends_function(at)
                if not quoted and (ends_function or (yield from scanner.named_tag(PARAMETER, at))):
                    return True
                quoted -= ends_function
            elif scanner.at_line_start and (tag := (yield from scanner.named_tag(FUNCTION, 0))):
                at = yield from scanner.after_space(tag[1])
                quoted += bool((yield from scanner.after(PARAMETER, at)))
            if (
                scanner.at_line_start
                and not (quoted or has_markup)
                and (yield from self._slip_ends_value(key))
            ):
                return True
            for opening in (PARAMETER[:-1], FUNCTION[:-1], f"<{key}"):
                has_markup = has_markup or bool((yield from scanner.after(opening, 0)))
            sink(scanner.take(1))
        return False

    def _slip_ends_value(self, key: str) -> Waiting[bool]:
        """Whether the line that starts here ends the value, though not as it should."""
        scanner = self._scanner
        if tag := (yield from scanner.named_tag(PARAMETER, 0)):  # the value was never closed
            is_new = tag[0] != key and tag[0] not in self._given
            return is_new and Parameter.of(self._tool.parameters or {}, tag[0]).declared
        at = 0
        for _ in range(_MOST_STRAY_TAGS):
            tag = yield from scanner.closing_tag(at)
            if not tag or not (tag[0].startswith(_CALL_TAGS) if at else tag[0] in ("parameter", key)):
                break
            at = yield from scanner.after_space(tag[1])
            if (
                (yield from scanner.named_tag(PARAMETER, at))
                or (yield from self._ends_function(at))
                or (yield from scanner.after_control(END_TOOL_CALL, at))
                or (tag[0] != key and (yield from scanner.ends_at(at)))
            ):
                return True
        return False

    def _ends_function(self, at: int) -> Waiting[bool]:
        """Whether `</function>` stands at `at` as markup, and not in the middle of a line of code."""
        scanner = self._scanner
        if not (end := (yield from scanner.after(END_FUNCTION, at))):
            return False
        following = yield from scanner.after_space(end)
        return "\n" in scanner.text[end:following] or scanner.text[following : following + 1] in ("", "<")

    def _closes_turn(self) -> Waiting[bool]:
        """Whether only closing tags remain. They end the value even if one is missing or unbalanced."""
        scanner = self._scanner
        at = 0
        for tag in (END_PARAMETER, END_FUNCTION, END_TOOL_CALL):
            if end := (yield from scanner.after(tag, at)):
                at = yield from scanner.after_space(end)
        return at > 0 and (yield from scanner.ends_at(at))


class _StreamedString:
    """Writes a JSON string, but for its closing quote, as its text arrives."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._held = ""  # at most a newline: the one before the closing tag is layout
        emit(Arguments('"'))

    def add(self, text: str) -> None:
        self._held += text
        if ready := self._held.removesuffix("\n"):
            self._held = self._held[len(ready) :]
            self._emit(Arguments(json.dumps(ready, ensure_ascii=False)[1:-1]))


def _parsed_object(text: str) -> JsonObject | None:
    try:
        value = load_json(text.encode(errors="replace"), strict=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
