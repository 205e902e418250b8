"""Cases for cutting heads and for attention."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import mlx.core as mx

from clover_serve.kernels.operands import HeadWeights
from clover_serve.kernels.packed import pack
from tests.kernels.case import DTYPES, Case, normal


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    dim: int
    rotated: int
    gated: bool
    layers: int = 1
    causal: bool = True
    window: int | None = None

    @property
    def columns(self) -> int:
        return (self.heads * (2 if self.gated else 1) + 2 * self.kv_heads) * self.dim

    @property
    def periods(self) -> mx.array:
        return 1e7 ** (mx.arange(0, self.rotated, 2) / self.rotated)


SMALL = {
    "small-target": Shape(4, 2, 64, 16, gated=True),
    "small-drafter": Shape(8, 2, 32, 32, gated=False, layers=2, causal=False, window=16),
}
TARGET = Shape(16, 2, 256, 64, gated=True)
DRAFTER = Shape(32, 8, 128, 128, gated=False, layers=6, causal=False, window=2048)
SHAPES = {
    **SMALL,
    "target": TARGET,
    "drafter": DRAFTER,
    "small-preview": Shape(4, 2, 64, 16, gated=True, causal=False),
    "preview": Shape(16, 2, 256, 64, gated=True, causal=False),
    "causal-window": Shape(8, 2, 32, 32, gated=False, window=16),
    "wide-window": Shape(8, 2, 32, 32, gated=False, causal=False, window=2048),
    "middling": Shape(4, 1, 128, 32, gated=True),
    "odd-heads": Shape(3, 1, 64, 8, gated=True),
}


def split_heads(shape: Shape, rows: int, position: int, dtype: mx.Dtype) -> tuple:
    norms = 1 + 0.3 * normal(1, 2, shape.dim)
    heads = HeadWeights(norms[0], norms[1], shape.periods, shape.heads, shape.kv_heads, shape.gated, 1e-6)
    return (3 * normal(2, rows, shape.columns)).astype(dtype), mx.array([position]), heads


def split_context(shape: Shape, rows: int, position: int, dtype: mx.Dtype) -> tuple:
    projected = 3 * normal(1, rows, shape.layers * 2 * shape.kv_heads * shape.dim)
    norms = 1 + 0.3 * normal(2, shape.layers, shape.dim)
    return projected.astype(dtype), mx.array([position]), norms, shape.periods, 1e-6


def attention_inputs(shape: Shape, rows: int, filled: int, dtype: mx.Dtype) -> tuple:
    """Queries, a cache and gates. The stale rows are large, so that reading one shows."""
    capacity = (filled // 256 + 1) * 256
    cache = mx.random.uniform(
        -2, 2, (shape.layers, 2, shape.kv_heads, capacity, shape.dim), key=mx.random.key(1)
    )
    cache = cache * mx.where(mx.arange(capacity) < filled, 1, 50)[:, None]
    gates = normal(2, rows, shape.columns).astype(dtype) if shape.gated else None
    return normal(3, shape.heads, rows, shape.dim).astype(dtype), cache.astype(dtype), gates


def attend(shape: Shape, rows: int, length: int, dtype: mx.Dtype) -> tuple:
    queries, cache, gates = attention_inputs(shape, rows, length, dtype)
    fresh = normal(4, 1, 2, shape.kv_heads, rows, shape.dim).astype(dtype)
    return queries, fresh, cache, mx.array([length]), gates, shape.layers - 1, shape.causal, shape.window


def split_batch(shape: Shape, rows: tuple[int, ...], positions: tuple[int, ...], dtype: mx.Dtype) -> tuple:
    projected, _, heads = split_heads(shape, sum(rows), 0, dtype)
    return projected, (0, *accumulate(rows)), mx.array(positions), heads


def attend_batch(shape: Shape, rows: tuple[int, ...], lengths: tuple[int, ...], dtype: mx.Dtype) -> tuple:
    queries, fresh, _, _, *rest = attend(shape, sum(rows), 0, dtype)
    caches = [attention_inputs(shape, 1, length, dtype)[1] for length in lengths]
    caches = tuple(mx.roll(cache, stream, axis=-1) for stream, cache in enumerate(caches))
    return queries, (0, *accumulate(rows)), fresh, caches, mx.array(lengths), *rest


def attend_shared(shape: Shape, rows: tuple[int, ...], lengths: tuple[int, ...], dtype: mx.Dtype) -> tuple:
    """`lengths` has the prefix's, and then each tail's."""
    queries, offsets, fresh, (prefix, *tails), _, gates, *_ = attend_batch(shape, rows, lengths, dtype)
    return (
        queries,
        offsets,
        fresh,
        prefix,
        lengths[0],
        tuple(tails),
        mx.array(lengths[1:]),
        gates,
        shape.causal,
    )


def attend_packed_shared(bits: int) -> tuple:
    queries, offsets, fresh, prefix, length, tails, *rest = attend_shared(
        SMALL["small-target"], (3, 1), (512, 64, 300), mx.float32
    )
    tails = tuple(pack(tail, bits) for tail in tails)
    return queries, offsets, pack(fresh, bits), pack(prefix, bits), length, tails, *rest


def attend_packed_batch() -> tuple:
    queries, offsets, fresh, caches, *rest = attend_batch(
        SMALL["small-target"], (3, 1), (64, 300), mx.float32
    )
    return queries, offsets, pack(fresh, 4), tuple(pack(cache, 4) for cache in caches), *rest


def attend_full_cache() -> tuple:
    queries, fresh, cache, _, *rest = attend(SMALL["small-target"], 3, 256, mx.float32)
    return queries, fresh, mx.contiguous(cache[:, :, :, :256]), mx.array([256]), *rest


def attend_with_growing_keys(growth: float) -> tuple:
    """Scores drift by far more than a float's range allows, so a running softmax must rescale as it goes."""
    queries, fresh, cache, *rest = attend(SMALL["small-target"], 5, 12_000, mx.float32)
    drift = (mx.arange(cache.shape[3]) % 200 * growth)[:, None]
    return queries, fresh, cache + mx.stack([drift, 0 * drift])[:, None], *rest


def attend_chunk(shape: Shape, rows: int, start: int, dtype: mx.Dtype) -> tuple:
    queries, cache, gates = attention_inputs(shape, rows, start + rows, dtype)
    return queries, cache, start, gates


def case(build, name: str, rows: int, place: int, dtype: str) -> Case:
    """`place` is the position of the first row."""
    arguments = partial(build, SHAPES[name], rows, place, DTYPES[dtype])
    return Case(f"{name}-{rows}-rows-at-{place}-{dtype}", build.__name__, arguments)


def pack_heads(shape: Shape, rows: int, place: int, dtype: mx.Dtype) -> tuple:
    """Channels differ in size. Where there are rows to spare, one is zeros and one has a single sign."""
    fresh = normal(1, 1, 2, shape.kv_heads, rows, shape.dim) * mx.exp(normal(2, shape.dim))
    if rows > 2:
        fresh[..., 1, :], fresh[..., 2, :] = 0, mx.abs(fresh[..., 2, :]) + 1
    return normal(3, shape.heads, rows, shape.dim).astype(dtype), fresh.astype(dtype)


def packed_case(build, name: str, rows: int, place: int, dtype: str, bits: int) -> Case:
    plain = case(build, name, rows, place, dtype)

    def arguments() -> tuple:
        if build is pack_heads:
            return *plain.build(), bits
        return tuple(
            pack(arg.astype(mx.float32), bits) if getattr(arg, "ndim", 0) == 5 else arg
            for arg in plain.build()
        )

    return Case(f"{plain.id}-{bits}-bits", plain.operation, arguments, served_by=("metal", "cpu"))


CASES = [
    *(case(split_heads, name, 5, 37, dtype) for name in SMALL for dtype in DTYPES),
    *(case(split_heads, "target", rows, 1000 * rows, "bf16") for rows in (1, 7, 8, 32, 67)),
    case(split_heads, "target", 2, 131_000, "f32"),
    case(split_heads, "drafter", 8, 0, "bf16"),
    case(split_heads, "odd-heads", 3, 9, "f32"),
    *(case(split_context, "small-drafter", 3, 21, dtype) for dtype in DTYPES),
    *(case(split_context, "drafter", rows, 4000, "bf16") for rows in (1, 8, 33)),
    *(case(attend, name, 8, 70, dtype) for name in SMALL for dtype in DTYPES),
    *(case(attend, "small-target", 3, length, "f32") for length in (0, 1, 63, 64, 65, 255, 700)),
    *(case(attend, "small-target", rows, 130, "f32") for rows in (1, 11, 32)),
    *(case(attend, "small-drafter", 8, length, "f32") for length in (0, 8, 9, 15, 16, 72, 78, 79, 80, 300)),
    case(attend, "small-drafter", 32, 66, "f32"),
    case(attend, "causal-window", 21, 66, "f32"),
    *(case(attend, "wide-window", 8, length, "f32") for length in (2047, 2110, 2111)),
    case(attend, "small-preview", 32, 65, "f32"),
    case(attend, "odd-heads", 7, 65, "f32"),
    *(
        Case(f"{name}-{len(rows)}", build.__name__, partial(build, SHAPES[name], rows, places, DTYPES[dtype]))
        for build in (split_batch, attend_batch)
        for name, rows, places, dtype in (
            ("small-target", (2, 32, 1, 3, 5), (70, 3, 700, 0, 256), "f32"),
            ("small-drafter", (8, 3), (80, 9), "f32"),
            ("target", (1, 5, 3), (300, 70, 9), "bf16"),
        )
    ),
    Case("packed", "attend_batch", attend_packed_batch),
    *(
        Case(
            f"{name}-{len(rows)}",
            "attend_shared",
            partial(attend_shared, SHAPES[name], rows, lengths, DTYPES[dtype]),
        )
        for name, rows, lengths, dtype in (
            ("small-target", (2, 32, 1, 3, 5), (1024, 70, 3, 700, 0, 256), "f32"),
            ("small-target", (1,), (4700, 0), "f32"),
            ("small-preview", (8,), (70, 9), "f16"),
            ("target", (1, 5, 3), (512, 300, 70, 9), "bf16"),
        )
    ),
    *(Case(f"{bits}-bits", "attend_shared", partial(attend_packed_shared, bits)) for bits in (8, 4)),
    Case("a-full-cache", "attend", attend_full_cache),
    *(Case(f"keys-grow-by-{g}", "attend", partial(attend_with_growing_keys, g)) for g in (0.05, 0.5)),
    *(case(attend, "target", rows, 60 + 9 * rows, "bf16") for rows in (*range(1, 9), 13, 16, 32)),
    case(attend, "target", 8, 70, "f32"),
    case(attend, "target", 5, 5300, "bf16"),
    case(attend, "preview", 32, 70, "bf16"),
    *(case(attend, "drafter", rows, 70, "bf16") for rows in (*range(1, 9), 16)),
    *(case(attend_chunk, "small-target", 37, 5, dtype) for dtype in DTYPES),
    case(attend_chunk, "small-target", 1, 0, "f32"),
    case(attend_chunk, "causal-window", 9, 0, "f32"),
    case(attend_chunk, "target", 40, 24, "bf16"),
    *(packed_case(pack_heads, "target", rows, 0, "bf16", bits) for rows in (1, 33) for bits in (8, 4)),
    packed_case(pack_heads, "odd-heads", 3, 0, "f32", 4),
    packed_case(pack_heads, "middling", 3, 0, "f16", 8),
    *(packed_case(attend, "small-target", 3, length, "f32", 4) for length in (0, 63, 64, 700)),
    packed_case(attend, "middling", 2, 70, "f16", 8),
    packed_case(attend, "target", 2, 70, "f32", 8),
    *(
        packed_case(attend, "target", rows, 70, "bf16", bits)
        for rows, bits in ((1, 4), (4, 8), (5, 4), (8, 8))
    ),
    packed_case(attend, "preview", 13, 40, "bf16", 4),
    packed_case(attend_chunk, "small-target", 37, 5, "f32", 4),
    *(packed_case(attend_chunk, "target", 9, 60, "bf16", bits) for bits in (8, 4)),
]
