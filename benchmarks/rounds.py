"""Cases that take turns, and the figures that their rounds give."""

import statistics
import time
from collections.abc import Callable, Sequence

Case = Callable[[], float]
"""It does the work once, and returns the seconds that it took."""


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    median = f"{statistics.median(values):.2f}"
    return f"{median} ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else median


def compare(title: str, cases: dict[str, Case], rounds: int, warm_ups: int = 1) -> None:
    """Print each case's time as a multiple of the first one's."""
    times = [[case() for case in cases.values()] for _ in range(warm_ups + rounds)][warm_ups:]
    print(f"\n{title}; {next(iter(cases))} takes {statistics.median(each[0] for each in times):.3f} s")
    for index, name in list(enumerate(cases))[1:]:
        print(f"  {name:34} {spread([each[index] / each[0] for each in times])}", flush=True)
