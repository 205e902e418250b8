"""Sampling, with no sort. `shaders/tokens.h` describes the slices that make that possible."""

import mlx.core as mx

from clover_serve.kernels.operands import SamplingArrays
from clover_serve.kernels.reference.sampling import Lookback
from .launch import Launcher, ceil_div

# As in tokens.h and shortlist.h.
THREADS = 256
SLICE = 128
SLICES_PER_GROUP = 8
MAX_SHORTLIST = 20

WIDTHS = range(8, 8 * THREADS * SLICE + 1)
"""The rows that are served: a threadgroup holds all of a row's peaks, 8 to a thread."""


def penalize(
    launch: Launcher,
    logits: mx.array,
    counts: mx.array,
    fed: mx.array | None,
    penalties: mx.array,
    bonus_ids: mx.array,
    bonuses: mx.array,
    lookback: Lookback | None = None,
) -> mx.array:
    rows, width = logits.shape
    per_thread = 4
    # An input that is absent or empty cannot be bound, so one that the kernel will not read stands in.
    return launch(
        "penalize",
        headers=["tokens"],
        inputs={
            "logits": logits,
            "counts": counts,
            "fed": counts if fed is None else fed,
            "penalties": penalties,
            "bonus_ids": bonus_ids if bonus_ids.size else counts,
            "bonuses": bonuses if bonus_ids.size else penalties,
            **(lookback or Lookback(counts, counts, counts))._asdict(),
        },
        outputs={"adjusted": (logits.shape, mx.float32)},
        template={
            "PER_THREAD": per_thread,
            "FED": int(fed is not None),
            "BONUSES": int(bonus_ids.size > 0),
            "LOOKBACK": int(fed is not None and lookback is not None),
        },
        groups=(ceil_div(width, per_thread * THREADS), rows, 1),
        threads=THREADS,
    )[0]


def draw(
    launch: Launcher, logits: mx.array, positions: mx.array, sampling: SamplingArrays | None
) -> mx.array | None:
    rows, width = logits.shape
    if sampling is None:
        best = shortlist(launch, logits, 1)
        return None if best is None else best[0].reshape(rows)
    if width not in WIDTHS or logits.dtype != mx.float32:
        return None

    groups, shape = slicing(logits)
    inputs = {"logits": logits, "positions": positions, "filters": sampling.filters, "seed": sampling.seed}
    summaries = {
        "peaks": (shape, mx.float32),
        "masses": (shape, mx.float32),
        "best_scores": (shape, mx.float32),
        "best_tokens": (shape, mx.int32),
    }
    found = launch(
        "draw_slices",
        headers=["tokens", "draw"],
        inputs=inputs,
        outputs=summaries,
        template={},
        groups=groups,
        threads=THREADS,
    )
    return launch(
        "draw",
        headers=["tokens", "draw"],
        inputs=inputs | dict(zip(summaries, found, strict=True)),
        outputs={"tokens": ((rows,), mx.int32)},
        template={},
        groups=(rows, 1, 1),
        threads=THREADS,
    )[0]


def shortlist(launch: Launcher, logits: mx.array, count: int) -> tuple[mx.array, mx.array] | None:
    rows, width = logits.shape
    if width not in WIDTHS or not 1 <= count <= min(MAX_SHORTLIST, width):
        return None
    groups, shape = slicing(logits)
    (peaks,) = launch(
        "slice_peaks",
        headers=["tokens"],
        inputs={"logits": logits},
        outputs={"peaks": (shape, mx.float32)},
        template={},
        groups=groups,
        threads=THREADS,
    )
    columns, chosen = launch(
        "shortlist",
        headers=["tokens", "shortlist"],
        inputs={"logits": logits, "peaks": peaks, "wanted": mx.array([count])},
        outputs={"columns": ((rows, count), mx.int32), "chosen": ((rows, count), mx.float32)},
        template={},
        groups=(rows, 1, 1),
        threads=THREADS,
    )
    return columns, chosen


def slicing(logits: mx.array) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """The grid that gives each slice a simdgroup, and the shape of a result with one value for each."""
    rows, width = logits.shape
    groups = ceil_div(width, SLICE * SLICES_PER_GROUP)
    return (groups, rows, 1), (rows, groups * SLICES_PER_GROUP)


OPERATIONS = (penalize, draw, shortlist)
