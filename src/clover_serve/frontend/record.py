"""What is kept of a generation, for the log, the metrics and the activity page. It holds no text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clover_serve.chat.tokenizer import TURN, Tokenizer
from clover_serve.core import PrefillProgress, Timings

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class CacheMiss:
    """The first turn of a chat prompt that did not come whole from the cache."""

    turn: int  # from 1. The template decides what a turn is: Qwen's puts tool results in a user's turn
    turns: int  # the last of which is the reply's own
    role: str | None

    @classmethod
    def find(cls, prompt: Sequence[int], cached: int, tokenizer: Tokenizer) -> "CacheMiss | None":
        """None if the prompt has no turn there."""
        opening = tokenizer.control_id(TURN)
        starts = [at for at, token in enumerate(prompt) if token == opening]
        if not (turn := sum(at <= cached for at in starts)):
            return None
        heading = tokenizer.decode(prompt[starts[turn - 1] + 1 :][:10]).partition("\n")[0]
        return cls(turn, len(starts), heading if heading in _ROLES else None)


class PromptWork(NamedTuple):
    """A prompt's tokens that came from the cache, and those that were computed, in so many seconds."""

    cached: int
    computed: int
    seconds: float


@dataclass(frozen=True)
class RequestRecord:
    """The counts and times of one request, so far or at its end."""

    route: str
    outcome: str  # the reply's ending, "cancelled" or "failed"; or "running" until it ends
    prompt_tokens: int
    reply_tokens: int
    timings: Timings
    first_token_seconds: float | None  # from submission, so the wait in the queue counts
    seconds: float
    prefill: PrefillProgress | None = None  # the engine's latest report on the prompt
    miss: CacheMiss | None = None  # found when the request ends

    @property
    def prompt_work(self) -> PromptWork:
        """What has been done of the prompt. `timings` would count all of it, even if the request was cut short."""
        if self.prefill and self.first_token_seconds is None:
            progress = self.prefill
            return PromptWork(progress.cache, progress.processed - progress.cache, progress.time_ms / 1000)
        timings = self.timings
        return PromptWork(
            timings.cache_n, timings.prompt_n if timings.prompt_ms else 0, timings.prompt_ms / 1000
        )
