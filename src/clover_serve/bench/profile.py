"""A profile: each operation's share of a whole cycle, at a short and a long context, and of a prompt's chunk."""

import time
import timeit
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx

from clover_serve.decoding.causal import first_token
from clover_serve.decoding.decoders import Decoders
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, reference
from clover_serve.kernels.backend import Operation, on_gpu
from clover_serve.kernels.buckets import SHORT_CONTEXT
from clover_serve.model.segment import run_alone

VERIFY_ROWS = 5
"""A typical verify."""

LONG_CONTEXT = 32768
GPU_PROMPT, CPU_PROMPT = 2048, 64
REST = "the rest"
"""The host, the gaps between launches, and the small stock operations, such as writes to the KV cache."""


@dataclass(frozen=True)
class Profile:
    """The seconds of one piece of work, and of each operation in it."""

    title: str
    seconds: float
    operations: dict[str, float]

    @property
    def shares(self) -> dict[str, float]:
        """They add up to 1. Timed apart, the operations may come to more than the whole."""
        parts = sum(self.operations.values())
        whole = max(self.seconds, parts)
        return {name: part / whole for name, part in (self.operations | {REST: whole - parts}).items()}


def profiles(decoders: Decoders) -> list[Profile]:
    """The model must have a DFlash drafter."""
    warmup = Warmup(decoders)
    contexts = [context for context in (SHORT_CONTEXT, LONG_CONTEXT) if context <= decoders.context]
    return [*(profile_cycle(warmup, context) for context in contexts), profile_prefill(warmup)]


def profile_cycle(warmup: Warmup, context: int) -> Profile:
    kernels, seq = warmup.kernels, warmup.filling(context)
    drafter = warmup.decoders.drafter("dflash", seq, VERIFY_ROWS)
    title, cycle = f"cycle at {context // 1024}K", partial(warmup.cycles, seq, drafter, 1)
    warmup.skip_prefill(seq, drafter)
    if not kernels.backend.lazy:
        cycle()
        return one_by_one(title, kernels, cycle)
    seconds = warmup.seconds(seq, drafter)
    return replace(by_operation(title, kernels, cycle), seconds=seconds)


def profile_prefill(warmup: Warmup) -> Profile:
    decoders = warmup.decoders
    rows = min(GPU_PROMPT if on_gpu() else CPU_PROMPT, decoders.prefill_limits.tokens)

    def prefill() -> None:
        seq = warmup.sequence(rows)
        run_alone(first_token(seq, decoders.drafter("dflash", seq, VERIFY_ROWS), decoders.sampler.exact))

    if on_gpu():
        prefill()  # it compiles the kernels
    return one_by_one(f"prefill of {rows:,}", warmup.kernels, prefill)


def one_by_one(title: str, kernels: Kernels, work: Callable[[], object]) -> Profile:
    """Waits for each call. That suits a CPU, and calls that are long beside a wait."""
    spent: dict[str, float] = defaultdict(float)

    def timed(name: str, operation: Operation, *args: Any) -> object:
        mx.eval([arg for arg in args if isinstance(arg, mx.array | tuple)])
        start = time.perf_counter()
        mx.eval(result := operation(*args))
        spent[name] += time.perf_counter() - start
        return result

    with intercepting(kernels, timed):
        start = time.perf_counter()
        work()
        return Profile(title, time.perf_counter() - start, dict(spent))


def by_operation(title: str, kernels: Kernels, work: Callable[[], object]) -> Profile:
    """Runs each operation's calls again, together, since a wait for a GPU is far longer than most of its calls."""
    calls: dict[str, list[Callable[[], object]]] = defaultdict(list)

    def recorded(name: str, operation: Operation, *args: Any) -> object:
        calls[name].append(partial(operation, *args))
        return operation(*args)

    def seconds(together: list[Callable[[], object]]) -> float:
        graphs = [[call() for call in together] for _ in range(3)]
        return min(timeit.repeat(lambda: mx.eval(graphs.pop()), number=1, repeat=len(graphs)))

    with intercepting(kernels, recorded):
        work()
    wait = seconds([lambda: -mx.array(1.0)])
    spent = {name: max(seconds(together) - wait, 0.0) for name, together in calls.items()}
    return Profile(title, sum(spent.values()), spent)


@contextmanager
def intercepting(kernels: Kernels, wrapper: Callable[..., object]) -> Iterator[None]:
    """Within this, nothing is compiled, and `wrapper` gets each call with its operation's name and function."""
    operations = {name: getattr(kernels, name) for name in reference.__all__}
    before = kernels.compiling, kernels.replaying
    vars(kernels).update({name: partial(wrapper, name, each) for name, each in operations.items()})
    kernels.compiling = kernels.replaying = False
    try:
        yield
    finally:
        vars(kernels).update(operations)
        kernels.compiling, kernels.replaying = before


def table(columns: list[Profile]) -> Iterator[str]:
    """The dearest operation first."""
    shares, totals = [column.shares for column in columns], Counter[str]()
    for column in shares:
        totals.update(column)

    def line(label: str, cells: list[str]) -> str:
        return f"{label:15}" + "".join(f"{cell:>18}" for cell in cells)

    yield line("share of", [column.title for column in columns])
    for name, _ in sorted(totals.most_common(), key=lambda pair: pair[0] == REST):
        yield line(f"  {name}", [f"{column[name]:.1%}" if name in column else "-" for column in shares])
    yield line("  the whole, ms", [f"{column.seconds * 1e3:,.1f}" for column in columns])
