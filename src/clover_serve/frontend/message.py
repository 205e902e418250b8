"""A reply as a message in the chat format: whole, or in the pieces that a stream sends."""

import secrets
from collections.abc import Sequence

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Delta, Reasoning, text_of


class MessageWriter:
    """Turns one reply's deltas into a message's fields."""

    def __init__(self) -> None:
        self._calls: list[CallStart] = []

    def fields(self, deltas: Sequence[Delta]) -> JsonObject:
        begun = len(self._calls)  # in earlier pieces
        arguments: dict[int, str] = {}
        for delta in deltas:
            if isinstance(delta, CallStart):
                arguments[len(self._calls)] = ""
                self._calls.append(delta)
            elif isinstance(delta, Arguments):
                arguments[len(self._calls) - 1] = arguments.get(len(self._calls) - 1, "") + delta.text
        calls = [
            {"index": index} | _call_json(self._calls[index], text, opens=index >= begun)
            for index, text in arguments.items()
        ]
        fields = {
            "reasoning_content": text_of(deltas, Reasoning),
            "content": text_of(deltas, Content),
            "tool_calls": calls,
        }
        return {name: value for name, value in fields.items() if value}


class CallCollector:
    """Gathers one reply's deltas into whole tool calls. A call that was cut never becomes one."""

    def __init__(self) -> None:
        self.whole: list[JsonObject] = []
        self._start = CallStart("")
        self._arguments: list[str] = []

    def add(self, deltas: Sequence[Delta]) -> list[JsonObject]:
        """The calls that these deltas complete."""
        before = len(self.whole)
        for delta in deltas:
            match delta:
                case CallStart():
                    self._start, self._arguments = delta, []
                case Arguments():
                    self._arguments.append(delta.text)
                case CallEnd():
                    self.whole.append(_call_json(self._start, "".join(self._arguments)))
        return self.whole[before:]


def whole_message(deltas: Sequence[Delta], calls: list[JsonObject] | None = None) -> JsonObject:
    """`calls` are those of the deltas, if they have been given their ids already."""
    message: JsonObject = {
        "role": "assistant",
        "content": text_of(deltas, Content) or None,
        "reasoning_content": text_of(deltas, Reasoning) or None,
    }
    calls = calls or CallCollector().add(deltas)
    return message | {"tool_calls": calls} if calls else message


def _call_json(call: CallStart, text: str, *, opens: bool = True) -> JsonObject:
    kind, field = ("custom", "input") if call.custom else ("function", "arguments")
    if not opens:
        return {kind: {field: text}}
    call_id = f"call{secrets.token_hex(12)}"  # letters and digits only: some clients strip the rest
    return {"id": call_id, "type": kind, kind: {"name": call.name, field: text}}
