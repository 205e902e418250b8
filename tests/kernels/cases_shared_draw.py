"""Cases for the draw of several streams."""

import mlx.core as mx

from tests.kernels.case import Case
from tests.kernels.cases_sampling import FILTERS, VOCABULARY, logits_of, sampling


def draw_batch(kind: str, width: int, *streams: tuple[int, str]) -> Case:
    """Each stream has its rows and its setting."""

    def stream(index: int, rows: int, setting: str) -> tuple:
        seed = mx.array([index, 7], mx.uint32)
        settings = None if setting == "greedy" else sampling(FILTERS[setting])._replace(seed=seed)
        return logits_of(kind, rows, width), mx.array([1000 * index]), settings

    def build() -> tuple:
        return tuple(zip(*(stream(index, *each) for index, each in enumerate(streams)), strict=True))

    return Case(f"{len(streams)}-{kind}-{width}", "draw_batch", build, served_by=("metal",))


MIXED = ((3, "hot-top-5"), (1, "unfiltered"), (8, "greedy"), (9, "top-p"), (2, "all-three"))

CASES = [
    *(draw_batch(kind, 1301, *MIXED) for kind in ("flat", "tied", "masked")),
    draw_batch("flat", 1301, (4, "min-p")),
    draw_batch("peaked", VOCABULARY, (1, "greedy"), (2, "usual")),
]
