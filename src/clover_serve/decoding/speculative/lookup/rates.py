"""The chance that a copied token is right: a logistic regression, learnt from all replies.

A token has four features, and each picks one weight:

- the length of the match before it, and whether it starts a line;
- how much of that match was copied from this source, and not merely found;
- the token with the one before it, which learns the words that an edit keeps changing;
- the three tokens before it, which learn where copies end, such as at the start of a tool's argument.
"""

import math
from collections.abc import Sequence

Features = tuple[int, int, int, int]

# Log-odds, by the bit length of a count of tokens: 0, 1, 2 to 3, 4 to 7 and so on. `edit_replay` gave them.
WITHIN_LINE = (0.0, 0.6, 1.0, 1.3, 2.0, 2.6, 2.9, 3.8)
AT_LINE_START = (0.0, 0.6, 0.8, 0.8, 1.1, 1.1, 1.1, 2.0)
COPIED = (-1.1, -0.5, -0.3, -0.2, 0.0, 0.3, 0.5, 0.7)
LONGEST = len(COPIED) - 1

HASHED_WEIGHTS = 2**16
LEARNING_RATES = (0.05, 0.03, 0.7, 1.0)
LEAST_CHANCE = 0.05
"""A copy is cut where it has become this unlikely."""


class CopyRates:
    """The regression's weights. Those of the token features share a hashed table."""

    def __init__(self) -> None:
        self._weights = [0.0] * HASHED_WEIGHTS + [*WITHIN_LINE, *AT_LINE_START, *COPIED]

    def predict(
        self, tokens: Sequence[int], ends_line: bytearray, matched: int, copied: int
    ) -> tuple[list[float], list[Features]]:
        """The chance and the features of each token after the first three, if those before it are right."""
        weights, chance, rates, features = self._weights, 1.0, [], []
        for depth, (a, b, c, token) in enumerate(
            zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False)
        ):
            match = HASHED_WEIGHTS + min((matched + depth).bit_length(), LONGEST) + ends_line[c] * len(COPIED)
            run = HASHED_WEIGHTS + min((copied + depth).bit_length(), LONGEST) + 2 * len(COPIED)
            pair, context = hash((c, token)) % HASHED_WEIGHTS, hash((a, b, c)) % HASHED_WEIGHTS
            rates.append(
                1 / (1 + math.exp(-weights[match] - weights[run] - weights[pair] - weights[context]))
            )
            features.append((match, run, pair, context))
            if (chance := chance * rates[-1]) < LEAST_CHANCE:
                break
        return rates, features

    def learn(self, features: Features, error: float) -> None:
        """`error` is 1 for a right token or 0 for a wrong one, less its predicted chance."""
        for feature, step in zip(features, LEARNING_RATES, strict=True):
            self._weights[feature] += step * error
