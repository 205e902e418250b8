"""Sampling, with no sort. `shaders/tokens.h` describes the slices that make that possible."""

from itertools import accumulate

import mlx.core as mx

from clover_serve.kernels.operands import MAX_STREAMS, SamplingArrays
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
    if sampling is None:
        best = shortlist(launch, logits, 1)
        return None if best is None else best[0].reshape(logits.shape[0])
    return draw_streams(launch, [(logits, positions, sampling.filters, sampling.seed)], anchored=False)


def draw_batch(
    launch: Launcher,
    logits: tuple[mx.array, ...],
    anchors: tuple[mx.array, ...],
    samplings: tuple[SamplingArrays | None, ...],
) -> mx.array | None:
    """With no noise and no filter, the kernels give a greedy stream its argmax."""
    greedy = mx.array([0.0, 0.0, 1.0, 0.0]), mx.array([0, 0], mx.uint32)
    streams: list[tuple[mx.array, ...]] = [
        (own, anchor, *((sampling.filters, sampling.seed) if sampling else greedy))
        for own, anchor, sampling in zip(logits, anchors, samplings, strict=True)
    ]
    return draw_streams(launch, streams, anchored=True) if len(streams) <= MAX_STREAMS else None


def draw_streams(launch: Launcher, streams: list[tuple[mx.array, ...]], anchored: bool) -> mx.array | None:
    """Each stream has its logits, positions, filters and seed. If `anchored`, its rows follow its one position."""
    offsets = [0, *accumulate([stream[0].shape[0] for stream in streams])]
    rows, width = offsets[-1], streams[0][0].shape[1]
    if width not in WIDTHS or streams[0][0].dtype != mx.float32:
        return None

    # The first stream stands in for absent ones, so that one variant of the kernels serves any company.
    bound = MAX_STREAMS if anchored else 1
    inputs = {"offsets": mx.array(offsets)} | {
        f"{name}{index}": array
        for index, stream in enumerate(streams + streams[:1] * (bound - len(streams)))
        for name, array in zip(("logits", "positions", "filters", "seed"), stream, strict=True)
    }
    groups, shape = slicing(rows, width)
    summaries = {
        "peaks": (shape, mx.float32),
        "masses": (shape, mx.float32),
        "best_scores": (shape, mx.float32),
        "best_tokens": (shape, mx.int32),
    }
    found = launch(
        "draw_slices",
        headers=["tokens", "draw", "streams"],
        inputs=inputs,
        outputs=summaries,
        template={"ANCHORED": int(anchored)},
        groups=groups,
        threads=THREADS,
        streams=bound,
    )
    return launch(
        "draw",
        headers=["tokens", "draw", "streams"],
        inputs=inputs | dict(zip(summaries, found, strict=True)),
        outputs={"tokens": ((rows,), mx.int32)},
        template={"ANCHORED": int(anchored)},
        groups=(rows, 1, 1),
        threads=THREADS,
        streams=bound,
    )[0]


def shortlist(launch: Launcher, logits: mx.array, count: int) -> tuple[mx.array, mx.array] | None:
    rows, width = logits.shape
    if width not in WIDTHS or not 1 <= count <= min(MAX_SHORTLIST, width):
        return None
    groups, shape = slicing(rows, width)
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


def slicing(rows: int, width: int) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """The grid that gives each slice a simdgroup, and the shape of a result with one value for each."""
    groups = ceil_div(width, SLICE * SLICES_PER_GROUP)
    return (groups, rows, 1), (rows, groups * SLICES_PER_GROUP)


OPERATIONS = (penalize, draw, draw_batch, shortlist)
