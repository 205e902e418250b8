"""Reads Qwen's tool calls as they are written, and turns their parameters into JSON.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

This only looks like XML. Nothing in a value is escaped, so a value may hold any of these tags, and only
what follows a closing tag tells whether it closes anything.
"""

import json
from collections.abc import Callable, Sequence

from clover_serve.chat.choice import tools_by_name
from clover_serve.chat.conversation import Tool
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Delta
from clover_serve.chat.scanner import Scanner, Waiting
from clover_serve.chat.tokenizer import END_TOOL_CALL, TOOL_CALL
from clover_serve.chat.values import parameter_types, to_json

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
# Under a grammar, a value ends at the first of these and nowhere else.
VALUE_ENDS = (f"{END_PARAMETER}\n{PARAMETER}", f"{END_PARAMETER}\n{END_FUNCTION}")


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

    def opening(self) -> Waiting[tuple[str, int] | None]:
        """The function's name and the offset after it, if a call opens here."""
        scanner = self._scanner
        if not self._tools or (self._constrained and not (yield from scanner.after_control(TOOL_CALL, 0))):
            return None
        if at := (yield from scanner.after(TOOL_CALL, 0)):
            return (yield from scanner.named_tag(FUNCTION, (yield from scanner.after_space(at))))
        # The model sometimes omits the wrapper. A declared function that starts a line is still a call.
        tag = (yield from scanner.named_tag(FUNCTION, 0)) if scanner.at_line_start else None
        return tag if tag and tag[0] in self._tools else None

    def read(self, name: str, start: int) -> Waiting[None]:
        """Take the call that `opening` found. If the text ends inside it, its JSON stays unfinished."""
        scanner = self._scanner
        scanner.take(start)
        self.inside = True
        tool = self._tools.get(name) or Tool(name)
        self._emit(CallStart(tool.name))
        self._emit(Arguments("{"))
        separator = ""
        closed = False  # by a tag, of any kind: the turn may end there without losing part of a value
        while (yield from scanner.take_until_tag(lambda _layout: None)):
            if tag := (yield from scanner.named_tag(PARAMETER, 0)):
                key, end = tag
                scanner.take(end)
                self._emit(Arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: "))
                separator = ", "
                value = _Value(parameter_types(tool.parameters or {}, key), self._emit)
                closed = yield from (self._read_exact if self._constrained else self._read_value)(value)
            elif end := (yield from scanner.after(END_FUNCTION, 0)) or (
                yield from scanner.after(END_TOOL_CALL, 0)
            ):
                scanner.take(end)
                closed = True
                break
            else:
                scanner.take(1)
        if closed:
            self.inside = False
            self._emit(Arguments("}"))
            self._emit(CallEnd())

    def take_wrapper_end(self) -> Waiting[None]:
        scanner = self._scanner
        scanner.take((yield from scanner.after(END_TOOL_CALL, (yield from scanner.after_space(0)))))

    def _read_exact(self, value: "_Value") -> Waiting[bool]:
        """Take a value exactly as the grammar delimits it, since a guess could undo what it guarantees."""
        scanner = self._scanner
        scanner.take((yield from scanner.after("\n", 0)))
        while (yield from scanner.take_until_tag(value.add)):
            for ending in VALUE_ENDS:
                if (yield from scanner.after(ending, 0)):
                    value.close()
                    return True
            value.add(scanner.take(1))
        return False

    def _read_value(self, value: "_Value") -> Waiting[bool]:
        """Take a value up to its closing tag. False if the text ends first."""
        scanner = self._scanner
        scanner.take((yield from scanner.after("\n", 0)))
        quoted = 0  # calls that the value itself has opened, as a document about this format would
        while (yield from scanner.take_until_tag(value.add)):
            if (yield from self._closes_turn()):
                break
            if at := (yield from scanner.after(END_PARAMETER, 0)):
                at = yield from scanner.after_space(at)
                ends_function = yield from self._ends_function(at)
                if not quoted and (ends_function or (yield from scanner.named_tag(PARAMETER, at))):
                    break
                quoted -= ends_function
            elif scanner.at_line_start and (tag := (yield from scanner.named_tag(FUNCTION, 0))):
                at = yield from scanner.after_space(tag[1])
                quoted += bool((yield from scanner.after(PARAMETER, at)))
            value.add(scanner.take(1))
        else:
            return False
        value.close()
        return True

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


class _Value:
    """Writes one value as JSON: a string as it arrives, and any other type once it is whole."""

    def __init__(self, types: set[str], emit: Callable[[Delta], None]) -> None:
        self._types = types
        self._emit = emit
        self._streams = types == {"string"}
        self._held = ""  # of a string, at most a newline: the one before the closing tag is layout
        if self._streams:
            emit(Arguments('"'))

    def add(self, text: str) -> None:
        self._held += text
        if self._streams and (ready := self._held.removesuffix("\n")):
            self._held = self._held[len(ready) :]
            self._emit(Arguments(json.dumps(ready, ensure_ascii=False)[1:-1]))

    def close(self) -> None:
        self._emit(Arguments('"' if self._streams else to_json(self._held.removesuffix("\n"), self._types)))
