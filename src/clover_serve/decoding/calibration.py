"""Learns how often a draft is right, from the drafter's own confidence, which overstates it."""

import logging
import math

import numpy as np
import numpy.typing as npt

log = logging.getLogger(__name__)

Floats = npt.NDArray[np.float64]

CONFIDENCE_LIMIT = 0.998
PRIOR = (-0.4, 0.8)
"""Offset and slope. They fit Kapitsa's finding that a first draft of confidence 0.7 is right 55% of the time."""

PRIOR_VARIANCE = (0.5, 0.1)
DRIFT = (2e-3, 2e-4)
"""Variance added at each update, so that the fit follows a change of subject."""

MISSES_TO_WARN = 40
MISSES_PER_HIT = 10
"""A right first draft makes up for this many wrong ones."""


def log_odds(confidence: Floats) -> Floats:
    q = np.clip(confidence, 1 - CONFIDENCE_LIMIT, CONFIDENCE_LIMIT)
    odds: Floats = np.log(q / (1 - q))
    return odds


class Calibration:
    """For each depth, sigmoid(offset + slope * log-odds), fitted online by an extended Kalman filter."""

    def __init__(self, depths: int) -> None:
        self.fit = np.tile(PRIOR, (depths, 1))  # [depths, 2]
        self._covariance = np.tile(np.diag(PRIOR_VARIANCE), (depths, 1, 1))
        self._misses = 0
        self._warned = False

    def chances(self, confidence: Floats) -> Floats:
        """[..., depths]: that each draft is right, if those before it are."""
        chances: Floats = 1 / (1 + np.exp(-self.fit[:, 0] - self.fit[:, 1] * log_odds(confidence)))
        return chances

    def learn(self, confidence: list[float], depth: int, right: bool) -> None:
        if not math.isfinite(confidence[depth]):
            return
        x = np.array([1.0, float(log_odds(np.array(confidence[depth])))])
        p = 1 / (1 + math.exp(-self.fit[depth] @ x))
        curvature = max(p * (1 - p), 0.05)  # the floor keeps one surprise from overturning the fit
        covariance = self._covariance[depth] + np.diag(DRIFT)
        spread = covariance @ x
        gain = spread / (1 + curvature * x @ spread)
        self.fit[depth] = np.clip(self.fit[depth] + gain * (right - p), (-8, 0), (8, 3))
        self._covariance[depth] = covariance - curvature * np.outer(gain, spread)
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
