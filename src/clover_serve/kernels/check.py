"""The start-up check: each tuned kernel is compared with `reference`, and disabled if it differs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from . import reference
from .backend import Operation, on_gpu
from .buckets import PIECEWISE
from .check_calls import normal
from .dispatch import Kernels
from .operands import Recurrent
from .packed import GROUP, as_matrix, packed_bits

log = logging.getLogger(__name__)

TOLERANCE = {4: 2e-4, 2: 2e-2}
"""By the activations' size in bytes: the largest RMS error, as a share of the expected values' RMS."""

OUTLIER = 2.0
"""No single error may exceed this many tolerances of the largest expected value."""

FLIPPED_SHARE = 0.1
"""The most packed codes that may round the other way. Ties cause a few; rounding down would cause half."""

PIECEWISE_KEYS = 4352
"""Enough for MLX to split them among threadgroups."""

SAMPLED_COLUMNS = 512
"""MLX's CPU products take seconds on a whole matrix, so there a product is checked on this many outputs."""


def disagreement(actual: Any, expected: Any, dtype: mx.Dtype) -> str | None:
    """How an operation's result differs from the expected one, if by more than `dtype` activations explain."""
    if isinstance(expected, tuple | list):
        if not isinstance(actual, tuple | list) or len(actual) != len(expected):
            return f"not {len(expected)} results"
        found = (disagreement(a, e, dtype) for a, e in zip(actual, expected, strict=True))
        return next((f"result {index}: {why}" for index, why in enumerate(found) if why), None)
    if actual.shape != expected.shape:
        return f"shape {actual.shape}, expected {expected.shape}"
    if packed_bits(expected) and packed_bits(actual):
        return packed_disagreement(actual, expected)
    if not mx.issubdtype(expected.dtype, mx.floating):
        same = actual.dtype == expected.dtype and mx.array_equal(actual, expected)
        return None if same else "integers differ"

    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    infinite = mx.isinf(expected)
    if not mx.where(infinite, actual == expected, mx.isfinite(actual) & mx.isfinite(expected)).all():
        return "values that are not finite"
    error, expected = mx.where(infinite, 0.0, actual - expected), mx.where(infinite, 0.0, expected)
    tolerance = TOLERANCE[dtype.size]
    if (size := float(mx.linalg.norm(error))) > tolerance * (scale := float(mx.linalg.norm(expected))):
        return f"an error of {size:.3g} in values of norm {scale:.3g}"
    if (size := float(mx.abs(error).max())) > OUTLIER * tolerance * (scale := float(mx.abs(expected).max())):
        return f"an error of {size:.3g} in values up to {scale:.3g}"
    return None


def packed_disagreement(actual: mx.array, expected: mx.array) -> str | None:
    """A last bit can move a code by a step, or a grid to the next bfloat16, which rounds its group afresh."""
    ours, theirs = as_matrix(actual), as_matrix(expected)
    (_, scales, biases), (_, steps, their_biases) = ours.arrays, theirs.arrays
    if not mx.allclose(scales, steps, rtol=2**-5):
        return "the scales of packed rows differ"
    error = mx.abs(ours.dense(mx.float32) - theirs.dense(mx.float32)).reshape(*steps.shape, GROUP)
    if not (error.max(axis=-1) <= 1.01 * mx.maximum(scales, steps)).all():
        return "packed numbers differ by more than a step"
    same_grid = (scales == steps) & (biases == their_biases)
    if (share := float(((error > 0) & same_grid[..., None]).mean())) > FLIPPED_SHARE:
        return f"{share:.0%} of the packed codes differ"
    return None


@dataclass(frozen=True)
class Call:
    """One shape of call that a tuned kernel got right."""

    name: str
    args: tuple[Any, ...]

    @property
    def rows(self) -> int:
        first = self.args[0]
        return int(first.shape[1 if first.ndim == 3 else 0])

    def seconds(self, operation: Operation, repeats: int) -> float:
        """The best time of the call on its own, hand-over to the device included."""
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            mx.eval(operation(*self.args))
            times.append(time.perf_counter() - start)
        return min(times)


@contextmanager
def checking(kernels: Kernels, dtype: mx.Dtype) -> Iterator[list[Call]]:
    """Within this, each shape's first call also runs on `reference`, and a kernel or variant that fails is disabled.

    Metal reports a compile error only when a result is evaluated, so each checked call is evaluated here.
    Yields the calls that passed.
    """
    passed: list[Call] = []
    seen: set[object] = set()

    def checked(name: str, tuned: Operation, *args: Any) -> object:
        if (shape := (name, signature(args))) in seen:
            return tuned(*args)
        seen.add(shape)
        mx.eval([arg for arg in args if isinstance(arg, mx.array | tuple)])
        result, fault = run_checked(name, tuned, args, dtype)
        if fault:
            log.warning(
                "The %s kernel %s failed its check (%s); using stock MLX.", kernels.backend.name, name, fault
            )
            kernels.disable(name, f"failed its check: {fault}")
        elif result is not None:
            passed.append(Call(name, args))
        for variant, kernel in list(kernels.variants.get(name, {}).items()):
            if fault := run_checked(name, kernel, args, dtype)[1]:
                reject_variant(kernels, name, variant, fault)
        return result

    originals = dict(kernels.tuned)
    kernels.tuned.update({name: partial(checked, name, tuned) for name, tuned in originals.items()})
    try:
        yield passed
    finally:
        kernels.tuned.update({name: originals[name] for name in kernels.tuned})


def reject_variant(kernels: Kernels, name: str, variant: str, fault: str) -> None:
    log.warning("The %s variant of %s failed its check (%s), and is not used.", variant, name, fault)
    kernels.disable_variant(name, variant, f"failed its check: {fault}")


def check_piecewise(kernels: Kernels, heads: int, kv_heads: int, dim: int, dtype: mx.Dtype) -> None:
    """A piecewise verify calls `attend_chunk` in place of `attend`. MLX has other kernels for so few rows."""

    def sliced(
        queries: mx.array, _: mx.array, cache: mx.array, length: mx.array, gates: mx.array, *__: Any
    ) -> object:
        return kernels.attend_chunk(queries, cache, int(length), gates)

    cache, length = normal(0, 1, 2, kv_heads, PIECEWISE_KEYS, dim).astype(dtype), PIECEWISE_KEYS - 101
    for rows in range(2, 9) if on_gpu() else (5,):
        queries, gates = (
            3 * normal(1, heads, rows, dim).astype(dtype),
            normal(2, rows, 2 * (heads + kv_heads) * dim).astype(dtype),
        )
        # A key that row 0 must not see.
        cache[0, 0, :, length + rows - 1] = queries[:: heads // kv_heads, 0] / 3
        fresh = mx.contiguous(cache[:, :, :, length : length + rows])
        args = queries, fresh, cache, mx.array([length]), gates, 0, True, None
        if fault := run_checked("attend", sliced, args, dtype)[1]:
            reject_variant(kernels, "attend", PIECEWISE, fault)
            return


def run_checked(
    name: str, kernel: Operation, args: tuple[Any, ...], dtype: mx.Dtype
) -> tuple[object, str | None]:
    """The kernel's result, or else its fault. It has neither if it declines the call."""
    try:
        result = kernel(*args)
        mx.eval(result)
        if result is None:
            return None, None
        # At 16 bits the reference rounds more than a fused kernel does, so float32 has the last word.
        fault = disagreement(*comparable(name, args, result), dtype) and disagreement(
            *comparable(name, tuple(map(widened, args)), result), dtype
        )
    except Exception as error:  # whatever went wrong, the remedy is the same
        fault = brief(error)
    if not on_gpu():
        mx.clear_cache()  # no later call has the reference's sizes, so its buffers would only raise the peak
    return None if fault else result, fault


def brief(error: Exception) -> str:
    """An error on one line. A compiler's can run to pages of warnings, so its first line and its errors are kept."""
    first, *rest = str(error).splitlines() or [type(error).__name__]
    lines = [first[:200], *([line for line in rest if "error" in line] or rest)]
    return " ".join(" ".join(lines).split())[:600]


def widened(value: Any) -> Any:
    if isinstance(value, Recurrent):
        return Recurrent(*map(widened, value))
    if type(value) is tuple:  # of a batched operation's states
        return tuple(map(widened, value))
    narrow = isinstance(value, mx.array) and value.dtype in (mx.bfloat16, mx.float16)
    return value.astype(mx.float32) if narrow else value


def comparable(name: str, args: tuple[Any, ...], result: Any) -> tuple[Any, Any]:
    """A tuned result, or a sample of it, and what `reference` gives for the same."""
    plain: Callable[..., Any] = getattr(reference, name)
    on_cpu = not on_gpu()
    if on_cpu and name in ("linear", "gated_linear", "precise_linear"):
        x, matrix = args
        width = result.shape[1]
        columns = mx.arange(width - 1, -1, -max(width // SAMPLED_COLUMNS, 1))
        rows = mx.concatenate([columns, columns + width]) if name == "gated_linear" else columns
        return result[:, columns], plain(x, matrix.take(rows))
    if on_cpu and name == "experts":
        x, ids, weights, *banks = args
        ends = mx.array(sorted({0, x.shape[0] - 1}))
        return result[ends], plain(x[ends], ids[ends], weights[ends], *banks)
    return result, plain(*args)


def signature(value: Any, without: str = "") -> object:
    """All that can select another variant of a kernel: shapes, types and plain values, but for the field `without`."""
    if isinstance(value, mx.array):
        return value.shape, str(value.dtype)
    if is_dataclass(value):
        return tuple(
            signature(getattr(value, each.name), without) for each in fields(value) if each.name != without
        )
    if isinstance(value, tuple):
        return tuple(signature(item, without) for item in value)
    return value
