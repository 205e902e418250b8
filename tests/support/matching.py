"""Runs a grammar over the small model's tokens, as the engine would."""

import numpy as np

from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.decoding.sampling.constraints import Grammars
from tests.support.paths import CLOVER_MINI

STOP = 505
TOKENIZER = Tokenizer.load(CLOVER_MINI / "hf")
GRAMMARS = Grammars(CLOVER_MINI / "hf" / "tokenizer.json", 512, frozenset({STOP}))


def accepts(grammar, text):
    matcher = GRAMMARS.compile(grammar)
    fits = all(
        matcher.compute_logit_bias()[token] and matcher.consume_token(token)
        for token in (*TOKENIZER.encode(text), STOP)
    )
    assert not matcher.is_error(), matcher.get_error()
    return fits


def wander(grammar, rng, phrases, limit=3000):
    """A whole reply of random tokens and `phrases`, each as far as the grammar allows it. None at the limit."""
    matcher = GRAMMARS.compile(grammar)
    encoded = [TOKENIZER.encode(phrase) for phrase in phrases]
    tokens, wishes = [], []
    while len(tokens) < limit:
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        assert not matcher.is_error(), f"a dead end after {TOKENIZER.decode(tokens)!r}"
        if mask[STOP] and rng.random() < 0.5:
            return tokens
        if not wishes and rng.random() < 0.8:
            wishes = list(rng.choice(encoded))
        if not (wishes and mask[wishes[0]]):
            wishes = [int(rng.choice(np.flatnonzero(mask)))]
        if (token := wishes.pop(0)) != STOP:
            assert matcher.consume_token(token)
            tokens.append(token)
    return None
