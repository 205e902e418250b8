"""A conversation in no protocol's terms, and the repairs that let any history render."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, ClassVar, Literal

from clover_serve.chat.formats import TextFormat
from clover_serve.chat.limits import load_json
from clover_serve.chat.thinking import Thinking
from clover_serve.chat.tokenizer import END_THINK, THINK

Role = Literal["system", "user", "assistant", "tool"]
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None  # a JSON Schema
    strict: bool = False  # its calls must fit the schema, even when the model chooses whether to call
    namespace: str | None = None  # if set, `name` is the qualified one
    custom: bool = False  # it takes free text, which the model writes as its one parameter, `input`
    input_format: TextFormat | None = None  # what that text must match
    searches: bool = False  # it is the client's search for further tools

    @property
    def bare_name(self) -> str:
        return self.name.removeprefix(qualified(self.namespace, ""))


@dataclass(frozen=True)
class ToolCall:
    """A call in an earlier turn."""

    name: str
    arguments: JsonObject
    id: str = ""


@dataclass(frozen=True)
class SentImage:
    """An image as a request holds it, not yet decoded."""

    data: str | None  # in base64. None: the request only points to it, as with a URL
    label: ClassVar[str] = "image"


@dataclass(frozen=True)
class SentFile:
    """A file as a request holds it, not yet read."""

    data: str | None  # as in SentImage
    name: str = ""
    context: str = ""  # what the sender says about it

    @property
    def label(self) -> str:
        return f"file {self.name!r:.200}" if self.name else "file"


@dataclass(frozen=True)
class UnreadableMedia:
    """Audio or video."""

    label: str


Piece = str | SentImage | SentFile | UnreadableMedia


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's message answers
    tool_name: str = ""  # of that call, for clients that send no ids
    pieces: tuple[Piece, ...] = ()  # if it holds attachments: its content, piece by piece


@dataclass(frozen=True)
class Conversation:
    """All that a chat template renders."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    prefill: str = ""  # the start of the answer, which the model continues without reasoning
    prefill_reasoning: str = ""  # the reasoning before that. With no `prefill`, the model continues it
    thinking: Thinking = field(default_factory=Thinking)

    @property
    def can_continue(self) -> bool:
        return any(last.role == "assistant" and not last.tool_calls for last in self.messages[-1:])

    def continuing(self) -> "Conversation":
        """The same, with the last message taken as the start of the reply."""
        last = _as_turn(self.messages[-1])
        if not last.reasoning and last.content.lstrip().startswith(THINK):
            last = Message("assistant", reasoning=last.content.lstrip().removeprefix(THINK))
        return replace(
            self, messages=self.messages[:-1], prefill=last.content, prefill_reasoning=last.reasoning.lstrip()
        )


def qualified(namespace: str | None, name: str) -> str:
    """The model knows no namespaces, so it is shown one name that holds both."""
    return f"{namespace}__{name}" if namespace else name


def framed(text: str, **about: str) -> str:
    """A document as the model is shown it."""
    attributes = "".join(
        f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in about.items() if value
    )
    return f"\n<document{attributes}>\n{text}\n</document>\n"


def cannot_see(label: str, cause: str = "") -> str:
    """What the model is shown in place of an attachment, so that it does not make the content up."""
    return f"\n[You cannot see the {label} that was attached here{f': {cause}' if cause else ''}.]\n"


def read_arguments(sent: Any) -> JsonObject:
    """The arguments of a call in the history, as JSON text or parsed. One that was cut or garbled has none."""
    try:
        arguments = load_json(sent.encode(errors="replace"), strict=False) if isinstance(sent, str) else sent
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def renderable(messages: Sequence[Message]) -> list[Message]:
    """Fit a history to what the templates accept: one system message, first, and at least one user message.

    Agents resend their history, so a refusal would be permanent. Later system messages stay where they are,
    as user turns, because moving one would change tokens that were already computed.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages))
    turns = _in_call_order([_as_turn(message) for message in messages[len(leading) :]])
    while turns and turns[-1] == Message("assistant"):
        turns.pop()
    # A history that opens in a tool loop keeps this turn when a user joins it later.
    if not any(turn.role == "user" for turn in turns) or turns[0].role == "tool" or turns[0].tool_calls:
        turns.insert(0, Message("user"))
    system = "\n\n".join(message.content for message in leading if message.content)
    return [Message("system", system), *turns] if leading else turns


def _in_call_order(turns: list[Message]) -> list[Message]:
    """The prompt holds no ids, so only a result's place says which call it answers."""
    ordered: list[Message] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        ordered += _answering(ordered[-1].tool_calls, run) if are_results and ordered else run
    return ordered


def _answering(calls: Sequence[ToolCall], results: list[Message]) -> list[Message]:
    """The results in the order of their calls: by id, or else by the tool's name, or else as they came."""
    by_id = {call.id: place for place, call in reversed(list(enumerate(calls))) if call.id}
    places = [by_id.get(result.call_id) for result in results]
    unanswered: dict[str, list[int]] = {}
    for place in sorted(set(range(len(calls))) - set(places), reverse=True):
        unanswered.setdefault(calls[place].name, []).append(place)
    for at, result in enumerate(results):
        if places[at] is None and (same_tool := unanswered.get(result.tool_name)):
            places[at] = same_tool.pop()
    left = iter(sorted(place for same_tool in unanswered.values() for place in same_tool))
    order = [next(left, len(calls)) if place is None else place for place in places]
    return [results[at] for at in sorted(range(len(results)), key=order.__getitem__)]


def _as_turn(message: Message) -> Message:
    if message.role == "system":
        return replace(message, role="user")
    if message.role == "assistant" and not message.reasoning:
        # Some clients keep reasoning inside the content. Left there, its tags would be plain text.
        thought, closed, answer = message.content.lstrip().partition(END_THINK)
        if closed and thought.startswith(THINK):
            return replace(message, reasoning=thought.removeprefix(THINK).strip(), content=answer.lstrip())
    return message
