"""Sampling filters that are written once, in plain MLX, and so run on every back end.

A filter takes float32 logits [rows, vocabulary] and its option's value, and returns which tokens stay. It runs after
the penalties, before the temperature, top-k, top-p and min-p of the `draw` kernel, and only for requests that set it.
It must treat each row alone, expect logits of -inf, and keep at least one token.
"""

from collections.abc import Callable

import mlx.core as mx

from clover_serve.core import SamplingParams

Filter = Callable[[mx.array, mx.array], mx.array]


def top_n_sigma(logits: mx.array, n: mx.array) -> mx.array:
    """The tokens within n standard deviations of the best logit."""
    possible = mx.isfinite(logits)
    count = possible.sum(axis=-1, keepdims=True)
    mean = mx.where(possible, logits, 0).sum(axis=-1, keepdims=True) / count
    variance = mx.where(possible, mx.square(logits - mean), 0).sum(axis=-1, keepdims=True) / count
    return logits >= logits.max(axis=-1, keepdims=True) - n * mx.sqrt(variance)


FILTERS: dict[str, Filter] = {"top_n_sigma": top_n_sigma}
"""Each filter under the name of its option in SamplingParams, in the order in which they run."""


def filter_values(params: SamplingParams) -> tuple[mx.array | None, ...]:
    """Each filter's value as an array, or None where it is off: unset, 0 or less."""
    values = (getattr(params, name) or 0 for name in FILTERS)
    return tuple(mx.array([float(value)]) if value > 0 else None for value in values)


def apply_filters(logits: mx.array, values: tuple[mx.array | None, ...]) -> mx.array:
    for keeps, value in zip(FILTERS.values(), values, strict=True):
        if value is not None:
            logits = mx.where(keeps(logits, value), logits, -mx.inf)
    return logits
