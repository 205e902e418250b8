"""The width policy: how many drafts to verify, and whether to draft at all. It handles no tensors.

Time has a price: `rate`, the tokens per second now being achieved. A draft is worth verifying if its chance
of being accepted exceeds the price of its row.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clover_serve.decoding.output import CycleResult
from clover_serve.kernels.buckets import context_bucket
from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from .calibration import Calibration, Floats
from .costs import Costs
from .lookup import Copy, PromptLookup

ADAPTIVE_ROWS = 8
"""A verify of drafts may have any number of rows up to this. More touch more experts, and have not paid on Clover."""

WIDE_ROWS, MOST_WIDE_COST = 16, 1.5
"""A dense model also verifies this many, unless they take that many times as long as ADAPTIVE_ROWS.

Even if nine drafts in ten are right, they give only 1.43 times the tokens.
"""

COPY_WIDTHS = (WIDE_ROWS, 24)
"""The wider verifies, which a copy can fill on any model. They are few, since each shape needs traces of its own.

From 25 rows on, MLX splits a product in every layer, and a verify would exceed its budget of launches.
"""

REMEMBERED_DRAFTS = 24
HALF_LIFE = 48
"""In tokens: how soon a draft stops being taken as a sample of the next ones."""

PRIOR_CONFIDENCE = 0.9
CLEAR_WIN, DRAFTS_PER_REVIEW = 1.25, 4
"""While drafting is that much faster than plain decoding, it is reconsidered only this often, to spare the host."""

FIRST_PROBING_SHARE, PROBING_SHARE = 0.03, 0.01
"""The share of time that goes on probing a drafter that has begun to lose, and one that keeps losing."""


@dataclass(frozen=True)
class VerifyPlan:
    """A verify's shape, which the host fixes before the draft is known. The device then chooses within it."""

    rows: int
    terms: Floats  # [3, rows - 1]: for each draft, its calibration's offset and slope, and the price up to it
    fallback_rows: int  # how many rows of the copy to verify, if the draft gains less; 1 is no draft at all
    fallback_gain: float


class WidthPolicy:
    """The choice of how many drafts to verify. There is one for each drafter, shared by all requests."""

    def __init__(self, costs: Costs, rows: int, lookup: PromptLookup | None = None) -> None:
        self.costs = costs
        self.lookup = lookup or PromptLookup()
        self.rows = rows
        self.calibration = Calibration(rows - 1)
        self._impossible = np.triu(np.full((rows, rows), math.inf), 1)  # more live rows than rows
        self._clock = 0  # tokens so far
        self._drafts = deque([(0, [PRIOR_CONFIDENCE] * (rows - 1))] * 2, maxlen=REMEMBERED_DRAFTS)
        self._backoff = self._last_backoff = 0
        self._probing = False
        self._rates: dict[int, tuple[float, float]] = {}  # by context bucket: the rate, and drafting's gain
        self.revision = 0  # how often the drafts have been weighed
        self.rate = 1 / costs.plain
        self._reconsider()

    def share(self, streams: int) -> None:
        """In company a row delays everyone, so its price rises, and the rows go to the likeliest drafts of all."""
        if streams != self.costs.streams:
            if streams < self.costs.streams:
                self._backoff = 0
            self.costs.streams = streams
            self._reconsider()

    def set_context(self, tokens: int) -> None:
        """Price what follows for a request of this length. Attention charges every row for every token of it."""
        moved = (bucket := context_bucket(tokens)) != context_bucket(self.costs.context)
        self.costs.context = tokens
        if moved and bucket in self._rates:
            self.rate, self._speed_up = self._rates[bucket]
        elif moved:
            self.rate = self._speed_up / self.costs.plain  # a first guess
            self._replay()

    def count_reads(self, reads: Callable[[], tuple[float, float]]) -> None:
        """A rejected draft has its experts read like any other row, so drafts must be likelier to pay."""
        self.costs.reads = reads
        self.rate = 1 / self.costs.plain
        self._reconsider()

    def skips_draft(self) -> bool:
        """Whether this cycle goes without the drafter."""
        self._backoff -= 1
        if self._backoff >= 0:
            return True
        # One draft is a probe. Its result comes a cycle or two later, and until then the drafter rests again.
        self._backoff, self._probing = self._last_backoff, True
        return False

    def learn(self, confidence: list[float], depth: int, right: bool) -> None:
        """Two right drafts in a row are reason to probe again at once."""
        self.calibration.learn(confidence, depth, right)
        if right and depth:
            self._backoff = 0

    def plan(self, drafted: bool, copy: Copy | None, must_draft: bool) -> VerifyPlan:
        price = self._prices(self.rate)
        copied = np.full(self.costs.rows, -math.inf)  # [live]
        rates = np.array(copy.rates if copy else [])
        copied[: rates.size + 1] = expected_tokens(rates)
        sure = copied[: self.rows] - price
        best = sure.max(axis=-1)
        if drafted:
            best = self._weights @ np.maximum(best, (self._expected[:, None] - price).max(axis=-1))
        if must_draft:
            best[0] = -math.inf
        row = self._best_row(best)
        wide, most = None, best[row]
        for rows in COPY_WIDTHS:
            if self.rows < rows <= self.costs.rows and rates.size >= self.rows:
                gains = copied[:rows] - self.rate * self.costs.verify[rows - 1, :rows]
                if (live := int(gains.argmax())) >= self.rows and gains[live] > most:
                    wide, most = VerifyPlan(rows, np.zeros((3, 0)), live + 1, math.inf), gains[live]
        if wide:
            return wide
        live = int(sure[row].argmax())
        terms = np.vstack([self.calibration.terms[:, :row], price[row, 1 : row + 1] - price[row, 0]])
        return VerifyPlan(
            row + 1, terms, live + 1, -math.inf if must_draft else float(sure[row, live] - sure[row, 0])
        )

    def observe(self, cycle: CycleResult, drafted: bool, tokens: int) -> None:
        self._clock += tokens
        if cycle.seconds is not None:
            self.costs.observe(cycle.rows, cycle.live, drafted, cycle.seconds)

    def remember(self, confidence: list[float]) -> None:
        """Take a draft as a sample of those to come, and skip the drafter for longer each time that it loses."""
        self._drafts.append((self._clock, confidence[: self.rows - 1]))
        self._unconsidered += 1
        if self._speed_up > CLEAR_WIN and self._unconsidered < DRAFTS_PER_REVIEW:
            return
        self._reconsider()
        if self._speed_up > 1:
            self._backoff = self._last_backoff = 0
        elif self._probing:
            self._probing = False
            longest = math.ceil(self.costs.draft / (PROBING_SHARE * self.costs.plain))
            first = (1 / self._speed_up - 1) / FIRST_PROBING_SHARE
            self._backoff = self._last_backoff = min(
                math.ceil(max(2 * self._last_backoff, first, 1)), longest
            )

    def _reconsider(self) -> None:
        """Weigh the remembered drafts afresh. The rates of other contexts follow when they are next needed."""
        self._unconsidered, self.revision = 0, self.revision + 1
        self._rates.clear()
        ages = np.array([self._clock - clock for clock, _ in self._drafts])
        weights = 0.5 ** ((ages - ages.min()) / HALF_LIFE)
        self._weights = weights / weights.sum()
        confidences = np.nan_to_num(np.array([confidence for _, confidence in self._drafts]))
        self._expected = expected_tokens(self.calibration.acceptance_rates(confidences))  # [drafts, live]
        self._replay()

    def _replay(self) -> None:
        """Replay the remembered drafts at the best width. That gives the rate, and drafting's gain."""
        verify = self.costs.verify
        gains = self._expected[:, None] - self._prices(self.rate)  # [drafts, rows, live]
        row = self._best_row(self._weights @ gains.max(axis=-1))
        live = gains[:, row].argmax(axis=-1)
        tokens = self._weights @ self._expected[np.arange(live.size), live]
        drafting = float(tokens / (self._weights @ verify[row, live] + self.costs.draft))
        self._speed_up = drafting * self.costs.plain
        self.rate = max(drafting, 1 / self.costs.plain)
        self._rates[context_bucket(self.costs.context)] = self.rate, self._speed_up

    def _best_row(self, gains: Floats) -> int:
        """The last row of the verify that gains most. No pass of many wide verifies was timed, or is compiled."""
        row = int(gains[:ADAPTIVE_ROWS].argmax())
        wide = self.rows * self.costs.streams <= MAX_DECODE_TOKENS and gains[-1] > gains[row]
        return self.rows - 1 if wide else row

    def _prices(self, rate: float) -> Floats:
        """[rows, live], in tokens."""
        seconds = self.costs.verify[: self.rows, : self.rows]
        return np.asarray(rate * seconds + self._impossible)


class CopyPolicy(WidthPolicy):
    """The width policy of a model with no drafter, where the only drafts are copies."""

    def skips_draft(self) -> bool:
        return True

    def plan(self, drafted: bool, copy: Copy | None, must_draft: bool) -> VerifyPlan:
        self._replay()
        return super().plan(drafted, copy, must_draft)

    def _replay(self) -> None:
        self.rate, self._speed_up = 1 / self.costs.plain, 1.0


def affords_wide(verify: Floats) -> bool:
    """Whether a drafter should fill WIDE_ROWS, by a table of verifies' times. Its own pass then takes longer too."""
    seconds = verify.diagonal()
    return bool(seconds[WIDE_ROWS - 1] < MOST_WIDE_COST * seconds[ADAPTIVE_ROWS - 1])


def expected_tokens(rates: Floats) -> Floats:
    """[..., drafts] to [..., 1 + drafts]: what a cycle yields on average with none, one, two... of them."""
    ones = np.ones((*rates.shape[:-1], 1))
    return np.cumsum(np.cumprod(np.concatenate([ones, rates], axis=-1), axis=-1), axis=-1)
