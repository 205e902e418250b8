"""What DFlash2 adds to a small transformer: two-tap convolutions along the block, and the selector.

`base` is a convolution's fixed kernel, [side, tap, features]. Side 0 filters a sublayer's input and side 1
its output; tap 0 reads the row itself and tap 1 the row before. Each row adjusts it per group of features.
"""

import mlx.core as mx

from clover_serve.kernels.operands import Codebooks, SamplingArrays
from .dense import add_norm
from .sampling import apply_penalties, gumbel


def conv_in(u: mx.array, projection: mx.array, base: mx.array) -> tuple[mx.array, mx.array]:
    """Filter one block's normed rows. `projection` is dense, [side * tap * groups, features], in u's type.

    Also returns the output side's adjustments, float32 [rows, tap, groups].
    """
    adjust = (u @ projection.T).astype(mx.float32).reshape(u.shape[0], 2, 2, -1)
    return two_taps(u, base[0], adjust[:, 0]), adjust[:, 1]


def conv_out_norm(
    x: mx.array, update: mx.array, adjust: mx.array, base: mx.array, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    """Filter a sublayer's output, then `add_norm` it."""
    return add_norm(x, two_taps(update, base[1], adjust), weight, eps)


def two_taps(z: mx.array, base: mx.array, adjust: mx.array) -> mx.array:
    kernel = base + mx.repeat(adjust, z.shape[1] // adjust.shape[2], axis=-1)
    previous = mx.pad(z[:-1], [(1, 0), (0, 0)])
    return (kernel[:, 0] * z + kernel[:, 1] * previous).astype(z.dtype)


def select_chain(
    anchor: mx.array,
    columns: mx.array,
    logits: mx.array,
    vocabulary: mx.array,
    hidden: mx.array,
    codebooks: Codebooks,
    counts: mx.array,
    position: mx.array,
    sampling: SamplingArrays,
) -> tuple[mx.array, mx.array]:
    """Walk the shortlists left to right, taking the candidate that best follows the token before it.

    `columns` and `logits` are [drafts, candidates]; `vocabulary` maps a column to its token; `hidden` is
    [drafts, rank]. Scores get the target's penalties and the noise of `position` onwards; a temperature of 0
    is greedy. Returns the anchor and the drafts (int32), and each draft's softmax share of those scores.
    """
    chain, shares = anchor, []
    for row in range(columns.shape[0]):
        candidates = vocabulary[columns[row]]
        wanted = codebooks.predecessor[chain[-1]].astype(mx.float32) * hidden[row]
        scores = logits[row] + (codebooks.successor[candidates] * wanted).sum(axis=-1)
        seen = counts[candidates] + (candidates[:, None] == chain[1:]).sum(axis=-1)
        scores = apply_penalties(scores, seen, sampling.penalties)
        scores = scores + sampling.filters[0] * gumbel(sampling.seed, position + row, candidates)
        chain = mx.concatenate([chain, candidates[mx.argmax(scores, keepdims=True)]])
        shares.append(mx.softmax(scores).max())
    return chain, mx.stack(shares)
