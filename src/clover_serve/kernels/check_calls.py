"""Made-up calls for the start-up check to watch. They reach the branches that the warm-up's requests do not."""

import mlx.core as mx

from .dispatch import Kernels
from .operands import MAX_DECODE_TOKENS, SamplingArrays
from .packed import pack
from .reference.sampling import QUOTE_LENGTH, Lookback

LONG_KEYS = 12288
"""Enough for each of attention's splits to take several blocks, and so to rescale its sums."""

SAMPLED_TOKENS = 1301
FILTER_SETTINGS = ((1, 0, 1, 0), (2, 0, 0.5, 0.3), (1.5, 20, 1, 0.05), (3, 700, 0.9, 0))
"""Temperature, top-k, top-p and min-p: each filter on and off, and a top-k beyond a threadgroup's size."""


def normal(seed: int, *shape: int) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


def call_long_attention(
    kernels: Kernels, heads: int, kv_heads: int, dim: int, dtype: mx.Dtype, bits: int | None
) -> None:
    """Attention as an agent's context meets it, for `checking` to watch. Scores keep growing, so sums are rescaled."""

    def stored(rows: mx.array) -> mx.array:
        return pack(rows, bits) if bits else rows.astype(dtype)

    growth = (mx.arange(LONG_KEYS) // 64 % 5 * 6 * dim**-0.5)[:, None]
    cache = stored(normal(0, 1, 2, kv_heads, LONG_KEYS, dim) + mx.stack([growth, 0 * growth])[:, None])
    for rows in (1, 8):
        queries, fresh = (
            (1 + normal(1, heads, rows, dim)).astype(dtype),
            stored(normal(2, 1, 2, kv_heads, rows, dim)),
        )
        gates = normal(3, rows, 2 * (heads + kv_heads) * dim).astype(dtype)
        kernels.attend(queries, fresh, cache, mx.array([LONG_KEYS - 101]), gates, 0, True, None)
    offsets, lengths = (0, 3, 8), mx.array([LONG_KEYS - 101, 5000])
    kernels.attend_batch(queries, offsets, fresh, (cache, cache), lengths, gates, 0, True, None)
    kernels.attend_shared(queries, offsets, fresh, cache, LONG_KEYS, (cache, cache), lengths, gates, True)


def call_sampling(kernels: Kernels) -> None:
    """Draws under each filter, among logits that tie or nearly do, and penalties that spare quotes and slide."""
    tied, seed = mx.round(2 * normal(4, 16, SAMPLED_TOKENS)), mx.array([1, 2], mx.uint32)
    tied[0] = 1 + 2.0**-23 * (mx.arange(SAMPLED_TOKENS) % 2)
    for rows, filters in enumerate(FILTER_SETTINGS, 9):  # only the first call of each shape is checked
        sampling = SamplingArrays(mx.array(filters, mx.float32), mx.zeros(3), seed)
        kernels.draw(tied[:rows], mx.arange(rows), sampling)
    quotes = mx.full(64, 0x0F0F0F0F, mx.uint32)
    lookback = Lookback(mx.arange(QUOTE_LENGTH - 2), 3 * mx.arange(MAX_DECODE_TOKENS) + 1, quotes)
    counts, penalties = mx.arange(SAMPLED_TOKENS) % 3, mx.array([1.5, 0.5, 1.2])
    kernels.penalize(tied, counts, mx.arange(16), penalties, mx.arange(2), mx.ones((16, 2)), lookback)
