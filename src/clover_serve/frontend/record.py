"""What is kept of a finished generation, for the log and the metrics. It holds no text."""

from dataclasses import dataclass

from clover_serve.core import Timings


@dataclass(frozen=True)
class RequestRecord:
    """The counts and times of one request."""

    route: str
    outcome: str  # the reply's ending, or "cancelled" or "failed"
    prompt_tokens: int
    reply_tokens: int
    timings: Timings
    first_token_seconds: float | None  # from submission, so the wait in the queue counts
    seconds: float
