"""The chance that a copied token is right: a logistic regression, learnt from all replies.

A token has four features, and each picks one weight:

- the length of the match before it, and whether it starts a line;
- how much of that match was copied from this source, and not merely found;
- the token with the one before it, which learns the words that an edit keeps changing;
- the three tokens before it, which learn where copies end, such as at the start of a tool's argument.
"""

from collections.abc import Sequence
from math import exp

Features = tuple[int, int, int, int]

# Log-odds, by the bit length of a count of tokens: 0, 1, 2 to 3, 4 to 7 and so on. `edit_replay` gave them.
WITHIN_LINE = (0.0, 0.6, 1.0, 1.3, 2.0, 2.6, 2.9, 3.8)
AT_LINE_START = (0.0, 0.6, 0.8, 0.8, 1.1, 1.1, 1.1, 2.0)
COPIED = (-1.1, -0.5, -0.3, -0.2, 0.0, 0.3, 0.5, 0.7)

HASHED_WEIGHTS = 2**16
LEARNING_RATES = (0.05, 0.03, 0.7, 1.0)
LEAST_CHANCE = 0.05
"""A copy is cut where it has become this unlikely."""

_IN_LINE, _LINE_START, _COPIED = (HASHED_WEIGHTS + table * len(COPIED) for table in range(3))
_SATURATED = 2 ** (len(COPIED) - 2)
_BIT_LENGTHS = [min(count, _SATURATED).bit_length() for count in range(2 * _SATURATED)]


class CopyRates:
    """The regression's weights. Those of the token features share a hashed table."""

    def __init__(self) -> None:
        self._weights = [0.0] * HASHED_WEIGHTS + [*WITHIN_LINE, *AT_LINE_START, *COPIED]

    def predict(
        self, tokens: Sequence[int], ends_line: bytearray, matched: int, copied: int
    ) -> tuple[list[float], list[Features]]:
        """The chance and the features of each token after the first three, if those before it are right."""
        weights, chance, rates, features = self._weights, 1.0, [], []
        matches, runs = _BIT_LENGTHS[min(matched, _SATURATED) :], _BIT_LENGTHS[min(copied, _SATURATED) :]
        for a, b, c, token, match, run in zip(
            tokens, tokens[1:], tokens[2:], tokens[3:], matches, runs, strict=False
        ):
            match, run = match + (_LINE_START if ends_line[c] else _IN_LINE), run + _COPIED
            pair, context = hash((c, token)) % HASHED_WEIGHTS, hash((a, b, c)) % HASHED_WEIGHTS
            rate = 1 / (1 + exp(-weights[match] - weights[run] - weights[pair] - weights[context]))
            rates.append(rate)
            features.append((match, run, pair, context))
            if (chance := chance * rate) < LEAST_CHANCE:
                break
        return rates, features

    def learn(self, features: Features, error: float) -> None:
        """`error` is 1 for a right token or 0 for a wrong one, less its predicted chance."""
        for feature, step in zip(features, LEARNING_RATES, strict=True):
            self._weights[feature] += step * error
