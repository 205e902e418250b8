"""The `context` of /api/generate: a conversation as tokens, which a client sends back to continue it.

The turns are written as Qwen's templates write them, but no template is used. So they can be read back, and
rendered and truncated like any other history.
"""

import re
from collections.abc import Sequence
from typing import cast

from clover_serve.chat.conversation import Message, Role
from clover_serve.chat.tokenizer import END_THINK, THINK, TURN, Tokenizer
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import RequestError
from clover_serve.weights.special_tokens import END_OF_TURN

_TURN = re.compile(rf"(system|user|assistant)\n(.*){re.escape(END_OF_TURN)}\n", re.DOTALL)


def write_context(messages: Sequence[Message], tokenizer: Tokenizer, most: int) -> list[int]:
    """The system message and the newest turns, as many as begin within `most` tokens of the end."""

    def turn(message: Message) -> str:
        thought = (
            f"{THINK}\n{tokenizer.quote(message.reasoning)}\n{END_THINK}\n\n" if message.reasoning else ""
        )
        return f"{TURN}{message.role}\n{thought}{tokenizer.quote(message.content)}{END_OF_TURN}\n"

    system = [message for message in messages[:1] if message.role == "system"]
    tokens: list[int] = []
    for message in reversed(messages[len(system) :]):
        tokens[:0] = tokenizer.encode_quoted(turn(message))
        if len(tokens) > most and message.role == "user":
            break
    return tokenizer.encode_quoted("".join(map(turn, system))) + tokens


def read_context(tokens: Sequence[int], loaded: LoadedModel) -> list[Message]:
    loaded.check_ids(tokens, "context")
    opening = loaded.tokenizer.control_id(TURN)
    starts = [at for at, token in enumerate(tokens) if token == opening or not at]
    messages = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        turn = _TURN.fullmatch(loaded.tokenizer.decode(tokens[start + 1 : end]))
        if not turn or tokens[start] != opening:
            fault = "context is not one that this model returned; leave it out to start afresh."
            raise RequestError(fault, param="context")
        messages.append(Message(cast(Role, turn[1]), turn[2]))
    return messages
