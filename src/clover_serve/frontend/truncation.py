"""Fits an overlong chat to the context by leaving out its oldest turns, for clients that never compact."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from clover_serve.chat.conversation import Conversation, Message, SentImage
from clover_serve.chat.template import Prompt
from clover_serve.util.errors import RequestError

IMAGE_CHARACTERS = 8192  # the text that takes about as many tokens as a screenshot


def truncated(
    conversation: Conversation, render: Callable[[Conversation], Prompt], room: int
) -> tuple[Prompt, bool]:
    """The prompt, and whether turns were left out to fit `room` tokens. System messages and the last turn stay."""
    messages, cuts = conversation.messages, _cuts(conversation, room)
    prompts: dict[int, Prompt] = {}

    def rendered(cut: int) -> Prompt:
        if cut not in prompts:
            system = (message for message in messages[:cut] if message.role == "system")
            prompts[cut] = render(replace(conversation, messages=(*system, *messages[cut:])))
        return prompts[cut]

    def fits(cut: int) -> bool:
        try:
            return len(rendered(cut).tokens) <= room
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    cut = 0 if not cuts or fits(0) else cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    return rendered(cut), cut > 0


def _cuts(conversation: Conversation, room: int) -> list[int]:
    """The user messages at which the history may start: one for every `room` characters, and the last.

    That is about a quarter of the context. A cut that moved at every turn would miss the cache at every turn.
    """
    messages = conversation.messages
    before = [0, *accumulate(map(_characters, messages))]
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    firsts = {before[at] // room: at for at in reversed(users)}
    return sorted({*firsts.values(), *users[-1:]} - {*users[:1]})


def _characters(message: Message) -> int:
    calls = sum(len(str(call.arguments)) for call in message.tool_calls)
    images = sum(isinstance(piece, SentImage) for piece in message.pieces)
    return len(message.content) + len(message.reasoning) + calls + images * IMAGE_CHARACTERS
