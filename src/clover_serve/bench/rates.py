"""Computes a reply's speed from the arrival times of its events."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from clover_serve.bench.client import TimedReply

# Left out of a decode rate: the ramp up, and a last cycle that was cut short.
HEAD_TOKENS, TAIL_TOKENS = 16, 4
LOOP_RATIO = 0.5


class Rate(NamedTuple):
    """A decode speed, and whether it had to be timed from the request's start."""

    tokens_per_second: float
    includes_prompt: bool = False


def decode_rate(reply: TimedReply) -> Rate:
    """Between the first event that reaches token 16 and the last that ends 4 before the end.

    A reply with too few events for that is timed from its first event to its last, or else as a whole.
    """
    arrivals = _tokens_so_far(reply)
    window = [arrival for arrival in arrivals if HEAD_TOKENS <= arrival[1] <= reply.tokens - TAIL_TOKENS]
    for span in (window, arrivals):
        if span and span[-1][0] > span[0][0]:
            (start, first), (end, last) = span[0], span[-1]
            return Rate((last - first) / (end - start))
    return Rate(reply.tokens / reply.seconds, includes_prompt=True)


def prefill_rate(reply: TimedReply) -> float:
    return reply.prompt_tokens / reply.first_token_seconds


def cycle_costs(reply: TimedReply, mode: str | None) -> dict[str, float]:
    """From the server's `timings`, if it counts cycles. Only diffusion spends a cycle on the first token."""
    if not (cycles := reply.timings.get("cycles")):
        return {}
    tokens = reply.timings["predicted_n"] - (mode != "diffusion")
    return {"tokens_per_cycle": tokens / cycles, "ms_per_cycle": reply.timings["predicted_ms"] / cycles}


def loops(text: str) -> bool:
    """Whether most runs of four words are repeats. A loop is easy to draft, so it flatters the speed."""
    words = text.split()
    runs = [tuple(words[i : i + 4]) for i in range(len(words) - 3)]
    return len(set(runs)) < LOOP_RATIO * len(runs)


def _tokens_so_far(reply: TimedReply) -> Sequence[tuple[float, float]]:
    """Each event's time and the tokens up to its end. Without their ids, characters apportion them.

    That would not do under `ignore_eos`, where a reply may go on in special tokens, which have no text.
    """
    if reply.arrivals:
        return reply.arrivals
    one_each = len(reply.pieces) == reply.tokens
    sizes = list(itertools.accumulate(1 if one_each else len(text) for _, text in reply.pieces))
    return [
        (time, reply.tokens * size / sizes[-1]) for (time, _), size in zip(reply.pieces, sizes, strict=True)
    ]
