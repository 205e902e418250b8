"""The operations that a model calls, each bound to a tuned kernel or to `reference`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from . import reference
from .backend import Backend
from .buckets import STOCK, TUNED, Bucket

P = ParamSpec("P")
R = TypeVar("R")

REFERENCE = Backend("reference", {})


class Kernels:
    """A model's operations on one back end. Call them with positional arguments; `reference` documents each."""

    def __init__(self, backend: Backend = REFERENCE) -> None:
        self.backend = backend
        self.tuned = dict(backend.operations)
        self.variants = {name: dict(variants) for name, variants in backend.variants.items()}
        self.choices: dict[str, dict[Bucket, str]] = {}  # by operation: the variants that the autotuner chose
        self.disabled: dict[str, str] = {}  # operation -> why its tuned kernel is not in use
        self.compiling = False
        self.replaying = False  # never together with `compiling`
        self.pipelined = False  # whether to queue work and read its results later
        self.traces = 0  # how often a compiled function has met new shapes
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

        self.embed = self._bind(reference.embed)
        self.linear = self._bind(reference.linear)
        self.gated_linear = self._bind(reference.gated_linear)
        self.precise_linear = self._bind(reference.precise_linear)
        self.router_linear = self._bind(reference.router_linear)
        self.add_norm = self._bind(reference.add_norm)
        self.delta_step = self._bind(reference.delta_step)
        self.delta_batch = self._bind(reference.delta_batch)
        self.delta_chunk = self._bind(reference.delta_chunk)
        self.delta_preview = self._bind(reference.delta_preview)
        self.split_heads = self._bind(reference.split_heads)
        self.split_batch = self._bind(reference.split_batch)
        self.split_context = self._bind(reference.split_context)
        self.pack_heads = self._bind(reference.pack_heads)
        self.attend = self._bind(reference.attend)
        self.attend_batch = self._bind(reference.attend_batch)
        self.attend_shared = self._bind(reference.attend_shared)
        self.attend_chunk = self._bind(reference.attend_chunk)
        self.route = self._bind(reference.route)
        self.experts = self._bind(reference.experts)
        self.conv_in = self._bind(reference.conv_in)
        self.conv_out_norm = self._bind(reference.conv_out_norm)
        self.select_chain = self._bind(reference.select_chain)
        self.penalize = self._bind(reference.penalize)
        self.draw = self._bind(reference.draw)
        self.draw_batch = self._bind(reference.draw_batch)
        self.logsumexp = self._bind(reference.logsumexp)
        self.shortlist = self._bind(reference.shortlist)

    @property
    def precise(self) -> bool:
        """Whether the target's residual stream and routers are float32. That makes up for rounding in the products."""
        return "precise_linear" in self.backend.operations

    def disable(self, name: str, reason: str) -> None:
        """From now on, run the operation on `reference`."""
        self.variants.pop(name, None)
        if self.tuned.pop(name, None) is not None:
            self.disabled[name] = reason
            self.forget_traces()

    def disable_variant(self, name: str, variant: str, reason: str) -> None:
        self.variants.get(name, {}).pop(variant, None)
        self.disabled[f"{name} ({variant})"] = reason

    def is_disabled(self, name: str, variant: str) -> bool:
        return f"{name} ({variant})" in self.disabled

    def chosen(self, bucket: Bucket) -> str:
        return self.choices.get(bucket.operation, {}).get(bucket, TUNED)

    def choose(self, bucket: Bucket, variant: str) -> None:
        """Traces that have been made keep the variant that they were made with."""
        self.choices.setdefault(bucket.operation, {})[bucket] = variant

    @contextmanager
    def trying(self, bucket: Bucket, variant: str) -> Iterator[None]:
        """Within this, the bucket runs on that variant. The traces in use are set aside, and not lost."""
        chosen, compiled = self.chosen(bucket), self._compiled
        if variant != chosen:
            self._compiled = {}
        self.choose(bucket, variant)
        try:
            yield
        finally:
            self.choose(bucket, chosen)
            self._compiled = compiled

    def compiled(self, function: Callable[P, R]) -> Callable[P, R]:
        """While `compiling`, the function traced once per shape, so that a call runs none of its Python.

        It must be long-lived and pure, and take only arrays, plain values, and tuples or lists of those.
        """
        if not self.compiling:
            return function
        if function not in self._compiled:

            def traced(*args: P.args, **kwargs: P.kwargs) -> R:
                self.traces += 1
                return function(*args, **kwargs)

            self._compiled[function] = mx.compile(traced)
        return self._compiled[function]

    def replayed(self, function: Callable[P, R]) -> Callable[P, R]:
        """The same while `replaying`, on a back end that computes at once. The function may not call attention."""
        if not (self.replaying and self.backend.replay):
            return function
        if function not in self._compiled:
            self._compiled[function] = self.backend.replay(function)
        return self._compiled[function]

    def forget_traces(self) -> None:
        """A trace holds the kernels that were in use when it was made."""
        self._compiled.clear()

    def _bind(self, plain: Callable[P, R]) -> Callable[P, R]:
        name = plain.__name__

        def operation(*args: P.args, **kwargs: P.kwargs) -> R:
            tuned = self.tuned.get(name)
            result: Any = None
            if name in self.choices:
                variant = self.chosen(Bucket.of_call(name, args))
                if variant == STOCK:
                    tuned = None
                elif other := self.variants.get(name, {}).get(variant):
                    result = other(*args, **kwargs)
            if result is None and tuned is not None:
                result = tuned(*args, **kwargs)
            served: R = plain(*args, **kwargs) if result is None else result
            return served

        return operation
