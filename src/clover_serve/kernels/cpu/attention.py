"""Softmax attention."""

from ctypes import CDLL, addressof, byref, c_int, c_void_p
from itertools import pairwise

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import HeadWeights, Offsets
from clover_serve.kernels.packed import packed_bits, packed_width
from .arrays import Address, address, checked, finish, float_type, require, zeros
from .structs import MAX_HEAD_DIM, HeadStruct, head_struct

NO_WINDOW = 2**31 - 1


def split_batch(
    library: CDLL, projected: mx.array, offsets: Offsets, positions: mx.array, heads: HeadWeights
) -> tuple[mx.array, mx.array]:
    struct, kind = head_struct(heads), float_type(projected, 2)
    (rows, width), dim = projected.shape, struct.dim
    require(width == (heads.query_heads * (2 if heads.gated else 1) + 2 * heads.kv_heads) * dim)
    queries = zeros((heads.query_heads, rows, dim), projected.dtype)
    fresh = zeros((1, 2, heads.kv_heads, rows, dim), projected.dtype)
    inputs = (address(projected), kind, rows, 1, *stream_starts(offsets, rows, positions))
    library.split_heads(address(queries), address(fresh), *inputs, byref(struct))
    return queries, fresh


def split_heads(
    library: CDLL, projected: mx.array, position: mx.array, heads: HeadWeights
) -> tuple[mx.array, mx.array]:
    return split_batch(library, projected, (0, projected.shape[0]), position, heads)


def stream_starts(offsets: Offsets, rows: int, counts: mx.array) -> tuple[object, Address]:
    """Where each stream's rows begin, and a count or a position for each."""
    require((offsets[0], offsets[-1]) == (0, rows) and all(first < last for first, last in pairwise(offsets)))
    return (c_int * len(offsets))(*offsets), checked(counts, mx.int32, len(offsets) - 1)


def split_context(
    library: CDLL, projected: mx.array, position: mx.array, key_norms: mx.array, periods: mx.array, eps: float
) -> mx.array:
    kind = float_type(projected, 2)
    float_type(key_norms, 2)
    (rows, width), (layers, dim), pairs = projected.shape, key_norms.shape, periods.size
    kv_heads, odd = divmod(width, 2 * layers * dim)
    require(not odd and 0 < 2 * pairs <= dim <= MAX_HEAD_DIM)
    arrays = [None, checked(key_norms, mx.float32, layers, dim), checked(periods, mx.float32, pairs)]
    no_queries = HeadStruct(arrays, dim, pairs, 0, kv_heads, False, eps)
    fresh = zeros((layers, 2, kv_heads, rows, dim), projected.dtype)
    inputs = (address(projected), kind, rows, layers, *stream_starts((0, rows), rows, position))
    library.split_heads(None, address(fresh), *inputs, byref(no_queries))
    return fresh


def pack_heads(library: CDLL, queries: mx.array, fresh: mx.array, bits: int) -> tuple[mx.array, mx.array]:
    kind, dtype = float_type(queries, 3), queries.dtype
    require(float_type(fresh, 5) == kind and bits in (4, 8))
    (heads, rows, dim), kv_heads = queries.shape, fresh.shape[2]
    require(dim <= MAX_HEAD_DIM)
    inputs = (address(queries), checked(fresh, dtype, 1, 2, kv_heads, rows, dim))
    spread = zeros(queries.shape, dtype)
    words = zeros((1, 2, kv_heads, rows, packed_width(dim, bits)), mx.uint32)
    library.pack_heads(address(spread), address(words), *inputs, kind, heads, kv_heads, rows, dim, bits)
    return spread, words


def attend(
    library: CDLL,
    queries: mx.array,
    fresh: mx.array | None,
    cache: mx.array,
    length: mx.array | int,
    gates: mx.array | None,
    layer: int,
    causal: bool,
    window: int | None,
) -> mx.array:
    """Without `fresh`, the cache holds the rows already."""
    kind, dtype, bits = float_type(queries, 3), queries.dtype, packed_bits(cache)
    require((bits or float_type(cache, 5) == kind) and (window is None or 0 < window < NO_WINDOW))
    (heads, rows, dim), (layers, _, kv_heads, capacity, _) = queries.shape, cache.shape
    start = int(length)
    require(0 <= start <= capacity - (rows if fresh is None else 0) and 0 <= layer < layers)
    require(heads % kv_heads == 0 and dim <= MAX_HEAD_DIM)
    gate_width = 0 if gates is None else gates.size // rows
    require(gates is None or gate_width >= 2 * heads * dim)
    width = packed_width(dim, bits) if bits else dim
    inputs = (
        address(queries),
        None if fresh is None else checked(fresh, cache.dtype, 1, 2, kv_heads, rows, width),
        checked(cache, cache.dtype, layers, 2, kv_heads, capacity, width),
        None if gates is None else checked(gates, dtype, rows, gate_width),
    )
    sizes = (gate_width, kind, bits, heads, rows, dim, kv_heads, capacity)
    out = zeros((rows, heads * dim), dtype)
    finish(library.attend(address(out), *inputs, *sizes, layer, start, causal, window or NO_WINDOW))
    return out


def attend_shared(
    library: CDLL,
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    prefix: mx.array,
    prefix_length: int,
    tails: tuple[mx.array, ...],
    lengths: mx.array,
    gates: mx.array | None,
    causal: bool,
) -> mx.array:
    kind, dtype, bits = float_type(queries, 3), queries.dtype, packed_bits(prefix)
    require(bits or float_type(prefix, 5) == kind)
    (heads, rows, dim), (_, _, kv_heads, capacity, _), streams = queries.shape, prefix.shape, len(tails)
    require(heads % kv_heads == 0 and dim <= MAX_HEAD_DIM and 0 < prefix_length <= capacity)
    require(len(offsets) == streams + 1)
    (starts, used), capacities = stream_starts(offsets, rows, lengths), [tail.shape[3] for tail in tails]
    require(all(0 <= length <= most for length, most in zip(np.array(lengths), capacities, strict=True)))
    gate_width = 0 if gates is None else gates.size // rows
    require(gates is None or gate_width >= 2 * heads * dim)

    def rows_of(cache: mx.array, count: int) -> Address:
        return checked(cache, prefix.dtype, 1, 2, kv_heads, count, packed_width(dim, bits) if bits else dim)

    held = list(map(rows_of, tails, capacities))
    inputs = (
        address(queries),
        rows_of(fresh, rows),
        rows_of(prefix, capacity),
        None if gates is None else checked(gates, dtype, rows, gate_width),
        (c_void_p * streams)(*map(addressof, held)),
        (c_int * streams)(*capacities),
        used,
        starts,
    )
    sizes = (streams, gate_width, kind, bits, heads, dim, kv_heads, capacity, prefix_length)
    out = zeros((rows, heads * dim), dtype)
    finish(library.attend_shared(address(out), *inputs, *sizes, causal))
    return out


def attend_chunk(
    library: CDLL, queries: mx.array, cache: mx.array, start: int, gates: mx.array | None
) -> mx.array:
    return attend(library, queries, None, cache, start, gates, layer=0, causal=True, window=None)
