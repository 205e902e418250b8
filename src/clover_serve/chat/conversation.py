"""A conversation in no protocol's terms, and the repairs that let any history render."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from clover_serve.chat.tokenizer import END_THINK, THINK

Role = Literal["system", "user", "assistant", "tool"]
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: JsonObject | None = None  # a JSON Schema


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: JsonObject


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking


def read_arguments(text: str) -> JsonObject:
    """The arguments of a call in the history. One that was cut or garbled has none."""
    try:
        arguments = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def renderable(messages: Sequence[Message]) -> list[Message]:
    """Fit a history to what the templates accept: one system message, first, and at least one user message.

    Agents resend their history, so a refusal would be permanent. Later system messages stay where they are,
    as user turns, because moving one would change tokens that were already computed.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages))
    turns = [_as_turn(message) for message in messages[len(leading) :]]
    while turns and turns[-1] == Message("assistant"):
        turns.pop()
    # A tool result needs a turn before it, or the templates leave out its header.
    if not any(turn.role == "user" for turn in turns) or turns[0].role == "tool":
        turns.insert(0, Message("user"))
    system = "\n\n".join(message.content for message in leading if message.content)
    return [Message("system", system), *turns] if leading else turns


def _as_turn(message: Message) -> Message:
    if message.role == "system":
        return replace(message, role="user")
    if message.role == "assistant" and not message.reasoning:
        # Some clients keep reasoning inside the content. Left there, its tags would be plain text.
        thought, closed, answer = message.content.lstrip().partition(END_THINK)
        if closed and thought.startswith(THINK):
            return replace(message, reasoning=thought.removeprefix(THINK).strip(), content=answer.lstrip())
    return message
