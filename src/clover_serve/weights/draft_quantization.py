"""Quantized weights and a trimmed head, which make any drafter cheaper. Neither can change a reply."""

import mlx.core as mx

from clover_serve.kernels.operands import Matrix
from clover_serve.model.draft.common import Head
from clover_serve.model.layers import Mlp
from .matrices import quantize_for_drafting

COMMON_TOKENS = 98_304
"""Qwen's ids below this cover English and code. The head is nearly half of a drafting pass."""

SPECIAL_TOKENS = 512
"""The control tokens lie among the vocabulary's last ids. With these, the head's rows are a multiple of 8."""


def shrink(matrix: Matrix, dtype: mx.Dtype) -> Matrix:
    """4 bits make a drafter much faster. float32 asks for no rounding at all."""
    return matrix if dtype == mx.float32 else quantize_for_drafting(matrix)


def shrink_mlp(mlp: Mlp, dtype: mx.Dtype) -> Mlp:
    return Mlp(shrink(mlp.gate_up, dtype), shrink(mlp.down, dtype))


def whole_head(head: Matrix) -> Head:
    return Head(head, mx.arange(head.out_features))


def trim_head(head: Matrix) -> Head:
    vocabulary = head.out_features
    if vocabulary <= COMMON_TOKENS + SPECIAL_TOKENS:
        return whole_head(head)
    tokens = mx.concatenate([mx.arange(COMMON_TOKENS), mx.arange(vocabulary - SPECIAL_TOKENS, vocabulary)])
    return Head(head.take(tokens), tokens)
