"""Sampling: from logits to tokens.

A draw is the token with the largest logit + temperature * noise, where the Gumbel noise depends only on the
seed, the position and the token. So a drafter can use the very noise that will verify its drafts.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from clover_serve.kernels.operands import SamplingArrays
from .moe import best_first

NO_TOKEN = -1
QUOTE_LENGTH = 4
"""A token continues a quote if the prompt holds the run of this many tokens that it would end."""

QUOTE_MULTIPLIER = 0x5BD1E995  # as in penalize.metal and selection.c


class Lookback(NamedTuple):
    """What the penalties of a verify's rows need of the history, besides its counts."""

    before: mx.array  # int32 [QUOTE_LENGTH - 2]: the tokens before the anchor
    leaving: mx.array  # int32 [MAX_DECODE_TOKENS]: row t no longer counts the first t of these
    quotes: mx.array  # uint32 [a power of two]: a bit set of the `quote_hash` of the prompt's runs


def quote_hash(run: list[Any]) -> Any:
    """The hash of runs of tokens, given one uint32 array (of MLX or NumPy) for each place in the run."""
    hashed = run[0]
    for token in run[1:]:
        hashed = hashed * QUOTE_MULTIPLIER + token
    return hashed


def penalize(
    logits: mx.array,
    counts: mx.array,
    fed: mx.array | None,
    penalties: mx.array,
    bonus_ids: mx.array,
    bonuses: mx.array,
    lookback: Lookback | None = None,
) -> mx.array:
    """Penalize tokens that the reply has used, then add the bonuses. The result is float32.

    `counts` is int32 [vocabulary]. With `fed` (int32 [rows]), row t also counts fed[1] to fed[t].
    A `lookback` needs `fed`. It takes tokens off a row's counts, and spares those that continue a quote.
    `bonuses` [rows, n] are for the n distinct `bonus_ids`, and may be -inf.
    """
    rows, vocabulary = logits.shape
    if fed is not None:
        drafted = (fed[:, None] == mx.arange(vocabulary)) & (mx.arange(rows)[:, None] > 0)
        counts = counts + mx.cumsum(drafted.astype(mx.int32), axis=0)
        if lookback is not None:
            left = lookback.leaving[:rows, None] == mx.arange(vocabulary)
            counts = counts - mx.cumsum(left.astype(mx.int32), axis=0, inclusive=False)
            counts = mx.where(continues_quote(fed, lookback, vocabulary), 0, counts)
    return apply_penalties(logits.astype(mx.float32), counts, penalties).at[:, bonus_ids].add(bonuses)


def continues_quote(fed: mx.array, lookback: Lookback, vocabulary: int) -> mx.array:
    """For each row and token, whether the token would continue a quote of the prompt."""
    text = mx.concatenate([lookback.before, fed]).astype(mx.uint32)
    context = [text[at : at + fed.size, None] for at in range(QUOTE_LENGTH - 1)]
    hashed: mx.array = quote_hash([*context, mx.arange(vocabulary, dtype=mx.uint32)])
    return (lookback.quotes[(hashed >> 5) & (lookback.quotes.size - 1)] >> (hashed & 31)) & 1


def apply_penalties(logits: mx.array, counts: mx.array, penalties: mx.array) -> mx.array:
    presence, frequency, repetition = penalties[0], penalties[1], penalties[2]
    lowered = logits - frequency * counts - presence
    return mx.where(counts > 0, mx.where(lowered < 0, lowered * repetition, lowered / repetition), logits)


def draw(logits: mx.array, positions: mx.array, sampling: SamplingArrays | None) -> mx.array:
    """One int32 token for each row of float32 logits; the argmax without `sampling`. Ties go to the lower id.

    `positions` is int32 [rows]. The temperature is above 0.
    """
    if sampling is not None:
        noise = gumbel(sampling.seed, positions[:, None], mx.arange(logits.shape[1]))
        allowed = logits >= lowest_allowed(logits, sampling.filters)
        logits = mx.where(allowed, logits + sampling.filters[0] * noise, -mx.inf)
    return mx.argmax(logits, axis=-1).astype(mx.int32)


def lowest_allowed(logits: mx.array, filters: mx.array) -> mx.array:
    """Each row's lowest logit that passes top-k, then top-p, then min-p. Equal logits pass or fail together."""
    temperature, top_k, top_p, min_p = filters[0], filters[1], filters[2], filters[3]
    ranked = -mx.sort(-logits, axis=-1)
    in_top_k = (top_k == 0) | (mx.arange(logits.shape[1]) < top_k)
    in_top_k = ranked >= mx.where(in_top_k, ranked, mx.inf).min(axis=-1, keepdims=True)
    mass = mx.where(in_top_k, mx.exp((ranked - ranked[:, :1]) / temperature), 0.0)
    before = mx.cumsum(mass, axis=-1, inclusive=False)
    in_top_p = (top_p >= 1) | (before <= top_p * mass.sum(axis=-1, keepdims=True))
    return mx.where(in_top_k & in_top_p & (mass >= min_p), ranked, mx.inf).min(axis=-1, keepdims=True)


def gumbel(seed: mx.array, position: mx.array, token: mx.array) -> mx.array:
    key = scramble(seed[0] + scramble(position.astype(mx.uint32) ^ seed[1]))
    bits = scramble(key ^ scramble(token.astype(mx.uint32)))
    # Both constants are exact in float32, and so is the result: it lies strictly between 0 and 1.
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2**23
    return -mx.log(-mx.log(uniform))


def scramble(x: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * mx.array(0x85EBCA6B, dtype=mx.uint32)
    x = (x ^ (x >> 13)) * mx.array(0xC2B2AE35, dtype=mx.uint32)
    return x ^ (x >> 16)


def logsumexp(logits: mx.array) -> mx.array:
    """The log of each row's softmax denominator, as float32 [rows]."""
    return mx.logsumexp(logits.astype(mx.float32), axis=-1)


def shortlist(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Each row's best `count` columns (int32) and their logits (float32), best first; ties by lower column."""
    logits = logits.astype(mx.float32)
    columns = best_first(logits)[:, :count]
    return columns, mx.take_along_axis(logits, columns, axis=-1)
