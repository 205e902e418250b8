"""Sizes that end in the middle of the `cpu` back end's vectors, tiles, batches and blocks."""

from functools import partial

import mlx.core as mx

from tests.kernels import cases_attention, cases_dense, cases_moe, cases_recurrence
from tests.kernels.case import DTYPES, Case, fp4_matrix, matrix, normal

BF16, F16, F32 = mx.bfloat16, mx.float16, mx.float32
ODD_MEMORY = (2, 20, 6, 37)  # key heads, key dim, value heads, value dim
ODD_HEADS = cases_attention.Shape(6, 2, 41, 10, gated=True)
WINDOWED = cases_attention.Shape(4, 2, 32, 32, gated=False, layers=2, causal=False, window=100)


def case(name: str, operation: str, build, *args, **options) -> Case:
    return Case(f"cpu-{name}", operation, partial(build, *args, **options), served_by=("cpu",))


def product(dtype: mx.Dtype, rows: int, outputs: int, width: int, bits: int, group_size: int = 0) -> tuple:
    weights = matrix(1, outputs, width, dtype=dtype, bits=bits, group_size=group_size)
    return normal(2, rows, width, dtype=dtype), weights


def largest_sums(bits: int) -> tuple:
    """Every code and every activation is at its limit, which overflows a sum that is too narrow."""
    x, weights = product(BF16, 2, 3, 128, bits, 64)
    codes = mx.full(weights.weight.shape, 2**32 - 1, dtype=mx.uint32)
    signs = mx.array([[1], [-1]], dtype=BF16)
    return mx.ones_like(x) * signs, weights.with_arrays([codes, *weights.arrays[1:]])


def fp4_product(dtype: mx.Dtype, rows: int, group_size: int, word: int | None = None) -> tuple:
    """11 blocks, because 8 are read at a time. With `word` for all codes, the sums are at their limit."""
    x, weights = normal(2, rows, 352, dtype=dtype), fp4_matrix(1, 53, 352, group_size=group_size)
    if word is None:
        return x, weights
    codes = mx.full(weights.weight.shape, word, dtype=mx.uint32)
    return mx.sign(x[:, :1]) * mx.ones_like(x), weights.with_arrays([codes, *weights.arrays[1:]])


def strided_product() -> tuple:
    x, weights = product(BF16, 6, 70, 128, 4, 64)
    return x[::-2], weights.take(slice(1, None, 2))


def float32_stream() -> tuple:
    x, update, *norm = cases_dense.add_norm(F32, 35, 37)
    return x, update.astype(BF16), *norm


CASES = [
    # 11 groups, because scales are read 8 at a time.
    *(
        case(f"{name}-{bits}bit-g{group}", "linear", product, DTYPES[name], 7, 53, 11 * group, bits, group)
        for name in ("bf16", "f32")
        for bits in (2, 3, 4, 5, 6, 8)
        for group in (32, 64, 128)
    ),
    *(case(f"{name}-dense", "linear", product, dtype, 13, 35, 131, 0) for name, dtype in DTYPES.items()),
    *(case(f"{rows}-rows", "linear", product, F16, rows, 33, 64, 4, 32) for rows in (*range(1, 13), 97, 200)),
    *(case(f"largest-{bits}bit", "linear", largest_sums, bits) for bits in (4, 5, 6, 8)),
    *(
        case(f"{name}-fp4-g{group}", "linear", fp4_product, dtype, 11, group)
        for name, dtype in DTYPES.items()
        for group in (16, 32)
    ),
    *(
        case(f"largest-fp4-{word:x}", "linear", fp4_product, BF16, 6, 16, word)
        for word in (0x77777777, 2**32 - 1)
    ),
    case("nvfp4", "embed", cases_dense.embed, "bf16-nvfp4", 3, 96),
    case("one-weight", "linear", product, F32, 1, 1, 1, 0),
    case("strided", "linear", strided_product),
    *(
        case(f"{name}-{bits}bit", "precise_linear", product, DTYPES[name], 50, 53, 192, bits, 64)
        for name, bits in (("bf16", 8), ("f16", 4), ("bf16", 0), ("f32", 8))
    ),
    Case("cpu-float32-stream", "add_norm", float32_stream, ("cpu",), BF16),
    case("odd", "gated_linear", product, BF16, 5, 2 * 21, 192, 4, 64),
    case("odd-dense", "gated_linear", product, F32, 99, 2 * 3, 7, 0),
    case("odd-dense", "experts", cases_moe.experts, "f32-dense", 3, 45, 19),
    case("full-batches", "experts", cases_moe.experts, "f16-4bit-g32", 200, 288, 32, count=3, top_k=2),
    case("no-live-row", "experts", cases_moe.experts, "bf16-4bit", 2, live=0),
    case("odd", "embed", cases_dense.embed, "f16-dense", 3, 37),
    *(case(name, "add_norm", cases_dense.add_norm, dtype, 35, 37) for name, dtype in DTYPES.items()),
    case("odd", "delta_step", cases_recurrence.causal, ODD_MEMORY, F32, 3, 2),
    case("whole-block-kept", "delta_step", cases_recurrence.causal, ODD_MEMORY, F32, 32, 32, 32),
    *(case(f"{n}", "delta_chunk", cases_recurrence.causal, ODD_MEMORY, F32, n, 3) for n in (29, 30, 70)),
    case("odd", "delta_preview", cases_recurrence.preview, ODD_MEMORY, F32, 5, 4),
    case("odd", "split_heads", cases_attention.split_heads, ODD_HEADS, 3, 9, F32),
    case("odd", "split_context", cases_attention.split_context, ODD_HEADS, 3, 9, F16),
    *(case(f"odd-{n}", "attend", cases_attention.attend, ODD_HEADS, 5, n, F32) for n in (0, 62, 510, 1100)),
    case("window-skips-a-span", "attend", cases_attention.attend, WINDOWED, 8, 1120, F32),
    case("odd", "attend_chunk", cases_attention.attend_chunk, ODD_HEADS, 75, 60, F32),
]
