"""Fits an overlong chat to the context by leaving out its oldest turns, for clients that never compact."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, takewhile

from clover_serve.chat.conversation import Conversation, Message, SentImage
from clover_serve.chat.template import Prompt
from clover_serve.util.errors import RequestError

IMAGE_BYTES = 8192  # the text that takes about as many tokens as a screenshot


def truncated(
    conversation: Conversation, render: Callable[[Conversation], Prompt], room: int, context: int
) -> tuple[Prompt, bool]:
    """The prompt, and whether turns were left out to fit it in `room` tokens.

    A cut that moved at every turn would miss the cache at every turn. So it goes on to the next of the `_steps`,
    unless that would leave less than half of the room filled.
    """
    messages, cuts = conversation.messages, _cuts(conversation.messages)

    @cache
    def rendered(cut: int) -> Prompt:
        return render(replace(conversation, messages=_kept(messages, cut)))

    @cache
    def length(cut: int) -> float:
        try:
            return len(rendered(cut).tokens)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return math.inf

    if length(0) <= room:
        return rendered(0), False
    place = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: length(cut) <= room)
    cut = cuts[place]
    step = next((step for step in _steps(messages, cuts, room) if step >= cut), cut)
    if length(step) >= room / 2:
        cut = step
    elif place and length(cut) < room / 2 and length(cuts[place - 1]) <= context - (context - room) / 4:
        cut = cuts[place - 1]  # a long document is worth more than the last of the reply's room
    return rendered(cut), cut > 0


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where the history may start: a user message, or the next call in a loop. A document stays with its question."""
    turns = [(at, message.role) for at, message in enumerate(messages) if message.role != "system"]
    newest = max((at for at, role in turns if role == "user"), default=0)
    starts = {("assistant", "user"), ("tool", "user"), ("tool", "assistant")}
    return [
        0,
        *(
            at
            for (_, before), (at, role) in pairwise(turns)
            if (before, role) in starts or (role == "user" and at != newest)
        ),
    ]


def _kept(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """The messages from `cut` on, after the leading system messages and the newest of any later ones.

    A tool loop that is cut keeps the request that began it.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages[:cut]))
    dropped = messages[len(leading) : cut]
    later = [replace(message, role="user") for message in dropped if message.role == "system"][-1:]
    request: list[Message] = []
    for message in reversed(dropped) if cut and messages[cut].role == "assistant" else ():
        if message.role == "user":
            request.insert(0, message)
        elif request and message.role != "system":
            break
    return (*leading, *later, *request, *messages[cut:])


def _steps(messages: Sequence[Message], cuts: list[int], room: int) -> list[int]:
    """The last cut in every `room` bytes, which is about a quarter of the context. A longer turn starts at one."""
    before = [0, *accumulate(map(_size, messages))]
    ends = [*cuts[1:], len(messages)]
    return [cut for cut, end in zip(cuts, ends, strict=True) if before[cut] // room < before[end] // room]


def _size(message: Message) -> int:
    text = message.content + message.reasoning + "".join(str(call.arguments) for call in message.tool_calls)
    images = sum(isinstance(piece, SentImage) for piece in message.pieces)
    return len(text.encode(errors="replace")) + images * IMAGE_BYTES
