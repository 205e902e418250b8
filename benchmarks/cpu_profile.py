"""Where a token's time goes on the cpu kernels, and how near decoding comes to the memory's bandwidth.

python -m benchmarks.cpu_profile OUT/model
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from pathlib import Path
from unittest import mock

import numpy as np

from clover_serve.core import EngineOptions
from clover_serve.decoding.causal import first_token
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.engine import startup
from clover_serve.engine.startup.warmup import DummyDrafter, Warmup
from clover_serve.kernels import cpu
from clover_serve.kernels.cpu.build import load_library
from clover_serve.kernels.cpu.layout import wait_for_huge_pages
from clover_serve.model.layers import DeltaNet
from clover_serve.model.segment import run_alone
from clover_serve.model.target import Target
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.tensors import arrays_in

CYCLES, PROMPT = 32, 256


class TimedLibrary:
    """The C kernels, with the seconds that each has taken."""

    def __init__(self) -> None:
        self.spent = Counter[str]()

    def load(self, instruction_set: str) -> "TimedLibrary":
        self._library = load_library(instruction_set)
        return self

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self._library, name)

        def timed(*args: object) -> int:
            start = time.perf_counter()
            status = function(*args)
            self.spent[name] += time.perf_counter() - start
            return status

        timed.__name__ = name
        return timed


def read_bandwidth() -> float:
    """Bytes a second, with every core scanning its own part of 2 GB. The best of five."""
    parts = np.array_split(np.ones(2**29, dtype=np.int32), len(sched_getaffinity(0)))
    times = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return 2**31 / min(times)


def bytes_per_token(target: Target) -> float:
    """The weights that one row reads, and the recurrent state read and written."""

    def size(value: object) -> int:
        return sum(array.nbytes for array in arrays_in(value))

    total: float = size(target.head)
    for layer in target.layers:
        moe = layer.mlp
        total += size((layer.mixer, moe.router))
        total += size((moe.gate_up, moe.down)) * (moe.top_k + moe.shared) / (moe.experts + moe.shared)
        if isinstance(layer.mixer, DeltaNet):
            total += 2 * layer.mixer.empty_state(target.dtype).memory.nbytes
    return total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    options, bandwidth = EngineOptions(parser.parse_args().model, kernels="cpu"), read_bandwidth()
    library = TimedLibrary()
    with mock.patch.object(cpu, "load_library", library.load):
        kernels = startup.start_kernels(options)
    decoders, _ = startup.load(Checkpoint.open(options, kernels), options)
    wait_for_huge_pages()
    warmup, spent, kernels.replaying = Warmup(decoders), library.spent, True

    def report(title: str, work: object, units: int) -> float:
        spent.clear()
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        spent["outside C"] = seconds - spent.total()
        shares = ", ".join(f"{name} {part / seconds:.0%}" for name, part in spent.most_common(6))
        print(f"{title}: {seconds / units * 1000:.1f} ms ({shares})")
        return seconds / units

    seq = warmup.sequence(PROMPT)
    report("A prompt token", lambda: run_alone(first_token(seq, Drafter(), decoders.sampler.exact)), PROMPT)
    for drafter in (DummyDrafter(5, 5), Drafter()):  # their first cycles are recorded
        warmup.cycles(seq, drafter, 3)
    one = report("A plain cycle", lambda: warmup.cycles(seq, Drafter(), CYCLES), CYCLES)
    five = report("A cycle of 5 rows", lambda: warmup.cycles(seq, DummyDrafter(5, 5), CYCLES), CYCLES)
    moved = bytes_per_token(decoders.target)
    print(f"5 rows cost {five / one:.2f} times one.")
    rate = moved / one
    share = f"{rate / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s, {rate / bandwidth:.0%}"
    print(f"A token moves {moved / 1e9:.2f} GB: {share}.")


if __name__ == "__main__":
    main()
