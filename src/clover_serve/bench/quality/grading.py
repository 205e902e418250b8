"""Grades replies. They are compared with the answer, and never run."""

import math
import re

from clover_serve.bench.client import Json, TimedReply
from clover_serve.util.json_fields import shallow_json


def unfenced(text: str) -> str:
    """The text without the white space, or the one Markdown code fence, around it."""
    fenced = re.fullmatch(r"```[^\n`]*\n(.*)\n```", text.strip(), re.DOTALL)
    return fenced[1] if fenced else text.strip()


def is_text(answer: str, reply: TimedReply) -> bool:
    return unfenced(reply.text) == answer


def is_json(answer: Json, reply: TimedReply) -> bool:
    return _same(_parsed(unfenced(reply.text)), answer)


def holds_number(answer: str, reply: TimedReply) -> bool:
    """It must be the only one, or a list of every PIN would pass."""
    return set(re.findall(r"\d{5,}", reply.text)) == {answer}


def is_call(name: str | None, arguments: Json | None, reply: TimedReply) -> bool:
    """Exactly that call; or with no name, an answer and no call."""
    made = [[call["name"], _parsed(call["arguments"])] for call in reply.calls.values()]
    return _same(made, [[name, arguments]]) if name else bool(reply.text.strip()) and not made


def is_near_tie(causal: TimedReply, other: TimedReply, margin: float) -> bool:
    """Whether the replies first part where both tokens were rated within `margin` nats.

    The causal reply's rating decides, unless its token has none: logprobs cover only a reply's content.
    """
    pairs = enumerate(zip(causal.token_ids, other.token_ids, strict=False))
    if (place := next((place for place, (ours, theirs) in pairs if ours != theirs), None)) is None:
        return False
    for reply, rival in ((causal, other), (other, causal)):
        if entry := _logprobs_by_place(reply).get(place):
            rated = {top["token"]: top["logprob"] for top in entry["top_logprobs"]}
            return bool(
                entry["logprob"] - rated.get(f"token_id:{rival.token_ids[place]}", -math.inf) <= margin
            )
    return False


def _logprobs_by_place(reply: TimedReply) -> dict[int, Json]:
    """Each entry of the logprobs, under its token's place in the whole reply."""
    found: dict[int, Json] = {}
    for place, token in enumerate(reply.token_ids):
        if len(found) < len(reply.logprobs) and reply.logprobs[len(found)]["token"] == f"token_id:{token}":
            found[place] = reply.logprobs[len(found)]
    return found


def _parsed(text: str) -> object:
    try:
        return shallow_json(text)
    except ValueError:
        return None


def _same(value: object, answer: object) -> bool:
    """As JSON, where true is not 1. A string may end in a newline, as files do."""
    if isinstance(value, dict) and isinstance(answer, dict):
        return value.keys() == answer.keys() and all(_same(value[key], answer[key]) for key in answer)
    if isinstance(value, list) and isinstance(answer, list):
        return len(value) == len(answer) and all(map(_same, value, answer))
    if isinstance(value, str):
        return value.removesuffix("\n") == answer
    return value == answer and isinstance(value, bool) == isinstance(answer, bool)
