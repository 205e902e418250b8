"""The loop guard of the `agent` controls: it closes reasoning that repeats itself, and cuts a reply that does."""

import numpy as np
import numpy.typing as npt

from clover_serve.core import ThinkingBudget
from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from .params import ResolvedParams
from .phases import Phase

Tokens = npt.NDArray[np.int32]

CHECK_INTERVAL = 64
LEAST_REPEATS = 3
REASONING_SPANS = (480, 1920, 7680)
ANSWER_SPANS = (1920, 7680)
"""A reply loops if that many of its last tokens are one run, repeated. Only a long run needs a longer span."""


class LoopGuard:
    """One reply's watch for exact loops. It reads only the reply's last tokens, and the prompt once for each loop."""

    def __init__(self, settings: ResolvedParams) -> None:
        self._settings = settings
        self.budget: ThinkingBudget | None = None  # closes the reasoning, once that has looped
        self._deadline: int | None = None  # the reply's length at which the loop under way is cut

    def cuts(self, history: Tokens, phase: Phase) -> bool:
        """Whether the reply ends here. Ask after every CHECK_INTERVAL tokens."""
        settings, tags = self._settings, self._settings.tags
        if tags is None:
            return False
        prompt, reply = history[: len(settings.prompt)], history[len(settings.prompt) :]
        if phase.thinking and not phase.in_call and tags.think_end is not None:
            if self.budget is None and repeated_run(reply, REASONING_SPANS) is not None:
                # A whole verify later, so that no cycle can have run past that token.
                self.budget = ThinkingBudget(reply.size + MAX_DECODE_TOKENS, tags.think_end)
            return False
        if settings.ignore_eos or settings.grammar is not None:
            return False
        if (run := repeated_run(reply, ANSWER_SPANS)) is None:
            self._deadline = None
            return False
        if self._deadline is None:
            self._deadline = reply.size + longest_loop_of(run, prompt)
        return reply.size >= self._deadline


def repeated_run(tokens: Tokens, spans: tuple[int, ...]) -> Tokens | None:
    """The shortest run whose repeats fill one of the spans at the end of the tokens."""
    for span in spans:
        if span <= tokens.size:
            backwards = as_text(tokens[-span:][::-1])
            period = backwards.find(backwards[: span - span // LEAST_REPEATS], 1)
            if period > 0 and backwards.startswith(backwards[period:]):
                return tokens[-period:]
    return None


def longest_loop_of(run: Tokens, prompt: Tokens) -> int:
    """The length of the prompt's longest loop of this run. One below half a span explains nothing, and gives 0."""
    period, twice = run.size, as_text(np.tile(run, 2))
    breaks = np.flatnonzero(np.concatenate([[True], prompt[period:] != prompt[:-period], [True]]))
    lengths = np.diff(breaks) - 1 + period
    long = (lengths >= max(ANSWER_SPANS[0] // 2, 2 * period)).nonzero()
    loops = zip(breaks[long].tolist(), lengths[long].tolist(), strict=True)
    return max((length for at, length in loops if as_text(prompt[at : at + period]) in twice), default=0)


def as_text(tokens: Tokens) -> str:
    """A character for each token, since Python searches a string in linear time. NumPy would drop a final 0."""
    return str((tokens + 1).view(f"U{tokens.size}").item())
