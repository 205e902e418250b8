"""A conversation in no protocol's terms, and the repairs that let any history render."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, Literal

from clover_serve.chat.limits import load_json
from clover_serve.chat.tokenizer import END_THINK, THINK

if TYPE_CHECKING:
    from clover_serve.chat.formats import TextFormat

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
    input_format: "TextFormat | None" = None  # what that text must match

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


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's message answers
    # If it holds images: its content, piece by piece. `content` then has `[TYPE omitted]` in their place.
    pieces: tuple[str | SentImage, ...] = ()


@dataclass(frozen=True)
class Conversation:
    """All that a chat template renders."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    prefill: str = ""  # the start of the answer, which the model continues without reasoning
    prefill_reasoning: str = ""  # the reasoning before that. With no `prefill`, the model continues it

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
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls)}
            run.sort(key=lambda result: places.get(result.call_id, len(ordered[-1].tool_calls)))
        ordered += run
    return ordered


def _as_turn(message: Message) -> Message:
    if message.role == "system":
        return replace(message, role="user")
    if message.role == "assistant" and not message.reasoning:
        # Some clients keep reasoning inside the content. Left there, its tags would be plain text.
        thought, closed, answer = message.content.lstrip().partition(END_THINK)
        if closed and thought.startswith(THINK):
            return replace(message, reasoning=thought.removeprefix(THINK).strip(), content=answer.lstrip())
    return message
