"""Calibration of a drafter's confidence, which overstates how often a draft is accepted."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

log = logging.getLogger(__name__)

Floats = npt.NDArray[np.float64]

CONFIDENCE_LIMIT = 0.998
OFFSET_DRIFT, SLOPE_DRIFT = 2e-3, 2e-4
"""Variance added at each update, so that a fit follows a change of subject."""

MISSES_TO_WARN = 40
MISSES_PER_HIT = 10
"""A right first draft makes up for this many wrong ones."""


@dataclass
class Fit:
    """A logistic regression, sigmoid(offset + slope * x), fitted online by an extended Kalman filter."""

    offset: float = 0.0
    slope: float = 0.0
    offset_variance: float = 0.2
    slope_variance: float = 0.02
    covariance: float = 0.0

    def at(self, x: float) -> float:
        return self.offset + self.slope * x

    def update(self, x: float, right: bool, base: float) -> None:
        p = 1 / (1 + math.exp(-base - self.at(x)))
        curvature = max(p * (1 - p), 0.05)  # the floor keeps one surprise from overturning the fit
        to_offset = self.offset_variance + self.covariance * x
        to_slope = self.covariance + self.slope_variance * x
        damping = 1 / (1 + curvature * (to_offset + to_slope * x))
        self.offset = min(max(self.offset + damping * to_offset * (right - p), -8), 8)
        self.slope = min(max(self.slope + damping * to_slope * (right - p), -3), 3)
        self.offset_variance += OFFSET_DRIFT - curvature * damping * to_offset**2
        self.slope_variance += SLOPE_DRIFT - curvature * damping * to_slope**2
        self.covariance -= curvature * damping * to_offset * to_slope


class Calibration:
    """A fit on the log-odds of the drafter's confidence for the first draft, and a correction for each deeper one.

    Deeper drafts are graded only after right ones, so they must inherit the news that a drafter is bad.
    """

    def __init__(self, depths: int) -> None:
        # Kapitsa found a first draft of confidence 0.7 to be right 55% of the time.
        self._fits = [Fit(-0.4, 0.8, offset_variance=1.0, slope_variance=0.1)] + [
            Fit() for _ in range(depths - 1)
        ]
        self._misses = 0
        self._warned = False

    @property
    def terms(self) -> Floats:
        """[2, depths]: the offsets, and the slopes."""
        terms = np.array([[fit.offset for fit in self._fits], [fit.slope for fit in self._fits]])
        terms[:, 1:] += terms[:, :1]
        return terms

    def acceptance_rates(self, confidence: Floats) -> Floats:
        """[..., depths]: that each draft is right, if those before it are."""
        (offset, slope), q = self.terms, np.clip(confidence, 1 - CONFIDENCE_LIMIT, CONFIDENCE_LIMIT)
        rates: Floats = 1 / (1 + np.exp(-offset - slope * np.log(q / (1 - q))))
        return rates

    def learn(self, confidence: list[float], depth: int, right: bool) -> None:
        if math.isfinite(confidence[depth]):
            q = min(max(confidence[depth], 1 - CONFIDENCE_LIMIT), CONFIDENCE_LIMIT)
            x = math.log(q / (1 - q))
            self._fits[depth].update(x, right, self._fits[0].at(x) if depth else 0.0)
        if depth == 0:
            self._watch(right)

    def _watch(self, right: bool) -> None:
        """A wrong drafter raises no error; this is the only sign of one."""
        self._misses = max(self._misses - MISSES_PER_HIT, 0) if right else self._misses + 1
        if self._misses >= MISSES_TO_WARN and not self._warned:
            self._warned = True
            log.warning(
                "Drafts are almost never accepted: about 1 token a cycle. Check that the drafter fits this model."
            )
