"""A back end: tuned kernels for some or all of the operations."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from .operands import MAX_STREAMS, Matrix

Operation = Callable[..., object]
"""Takes the positional arguments of its twin in `reference`. Returns None for a case that it does not serve."""


@dataclass(frozen=True)
class Backend:
    """A named set of tuned kernels."""

    name: str
    operations: Mapping[str, Operation]
    # Whether operations only add to MLX's graph. If not, they compute at once and cannot be compiled.
    lazy: bool = True
    max_streams: int = MAX_STREAMS  # in one call of a batched operation
    # In place of `mx.compile`, where they are not lazy: it repeats a function's calls without its Python.
    replay: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    # operation -> name -> another kernel for it, which serves wherever the autotuner finds it the fastest
    variants: Mapping[str, Mapping[str, Operation]] = field(default_factory=dict)
    # Rewrites matrices in place, into the layout that the products read fastest.
    interleave: Callable[[Iterable[Matrix]], None] | None = None
    # Does so again for one expert of such a bank, after it has been overwritten.
    interleave_expert: Callable[[Matrix, int], None] = lambda bank, index: None


def on_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


class BackendUnavailableError(Exception):
    """The back end cannot run on this machine. The message says why."""
