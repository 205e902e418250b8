"""Gated DeltaNet, from the input projection to just before the output projection.

Each operation takes one segment's `projected` rows and a state with `kept` of its tape rows accepted.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels.operands import TAPE_ROWS, DeltaWeights, PreviewWeights, Recurrent
from .dense import rms_norm, silu

PREVIEW_REFERENCE_ROWS = 32
"""A constant of Clover's architecture, whatever the block size."""


class DeltaInputs(NamedTuple):
    """The recurrence's inputs, in float32."""

    q: mx.array  # [rows, key heads, key dim], unit length
    k: mx.array  # the same
    v: mx.array  # [rows, value heads, value dim]
    decay: mx.array  # [rows, value heads]
    beta: mx.array  # [rows, value heads]


def delta_step(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent]:
    """Rows that may yet be rejected. The new state has the old tape folded in, and these rows on its tape."""
    memory, window = fold(projected, state, kept, weights)
    out, _ = recur(prepare(window, weights), memory)
    spare = max(TAPE_ROWS - projected.shape[0], 0)
    return gated_norm(out, projected, weights), Recurrent(memory, mx.pad(window, [(0, spare), (0, 0)]))


def delta_chunk(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, Recurrent]:
    """Rows that are certain. The new state has them in its memory, and no rows on its tape."""
    memory, window = fold(projected, state, kept, weights)
    out, memory = recur(prepare(window, weights), memory)
    tape = mx.pad(window[-weights.history :], [(0, TAPE_ROWS), (0, 0)])
    return gated_norm(out, projected, weights), Recurrent(memory, tape)


def delta_preview(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights, preview: PreviewWeights
) -> mx.array:
    """Clover's softmax memory: each row attends to the whole block, and to one slot for all history."""
    count, repeats = projected.shape[0], weights.value_heads // weights.key_heads
    memory, window = fold(projected, state, kept, weights)
    rows = prepare(window, weights, preview.conv_right)
    q, k = (mx.repeat(part, repeats, axis=1).swapaxes(0, 1) for part in (rows.q, rows.k))

    history = q @ memory.swapaxes(1, 2) * weights.key_dim**-0.5  # [value heads, rows, value dim]
    if preview.history_decay:
        history = history * rows.decay.T[..., None]
    slot = preview.history_bias + preview.history_c * math.log(count / PREVIEW_REFERENCE_ROWS)
    block_scores = preview.logit_scale[:, None, None] * (q @ k.swapaxes(1, 2))
    slot_scores = mx.broadcast_to(slot[:, None, None], (weights.value_heads, count, 1))
    share = mx.softmax(mx.concatenate([block_scores, slot_scores], axis=-1), axis=-1)
    out = share[..., :count] @ rows.v.swapaxes(0, 1) + share[..., count:] * history
    return gated_norm(out.swapaxes(0, 1), projected, weights)


def fold(
    projected: mx.array, state: Recurrent, kept: mx.array, weights: DeltaWeights
) -> tuple[mx.array, mx.array]:
    """The memory after the tape's kept rows, and the new rows behind the history that they convolve with."""
    rows = prepare(state.tape, weights)
    live = mx.arange(rows.decay.shape[0])[:, None] < kept
    # With decay 1 and beta 0, a row leaves the memory as it was.
    rows = rows._replace(decay=mx.where(live, rows.decay, 1.0), beta=mx.where(live, rows.beta, 0.0))
    _, memory = recur(rows, state.memory)
    history = state.tape[kept + mx.arange(weights.history)]
    return memory, mx.concatenate([history, projected[:, : weights.tape_columns]])


def prepare(window: mx.array, weights: DeltaWeights, conv_right: mx.array | None = None) -> DeltaInputs:
    """Convolve and cut the rows of `window` that follow its history."""
    history, channels = weights.history, weights.channels
    count = window.shape[0] - history
    window = window.astype(mx.float32)
    u, taps = window[:, :channels], weights.conv
    if conv_right is not None:
        u, taps = mx.pad(u, [(0, conv_right.shape[0]), (0, 0)]), mx.concatenate([taps, conv_right])
    mixed = taps[0] * u[:count]
    for tap in range(1, taps.shape[0]):
        mixed = mixed + taps[tap] * u[tap : tap + count]

    key_width = weights.key_heads * weights.key_dim
    q, k, v = mx.split(silu(mixed), [key_width, 2 * key_width], axis=-1)
    b, a = mx.split(window[history:, channels:], 2, axis=-1)
    return DeltaInputs(
        q=unit(q.reshape(count, weights.key_heads, -1)),
        k=unit(k.reshape(count, weights.key_heads, -1)),
        v=v.reshape(count, weights.value_heads, -1),
        decay=mx.exp(-weights.decay_rate * mx.logaddexp(a + weights.dt_bias, 0.0)),
        beta=mx.sigmoid(b),
    )


def unit(x: mx.array) -> mx.array:
    return x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def recur(rows: DeltaInputs, memory: mx.array) -> tuple[mx.array, mx.array]:
    """Row by row: S = decay S;  S += beta (v - S k) k';  out = S q / sqrt(key dim)."""
    q = rows.q * rows.q.shape[-1] ** -0.5
    out, after = mx.fast.gated_delta_update(
        q[None], rows.k[None], rows.v[None], rows.decay[None], rows.beta[None], memory[None]
    )
    return out.squeeze(0), after.squeeze(0)


def gated_norm(out: mx.array, projected: mx.array, weights: DeltaWeights) -> mx.array:
    z = projected[:, weights.tape_columns :].astype(mx.float32)
    return (rms_norm(out, weights.norm, weights.eps).reshape(z.shape) * silu(z)).astype(projected.dtype)
