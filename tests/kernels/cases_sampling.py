"""Cases for penalties, draws and shortlists."""

from functools import partial

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import MAX_DECODE_TOKENS, SamplingArrays
from clover_serve.kernels.reference.sampling import Lookback
from tests.kernels.case import DTYPES, Case

VOCABULARY = 248_320
TRIMMED = 98_580  # a drafter's head: the ids below 98,304, and the special tokens

# Temperature, top-k, top-p, min-p.
FILTERS = {
    "usual": (0.6, 20, 0.95, 0),
    "unfiltered": (1.0, 0, 1, 0),
    "top-p": (1.0, 0, 0.9, 0),
    "narrow-top-p": (1.5, 0, 0.1, 0),
    "zero-top-p": (2.0, 0, 0, 0),
    "top-1": (2.0, 1, 1, 0),
    "hot-top-5": (9.0, 5, 1, 0),
    "top-k-then-top-p": (4.0, 30, 0.4, 0),
    "top-300": (5.0, 300, 0.8, 0),
    "top-k-past-the-end": (2.0, 10**6, 0.7, 0),
    "min-p": (2.0, 0, 1, 0.3),
    "all-three": (3.0, 50, 0.9, 0.5),
    "cold": (1e-4, 0, 0.95, 0),
}
KINDS = ("peaked", "flat", "tied", "equal", "masked")


def logits_of(kind: str, rows: int, width: int) -> mx.array:
    random = np.random.default_rng([rows, width])
    logits = random.normal(0, 2, (rows, width))
    if kind == "peaked":  # like a model's: a few likely tokens, most with low ids, and 16-bit precision
        for row in logits:
            row[(width * random.random(24) ** 4).astype(int)] = 24 - random.exponential(4, 24)
        return mx.array(logits).astype(mx.bfloat16).astype(mx.float32)
    if kind == "tied":
        logits = logits.round()
    elif kind == "equal":
        logits[:] = -3
    elif kind == "masked":  # a grammar leaves fewer tokens than most filters would keep
        logits[:] = -np.inf
        for row in logits:
            row[random.integers(width, size=4)] = random.normal(size=4)
    return mx.array(logits)


def sampling(filters: tuple) -> SamplingArrays:
    seed = mx.array([0x9E3779B9, 7], dtype=mx.uint32)
    return SamplingArrays(mx.array(filters, dtype=mx.float32), mx.array([0.4, 0.3, 1.3]), seed)


def draw(kind: str, rows: int, width: int, setting: str) -> Case:
    def build() -> tuple:
        settings = None if setting == "greedy" else sampling(FILTERS[setting])
        return logits_of(kind, rows, width), 1000 + mx.arange(rows), settings

    return Case(f"{setting}-{kind}-{rows}x{width}", "draw", build)


def shortlist(kind: str, rows: int, width: int, count: int, dtype: str = "f32") -> Case:
    def build() -> tuple:
        return logits_of(kind, rows, width).astype(DTYPES[dtype]), count

    return Case(f"{count}-{kind}-{rows}x{width}-{dtype}", "shortlist", build, dtype=mx.float32)


def logsumexp(kind: str, rows: int, width: int, dtype: str = "f32") -> Case:
    def build() -> tuple:
        return (logits_of(kind, rows, width).astype(DTYPES[dtype]),)

    return Case(f"{kind}-{rows}x{width}-{dtype}", "logsumexp", build, ("cpu",), mx.float32)


def penalize(rows: int, width: int, dtype: str, fed: bool = True, bonuses: int = 3) -> Case:
    build = partial(penalize_arguments, rows, width, DTYPES[dtype], fed, bonuses)
    name = f"{rows}x{width}-{dtype}-{'fed' if fed else 'unfed'}-{bonuses}-bonuses"
    return Case(name, "penalize", build, dtype=mx.float32)


def penalize_arguments(rows: int, width: int, dtype: mx.Dtype, fed: bool, bonuses: int) -> tuple:
    random = np.random.default_rng(rows)
    counts = mx.array(random.poisson(0.3, width), dtype=mx.int32)
    # Few different tokens, so that they repeat and meet the bonuses.
    favourites = np.array([width - 1, 0, 300, *range(10, 10 + bonuses)], dtype=np.int32)
    amounts = random.normal(0, 3, (rows, bonuses))
    amounts[1::2, 1:2] = -np.inf
    return (
        logits_of("flat", rows, width).astype(dtype),
        counts,
        mx.array(random.choice(favourites[:4], rows)) if fed else None,
        sampling(FILTERS["usual"]).penalties,
        mx.array(favourites[:bonuses]),
        mx.array(amounts),
    )


def penalize_looking_back(rows: int, width: int, words: int) -> Case:
    """Half of all runs are quotes, and the tokens that leave are also drafted."""

    def build() -> tuple:
        random = np.random.default_rng(width)
        lookback = Lookback(
            mx.array([-1, width - 2]),
            mx.array(random.choice([-1, 0, 300, 17, width - 1], MAX_DECODE_TOKENS), dtype=mx.int32),
            mx.array(random.integers(2**32, size=words, dtype=np.uint32)),
        )
        return *penalize_arguments(rows, width, mx.bfloat16, True, 3), lookback

    return Case(f"{rows}x{width}-lookback", "penalize", build, dtype=mx.float32)


CASES = [
    *(penalize_looking_back(rows, 1301, 64) for rows in (1, 2, 8, 32)),
    penalize_looking_back(3, VOCABULARY, 2**18),
    *(penalize(8, 512, dtype) for dtype in DTYPES),
    *(penalize(rows, 1301, "bf16") for rows in (1, 2, 3, 7, 32)),
    penalize(4, 512, "f32", fed=False, bonuses=9),
    penalize(4, 512, "f32", bonuses=0),
    *(penalize(rows, VOCABULARY, "bf16") for rows in (1, 8)),
    *(draw(kind, 8, 512, setting) for kind in KINDS for setting in ("greedy", "usual", "top-p")),
    *(draw(kind, 8, 5001, setting) for kind in ("flat", "tied") for setting in FILTERS),
    *(draw("masked", 8, 5001, setting) for setting in ("unfiltered", "hot-top-5", "top-300", "min-p")),
    *(draw("peaked", rows, 5001, "usual") for rows in (*range(1, 9), 16, 32)),
    *(
        draw("peaked", 2, VOCABULARY, setting)
        for setting in ("greedy", "top-p", "top-k-then-top-p", "top-300")
    ),
    *(draw("peaked", rows, VOCABULARY, "usual") for rows in (1, 8)),
    *(draw("flat", 1, VOCABULARY, setting) for setting in ("narrow-top-p", "hot-top-5")),
    *(shortlist("flat", 7, 512, 16, dtype) for dtype in DTYPES),
    *(shortlist(kind, 2, 5001, count) for kind in KINDS for count in (1, 20)),
    shortlist("tied", 1, 20, 20),
    *(logsumexp(kind, 3, width) for kind in KINDS for width in (21, 5001)),
    logsumexp("peaked", 2, VOCABULARY, "bf16"),
    *(shortlist("peaked", rows, TRIMMED, 16, "bf16") for rows in (1, 7)),
    *(shortlist(kind, 1, VOCABULARY, 20, "bf16") for kind in ("flat", "equal")),
]
