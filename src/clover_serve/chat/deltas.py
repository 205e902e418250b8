"""The pieces that a reply is read into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """More of the answer."""

    text: str
    # The place of each character in the text that was parsed.
    offsets: Sequence[int] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class CallStart:
    """A tool call begins. Its `Arguments` follow, then `CallEnd` unless the reply is cut first."""

    name: str
    custom: bool = False  # the tool takes free text, which comes as one `Arguments` just before the end


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the open call's arguments. Joined, the pieces are a JSON object once the call has ended."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The open call is whole."""


Delta = Reasoning | Content | CallStart | Arguments | CallEnd


def text_of(deltas: Iterable[Delta], kind: type[Content] | type[Reasoning]) -> str:
    return "".join(
        delta.text for delta in deltas if isinstance(delta, Content | Reasoning) and type(delta) is kind
    )
