"""The pieces that a reply is read into."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """A tool call begins. Its `Arguments` follow, then `CallEnd` unless the reply is cut first."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the open call's arguments. Joined, the pieces are a JSON object once the call has ended."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The open call is whole."""


Delta = Reasoning | Content | CallStart | Arguments | CallEnd
