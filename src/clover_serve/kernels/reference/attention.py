"""Softmax attention for one segment.

Keys and values travel together as [layers, 2, KV heads, rows, head dim]. A cache has the same layout with
a multiple of 256 rows; those past its length hold stale, finite values. After `pack_heads`, the last axis
is a packed row instead, in the cache and in the fresh rows alike.
"""

import mlx.core as mx

from clover_serve.kernels.operands import HeadWeights
from clover_serve.kernels.packed import as_matrix, pack, packed_bits, unpacked
from .dense import rms_norm


def split_heads(projected: mx.array, position: mx.array, heads: HeadWeights) -> tuple[mx.array, mx.array]:
    """Cut [q | k | v] rows that start at `position` into normed and rotated heads.

    Returns the queries [heads, rows, head dim], and one layer's keys and values.
    """
    rows, dim = projected.shape[0], heads.key_norm.shape[0]
    q, kv = mx.split(projected, [projected.shape[1] - 2 * heads.kv_heads * dim], axis=-1)
    q = q.reshape(rows, heads.query_heads, -1)[..., :dim].swapaxes(0, 1)
    queries = rotate(rms_norm(q, heads.query_norm, heads.eps), position, heads.periods)
    fresh = split_context(kv, position, heads.key_norm[None], heads.periods, heads.eps)
    return queries.astype(projected.dtype), fresh


def split_context(
    projected: mx.array, position: mx.array, key_norms: mx.array, periods: mx.array, eps: float
) -> mx.array:
    """The same for rows that hold [k | v] for each of several layers. `key_norms` is [layers, head dim]."""
    layers, dim = key_norms.shape
    kv = projected.reshape(projected.shape[0], layers, 2, -1, dim).transpose(1, 2, 3, 0, 4)
    keys = mx.fast.rms_norm(kv[:, 0].astype(mx.float32), None, eps) * key_norms[:, None, None]
    return mx.stack([rotate(keys, position, periods).astype(kv.dtype), kv[:, 1]], axis=1)


def rotate(x: mx.array, position: mx.array, periods: mx.array) -> mx.array:
    """Turn the first 2n numbers of each head, pairing j with j + n."""
    heads = x.reshape(1, -1, *x.shape[-2:])
    dims, offset = 2 * periods.shape[0], position.reshape(())
    turned = mx.fast.rope(heads, dims, traditional=False, base=None, scale=1.0, offset=offset, freqs=periods)
    return turned.reshape(x.shape)


def pack_heads(queries: mx.array, fresh: mx.array, bits: int) -> tuple[mx.array, mx.array]:
    """The results of `split_heads`, for a cache of packed rows.

    A few large channels in a key would coarsen the grid for the others, so a Hadamard transform first spreads
    them over the head. It is orthogonal, and the queries get it too, so the scores stay as they were.
    """
    spread, keys = (mx.hadamard_transform(x.astype(mx.float32)) for x in (queries, fresh[:, 0]))
    rows = mx.stack([keys, fresh[:, 1].astype(mx.float32)], axis=1)
    return spread.astype(queries.dtype), pack(rows, bits)


def attend(
    queries: mx.array,
    fresh: mx.array,
    cache: mx.array,
    length: mx.array,
    gates: mx.array | None,
    layer: int,
    causal: bool,
    window: int | None,
) -> mx.array:
    """A few rows attend to the first `length` rows of the cache's `layer`, and to their own `fresh` rows.

    Row r stands at index length + r. With a `window`, it sees only keys fewer than that many rows away.
    `gates` is the projection that `split_heads` cut, if its heads are gated. Returns [rows, heads * head dim].
    """
    out, _ = attend_own(queries, fresh, cache, length, layer, causal, window)
    return join_heads(out, gates)


def attend_own(
    queries: mx.array,
    fresh: mx.array,
    cache: mx.array,
    length: mx.array,
    layer: int,
    causal: bool,
    window: int | None,
) -> tuple[mx.array, mx.array]:
    """As `attend`, with the heads not yet joined. It also returns the scores' log-sum-exp [heads, rows, 1]."""
    (_, rows, dim), capacity = queries.shape, cache.shape[3]
    own = length + mx.arange(rows)
    distance = own[:, None] - mx.concatenate([mx.arange(capacity), own])
    visible = mx.concatenate([mx.arange(capacity) < length, mx.ones(rows, dtype=mx.bool_)])
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (mx.abs(distance) < window)

    fresh = unpacked(fresh, queries.dtype)
    products = [times_cache(queries, cache, layer, keys=True), times_cache(queries, fresh, 0, keys=True)]
    scores = mx.where(visible, mx.concatenate(products, axis=-1).astype(mx.float32) * dim**-0.5, -mx.inf)
    old, new = mx.split(mx.softmax(scores, axis=-1).astype(queries.dtype), [capacity], axis=-1)
    out = times_cache(old, cache, layer, keys=False) + times_cache(new, fresh, 0, keys=False)
    return out, mx.logsumexp(scores, axis=-1, keepdims=True)


def times_cache(x: mx.array, cache: mx.array, layer: int, keys: bool) -> mx.array:
    """x [heads, rows, n] times a layer's transposed keys, or times its values. Packed rows are multiplied as codes."""
    side = 0 if keys else 1
    # The query heads of one KV head are the rows of one product, so the cache is read once.
    grouped = x.reshape(cache.shape[2], -1, x.shape[2])
    if packed_bits(cache):
        matrix = as_matrix(cache[layer : layer + 1, side : side + 1])
        codes, scales, biases = (array.squeeze((0, 1)) for array in matrix.arrays)
        product = mx.quantized_matmul(grouped, codes, scales, biases, keys, matrix.group_size, matrix.bits)
    else:
        product = grouped @ (cache[layer, side].swapaxes(1, 2) if keys else cache[layer, side])
    return product.astype(x.dtype).reshape(*x.shape[:2], -1)


def attend_chunk(queries: mx.array, cache: mx.array, start: int, gates: mx.array | None) -> mx.array:
    """Causal attention for any number of rows, which the one-layer cache already holds from `start` on."""
    _, rows, dim = queries.shape
    used = unpacked(cache[:, :, :, : start + rows], queries.dtype)
    keys, values = used[:, 0], used[:, 1]
    out = mx.fast.scaled_dot_product_attention(queries[None], keys, values, scale=dim**-0.5, mask="causal")
    return join_heads(out.squeeze(0), gates)


def join_heads(out: mx.array, gates: mx.array | None) -> mx.array:
    heads, rows, dim = out.shape
    joined = out.swapaxes(0, 1)
    if gates is not None:
        gate = gates[:, : 2 * heads * dim].reshape(rows, heads, 2 * dim)[..., dim:]
        joined = (joined * mx.sigmoid(gate.astype(mx.float32))).astype(out.dtype)
    return joined.reshape(rows, -1)
