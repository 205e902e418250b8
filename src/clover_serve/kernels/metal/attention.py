"""Attention: cutting a projection into heads, and a few rows against a long cache."""

from itertools import chain, repeat
from operator import attrgetter, sub

import mlx.core as mx

from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.buckets import FUSED
from clover_serve.kernels.operands import MAX_DECODE_TOKENS, MAX_STREAMS, HeadWeights, Offsets
from clover_serve.kernels.packed import packed_bits, packed_width
from .launch import LANES, Launcher, ceil_div, float_bits

THREADS = 256

HEADS_PER_GROUP = 4
"""Heads are cut by a simdgroup each, this many to a threadgroup."""

HEAD_DIMS = (32, 64, 128, 256)
BLOCK_KEYS = 64  # as in attend.h
MAX_SPLITS = 64  # as in attend_merge.metal
CACHE_NAMES = [f"cache{stream}" for stream in range(MAX_STREAMS)]
SIZE = attrgetter("size")

BUSY_GROUPS = 160
"""A long cache is split among about this many threadgroups: an even share for 20, 32, 40 or 80 cores."""


def split_heads(
    launch: Launcher, projected: mx.array, position: mx.array, heads: HeadWeights
) -> tuple[mx.array, mx.array]:
    return split_batch(launch, projected, (0, projected.shape[0]), position, heads)


def split_batch(
    launch: Launcher, projected: mx.array, offsets: Offsets, positions: mx.array, heads: HeadWeights
) -> tuple[mx.array, mx.array]:
    rows, dim = projected.shape[0], heads.key_norm.shape[0]
    queries, fresh = launch(
        "split_heads",
        headers=["heads", "streams"],
        inputs={
            "projected": projected,
            "offsets": mx.array(offsets),
            "start": positions,
            "query_norm": heads.query_norm,
            "key_norm": heads.key_norm,
            "periods": heads.periods,
        },
        outputs={
            "queries": ((heads.query_heads, rows, dim), projected.dtype),
            "fresh": ((1, 2, heads.kv_heads, rows, dim), projected.dtype),
        },
        template={
            "T": projected.dtype,
            "DIM": dim,
            "PAIRS": heads.periods.size,
            "HEADS": heads.query_heads,
            "KV_HEADS": heads.kv_heads,
            "GATED": int(heads.gated),
            "EPS": float_bits(heads.eps),
        },
        groups=(ceil_div(heads.query_heads + 2 * heads.kv_heads, HEADS_PER_GROUP), rows, 1),
        threads=LANES * HEADS_PER_GROUP,
    )
    return queries, fresh


def split_context(
    launch: Launcher,
    projected: mx.array,
    position: mx.array,
    key_norms: mx.array,
    periods: mx.array,
    eps: float,
) -> mx.array:
    layers, dim = key_norms.shape
    rows, heads = projected.shape[0], projected.shape[1] // dim
    kv_heads = heads // (2 * layers)
    return launch(
        "split_context",
        headers=["heads"],
        inputs={
            "projected": projected,
            "start": position,
            "key_norms": key_norms,
            "periods": periods,
        },
        outputs={"fresh": ((layers, 2, kv_heads, rows, dim), projected.dtype)},
        template={
            "T": projected.dtype,
            "DIM": dim,
            "PAIRS": periods.size,
            "LAYERS": layers,
            "KV_HEADS": kv_heads,
            "EPS": float_bits(eps),
        },
        groups=(ceil_div(heads, HEADS_PER_GROUP), rows, 1),
        threads=LANES * HEADS_PER_GROUP,
    )[0]


def pack_heads(
    launch: Launcher, queries: mx.array, fresh: mx.array, bits: int
) -> tuple[mx.array, mx.array] | None:
    (heads, rows, dim), kv_heads = queries.shape, fresh.shape[2]
    if dim not in HEAD_DIMS:
        return None
    spread, words = launch(
        "pack_heads",
        headers=["packed"],
        inputs={"queries": queries, "fresh": fresh},
        outputs={
            "spread": (queries.shape, queries.dtype),
            "words": ((1, 2, kv_heads, rows, packed_width(dim, bits)), mx.uint32),
        },
        template={"T": queries.dtype, "DIM": dim, "BITS": bits, "HEADS": heads, "KV_HEADS": kv_heads},
        groups=(ceil_div(heads + 2 * kv_heads, HEADS_PER_GROUP), rows, 1),
        threads=LANES * HEADS_PER_GROUP,
    )
    return spread, words


def attend(
    launch: Launcher,
    queries: mx.array,
    fresh: mx.array,
    cache: mx.array,
    length: mx.array,
    gates: mx.array | None,
    layer: int,
    causal: bool,
    window: int | None,
) -> mx.array | None:
    return attend_batch(
        launch, queries, (0, queries.shape[1]), fresh, (cache,), length, gates, layer, causal, window
    )


def attend_batch(
    launch: Launcher,
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    caches: tuple[mx.array, ...],
    lengths: mx.array,
    gates: mx.array | None,
    layer: int,
    causal: bool,
    window: int | None,
) -> mx.array | None:
    if not serves(queries, offsets, caches):
        return None
    splits = attend_splits(launch, queries, offsets, caches, lengths, layer, window)
    return merge_splits(launch, queries, offsets, fresh, lengths, splits, None, gates, causal, window)


def attend_shared(
    launch: Launcher,
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    prefix: mx.array,
    prefix_length: int,
    tails: tuple[mx.array, ...],
    lengths: mx.array,
    gates: mx.array | None,
    causal: bool,
) -> mx.array | None:
    """To the prefix, all the streams' rows are one stream."""
    if not serves(queries, offsets, tails):
        return None
    shared = attend_splits(launch, queries, (0, offsets[-1]), (prefix,), mx.array([prefix_length]), 0, None)
    splits = attend_splits(launch, queries, offsets, tails, lengths, 0, None)
    return merge_splits(launch, queries, offsets, fresh, lengths, splits, shared, gates, causal, None)


def serves(queries: mx.array, offsets: Offsets, caches: tuple[mx.array, ...]) -> bool:
    readable = caches[0].dtype in (queries.dtype, mx.uint32)
    fits = max(map(sub, offsets[1:], offsets)) <= MAX_DECODE_TOKENS and len(caches) <= MAX_STREAMS
    return readable and fits and queries.shape[2] in HEAD_DIMS and all(map(SIZE, caches))


def attend_splits(
    launch: Launcher,
    queries: mx.array,
    offsets: Offsets,
    caches: tuple[mx.array, ...],
    lengths: mx.array,
    layer: int,
    window: int | None,
) -> list[mx.array]:
    """Each split's sums and softmax statistics. The grid cannot depend on `lengths`, so some splits may be empty."""
    (heads, _, dim), kv_heads, streams = queries.shape, caches[0].shape[2], len(caches)
    capacities, bits = [cache.shape[3] for cache in caches], packed_bits(caches[0])
    group, longest = heads // kv_heads, max(capacities)
    query_groups, tiles = query_tiling(max(map(sub, offsets[1:], offsets)), group, queries.dtype, bool(bits))
    # Caches of one size share the GPU equally. One that is far longer than the others gets all of it.
    busy = BUSY_GROUPS * longest // sum(capacities)
    splits = max(1, min(busy // (kv_heads * query_groups), MAX_SPLITS, longest // BLOCK_KEYS))
    slots = (streams * kv_heads, splits, query_groups * tiles * 8)
    # The first cache stands in for absent ones, so that one variant of the kernel serves any company.
    bound = 1 if streams == 1 else MAX_STREAMS
    return launch(
        "attend_split",
        headers=["attend", "packed"],
        inputs={
            "queries": queries,
            "offsets": mx.array(offsets),
            "cache_lengths": lengths,
            **dict(zip(CACHE_NAMES[:bound], chain(caches, repeat(caches[0])), strict=False)),
            "capacities": mx.array(capacities),
            "layer": mx.array([layer]),
        },
        outputs={"sums": ((*slots, dim), mx.float32), "softmax_stats": ((*slots, 2), mx.float32)},
        template={
            "T": queries.dtype,
            "DIM": dim,
            "BITS": bits,
            "GROUP": group,
            "WINDOW": window or 0,
            "TILES": tiles,
            "KV_HEADS": kv_heads,
            "STREAMS": bound,
        },
        groups=(query_groups, splits, streams * kv_heads),
        threads=THREADS,
        streams=bound,
    )


def merge_splits(
    launch: Launcher,
    queries: mx.array,
    offsets: Offsets,
    fresh: mx.array,
    lengths: mx.array,
    splits: list[mx.array],
    prefix_splits: list[mx.array] | None,
    gates: mx.array | None,
    causal: bool,
    window: int | None,
) -> mx.array:
    heads, rows, dim = queries.shape
    return launch(
        "attend_merge",
        headers=["attend", "packed", "streams"],
        inputs={
            "queries": queries,
            "offsets": mx.array(offsets),
            "cache_lengths": lengths,
            "fresh": fresh,
            "sums": splits[0],
            "softmax_stats": splits[1],
            "prefix_sums": (prefix_splits or splits)[0],
            "prefix_stats": (prefix_splits or splits)[1],
            "gates": queries if gates is None else gates,
        },
        outputs={"joined": ((rows, heads * dim), queries.dtype)},
        template={
            "T": queries.dtype,
            "DIM": dim,
            "BITS": packed_bits(fresh),
            "GROUP": heads // fresh.shape[2],
            "WINDOW": window or 0,
            "CAUSAL": int(causal),
            "GATED": int(gates is not None),
            "PREFIX": int(prefix_splits is not None),
        },
        groups=(rows, heads, 1),
        threads=dim,
    )[0]


def query_tiling(rows: int, group: int, dtype: mx.Dtype, packed: bool) -> tuple[int, int]:
    """How many threadgroups share a KV head's queries, and how many tiles of 8 queries each takes.

    Products outweigh reads from a few rows on, so tiles are spread to leave few of them empty. Above 8 rows
    there is one size, which keeps the kernel's variants few.
    """
    most = 8 // dtype.size - packed  # what fits in threadgroup memory, of which unpacking takes some
    tiles = ceil_div(rows * group, 8)
    groups = ceil_div(tiles, most)
    return groups, ceil_div(tiles, groups) if rows <= 8 else most


def attend_chunk(
    launch: Launcher,
    queries: mx.array,
    cache: mx.array,
    start: int,
    gates: mx.array | None,
    fused: bool = False,
) -> mx.array | None:
    heads, rows, dim = queries.shape
    if dim not in HEAD_DIMS:
        return None
    if packed_bits(cache):
        cache = unpack_rows(launch, cache, start + rows, dim, queries.dtype)
    keys, values = (cache[:, side, :, : start + rows] for side in (0, 1))
    out = mx.fast.scaled_dot_product_attention(
        queries[None], keys, values, scale=dim**-0.5, mask="causal", force_fused=fused
    )
    return launch(
        "join_heads",
        inputs={"attended": out, "gates": queries if gates is None else gates},
        outputs={"joined": ((rows, heads * dim), out.dtype)},
        template={"DIM": dim, "HEADS": heads, "GATED": int(gates is not None)},
        groups=(ceil_div(heads * dim, 4 * THREADS), rows, 1),
        threads=THREADS,
    )[0]


def attend_chunk_fused(
    launch: Launcher, queries: mx.array, cache: mx.array, start: int, gates: mx.array | None
) -> mx.array | None:
    """Left to itself, MLX fuses heads of 256 only on an M5 and from 512 rows, or in a long first chunk."""
    _, rows, dim = queries.shape
    if rows <= MAX_DECODE_TOKENS or dim < 64 or not on_gpu():
        return None
    return attend_chunk(launch, queries, cache, start, gates, fused=True)


def unpack_rows(launch: Launcher, cache: mx.array, used: int, dim: int, dtype: mx.Dtype) -> mx.array:
    """Stock attention takes floats. A chunk's products far outweigh making them, and they last for one layer."""
    kv_heads = cache.shape[2]
    return launch(
        "unpack_rows",
        headers=["packed"],
        inputs={"cache": cache, "used": mx.array([used])},
        outputs={"floats": ((1, 2, kv_heads, used, dim), dtype)},
        template={"T": dtype, "DIM": dim, "BITS": packed_bits(cache)},
        groups=(ceil_div(used * dim, 8 * THREADS), 2 * kv_heads, 1),
        threads=THREADS,
    )[0]


OPERATIONS = (
    split_heads,
    split_batch,
    split_context,
    pack_heads,
    attend,
    attend_batch,
    attend_shared,
    attend_chunk,
)
VARIANTS = {"attend_chunk": {FUSED: attend_chunk_fused}}
