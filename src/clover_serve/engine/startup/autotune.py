"""The autotuner: once per machine it times the variants of each kernel, stock MLX among them, and keeps the fastest.

The first start times the short contexts. The long ones, and whatever that start had no time for, are timed while
the engine is idle.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator

from clover_serve.core import EngineStats
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.decoding.speculative.policy import ADAPTIVE_ROWS, WIDE_ROWS
from clover_serve.engine.device import device_name, drain
from clover_serve.engine.memory import MemoryPlan
from clover_serve.kernels.buckets import CHUNK_ROWS, PIECEWISE, SHORT_CONTEXT, STOCK, TUNED, Bucket
from clover_serve.kernels.check import brief
from clover_serve.model.layers import Mlp
from .kernel_times import load_times, machine_key, save_times
from .warmup import DummyDrafter, Warmup

log = logging.getLogger(__name__)

START_SECONDS = 12.0
"""No timing begins later than this in a first start."""

IDLE_SECONDS = 3.0
"""Timing goes on after this long without a request. One that arrives meanwhile waits for one timing at most."""

MARGIN = 0.97
"""Another variant must beat the tuned kernel by more than timing noise."""

TIMED_ROWS = (ADAPTIVE_ROWS, 4, 1, WIDE_ROWS)
"""The commonest first."""

LONGEST_MASKED = 32768
"""The stock `attend` holds a whole cache's scores. Beyond this, stock MLX is entered only as PIECEWISE."""


class Autotuner:
    """The choice of a variant for each bucket, from saved times or new ones."""

    def __init__(self, warmup: Warmup) -> None:
        self.warmup, self.decoders, self.kernels = warmup, warmup.decoders, warmup.kernels
        self.key = machine_key(device_name(), self.decoders.target)
        self.times = load_times().get(self.key, {})
        for name in list(self.kernels.tuned):
            if name in self.times and fastest(self.times[name]) == STOCK:
                self.kernels.disable(name, "stock MLX is faster on this machine")
        self.untimed: list[Bucket] = []
        for bucket in self._buckets():
            if str(bucket) in self.times:
                self._choose(bucket)
            elif len(self._variants(bucket)) > 1:
                self.untimed.append(bucket)
        self._fits: Callable[[int], bool] = lambda tokens: True
        self._steps = self._timings()
        self._idle_from = time.monotonic()

    def time_short_contexts(self) -> None:
        log.info("Timing the kernels against stock MLX. This happens once: later starts reuse the times.")
        deadline = time.monotonic() + START_SECONDS
        while self.untimed and self.untimed[0].context == SHORT_CONTEXT and time.monotonic() < deadline:
            next(self._steps)
        self.kernels.forget_traces()

    @property
    def delay(self) -> float | None:
        """The seconds until an idle engine should call `work`. None if nothing is left to time."""
        return max(self._idle_from + IDLE_SECONDS - time.monotonic(), 0.0) if self.untimed else None

    def work(self, plan: MemoryPlan, stats: EngineStats, idle: bool) -> None:
        """One timing, if it is due. It takes only the memory that the prefix cache leaves."""
        if not idle:
            self._idle_from = time.monotonic()
        elif self.delay == 0:
            spare = plan.sequences - stats.live_bytes - stats.cached_bytes
            self._fits = lambda tokens: plan.footprint.alone(min(tokens, plan.context)) <= spare
            next(self._steps)

    def _buckets(self) -> Iterator[Bucket]:
        """Those that this model's requests meet, in the order in which to time them."""
        decoders, mlp = self.decoders, self.decoders.target.layers[0].mlp
        dense = isinstance(mlp, Mlp) or mlp.apart is not None
        dense_router = not isinstance(mlp, Mlp) and not mlp.router[0].bits
        for rows in TIMED_ROWS:
            block = rows == ADAPTIVE_ROWS
            used = {
                "experts": not isinstance(mlp, Mlp),
                "router_linear": dense_router and 1 < rows <= ADAPTIVE_ROWS,
                "delta_step": True,
                "attend": True,
                "gated_linear": dense or (block and "dflash" in decoders.widths),
                "delta_preview": block and "spec" in decoders.widths,
            }
            yield from (Bucket.of(name, rows) for name in used if used[name] and name not in self.times)
        context = SHORT_CONTEXT
        while context <= decoders.context:
            if context > SHORT_CONTEXT:
                yield from (Bucket.of("attend", rows, context) for rows in TIMED_ROWS)
            yield Bucket.of("attend_chunk", CHUNK_ROWS, context)
            context *= 2

    def _variants(self, bucket: Bucket) -> list[str]:
        """A disabled kernel is stock MLX already. The tuned `attend_chunk` is stock attention too."""
        name, rows, context = bucket
        variants = [TUNED, *self.kernels.variants.get(name, ())]
        if name in self.kernels.tuned and name != "attend_chunk" and context <= LONGEST_MASKED:
            variants.append(STOCK)
        fusable = name == "attend" and 1 < rows <= ADAPTIVE_ROWS and not self.decoders.target.kv_bits
        if fusable and context > SHORT_CONTEXT and not self.kernels.is_disabled(name, PIECEWISE):
            variants.append(PIECEWISE)
        return variants

    def _choose(self, bucket: Bucket) -> str:
        """A variant that was timed once may have failed its check since."""
        variants, times = self._variants(bucket), self.times[str(bucket)]
        variant = fastest({name: seconds for name, seconds in times.items() if name in variants})
        self.kernels.choose(bucket, variant)
        return variant

    def _timings(self) -> Iterator[None]:
        """Each step is one timing, and holds no memory afterwards, so that requests may come between them."""
        while self.untimed:
            bucket, times = self.untimed[0], dict[str, float]()
            for variant in (*self._variants(bucket), TUNED):  # twice, since a GPU speeds up as it warms
                if not self._fits(bucket.context):
                    break  # it is left for a later start, whose prefix cache is empty
                times[variant] = min(self._seconds(bucket, variant), times.get(variant, math.inf))
                yield
            else:
                self._keep(bucket, {name: seconds for name, seconds in times.items() if seconds < math.inf})
            del self.untimed[0]
            yield

    def _keep(self, bucket: Bucket, times: dict[str, float]) -> None:
        if TUNED in times:
            self.times[str(bucket)] = times
            save_times(self.key, self.times)
            variant = self._choose(bucket)
            log.debug("For %s, the %s variant is the fastest.", bucket, variant)

    def _seconds(self, bucket: Bucket, variant: str) -> float:
        """Infinite if the variant fails."""
        try:
            with self.kernels.trying(bucket, variant):
                if bucket.operation == "attend_chunk":
                    return self.warmup.prefill_attention_seconds(bucket.context)
                return self._cycle_seconds(bucket)
        except Exception as error:
            log.warning("Could not time the %s variant for %s (%s).", variant, bucket, brief(error))
            drain()
            return math.inf

    def _cycle_seconds(self, bucket: Bucket) -> float:
        """Whole cycles. Alone, with its weights cached, a kernel misleads."""
        decoders, name, rows = self.decoders, bucket.operation, min(bucket.rows, WIDE_ROWS)
        seq = self.warmup.filling(bucket.context)
        source = "spec" if name == "delta_preview" else next(iter(decoders.selectors), None)
        drafter: Drafter = DummyDrafter(rows, rows)  # its tokens differ, as the experts' time depends on that
        if (
            source
            and name not in ("experts", "router_linear", "delta_step")
            and 1 < rows <= decoders.adaptive_rows(source)
        ):
            drafter = decoders.drafter(source, seq, rows)
        self.warmup.skip_prefill(seq, drafter)
        return self.warmup.seconds(seq, drafter)


def fastest(times: dict[str, float]) -> str:
    return min(times, key=lambda variant: times[variant] * (MARGIN if variant == TUNED else 1))


def autotune_kernels(warmup: Warmup) -> Autotuner:
    """Apply the saved times. Only a machine that has none is kept waiting for new ones."""
    autotuner = Autotuner(warmup)
    if autotuner.untimed and not autotuner.times:
        autotuner.time_short_contexts()
    return autotuner
