"""A reply as a message in the chat format: whole, or in the pieces that a stream sends."""

import secrets
from collections.abc import Sequence

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Delta, Reasoning


class MessageWriter:
    """Turns one reply's deltas into a message's fields."""

    def __init__(self) -> None:
        self._calls = 0

    def fields(self, deltas: Sequence[Delta]) -> JsonObject:
        reasoning: list[str] = []
        content: list[str] = []
        names: dict[int, str] = {}  # of the calls that start here, by index
        arguments: dict[int, list[str]] = {}
        for delta in deltas:
            match delta:
                case Reasoning():
                    reasoning.append(delta.text)
                case Content():
                    content.append(delta.text)
                case CallStart():
                    names[self._calls], arguments[self._calls] = delta.name, []
                    self._calls += 1
                case Arguments():
                    arguments.setdefault(self._calls - 1, []).append(delta.text)
        calls = [_call_json(index, names.get(index), "".join(pieces)) for index, pieces in arguments.items()]
        fields = {"reasoning_content": "".join(reasoning), "content": "".join(content), "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}


class CallCollector:
    """Gathers one reply's deltas into whole tool calls. A call that was cut never becomes one."""

    def __init__(self) -> None:
        self.whole: list[JsonObject] = []
        self._name = ""
        self._arguments: list[str] = []

    def add(self, deltas: Sequence[Delta]) -> list[JsonObject]:
        """The calls that these deltas complete."""
        before = len(self.whole)
        for delta in deltas:
            match delta:
                case CallStart():
                    self._name, self._arguments = delta.name, []
                case Arguments():
                    self._arguments.append(delta.text)
                case CallEnd():
                    self.whole.append(_new_call(self._name, "".join(self._arguments)))
        return self.whole[before:]


def whole_message(deltas: Sequence[Delta], calls: list[JsonObject] | None = None) -> JsonObject:
    """`calls` are those of the deltas, if they have been given their ids already."""
    fields = MessageWriter().fields([delta for delta in deltas if isinstance(delta, Content | Reasoning)])
    if calls := calls or CallCollector().add(deltas):
        fields["tool_calls"] = calls
    return {"role": "assistant", "content": None, "reasoning_content": None, **fields}


def _call_json(index: int, name: str | None, arguments: str) -> JsonObject:
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    return {"index": index, **_new_call(name, arguments)}


def _new_call(name: str, arguments: str) -> JsonObject:
    call_id = f"call{secrets.token_hex(12)}"  # letters and digits only: some clients strip the rest
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
