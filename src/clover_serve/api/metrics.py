"""What Prometheus is told: totals over the finished generations, and the engine's state at the scrape."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clover_serve.core import EngineStats
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.record import RequestRecord
from clover_serve.util.machine import memory_use

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOTALS: dict[str, tuple[str, Callable[[RequestRecord], float]]] = {
    "prompt_tokens": ("Tokens in prompts, the cached ones included.", lambda r: r.prompt_tokens),
    "cached_tokens": ("Prompt tokens that came from the cache.", lambda r: r.prompt_work.cached),
    "prefill_tokens": ("Prompt tokens that were computed.", lambda r: r.prompt_work.computed),
    "prefill_seconds": ("Time spent on prompts.", lambda r: r.prompt_work.seconds),
    "reply_tokens": ("Tokens generated.", lambda r: r.reply_tokens),
    "decode_tokens": (
        "Tokens that cycles chose. A reply's first comes with its prompt, except in diffusion.",
        lambda r: r.timings.decoded_n,
    ),
    "decode_seconds": (
        "Time spent generating, summed over requests.",
        lambda r: r.timings.predicted_ms / 1000,
    ),
    "cycles": ("Passes of the model that chose tokens.", lambda r: r.timings.cycles),
    "draft_tokens": ("Draft tokens proposed.", lambda r: r.timings.draft_n),
    "accepted_draft_tokens": ("Draft tokens kept.", lambda r: r.timings.draft_n_accepted),
}


class Metrics(Collector):
    """The server's Prometheus metrics."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "clover_requests", "Generations that have ended.", ["route", "outcome"], registry=registry
        )
        self._first_token = Histogram(
            "clover_first_token_seconds", "The wait for a first token.", buckets=_SECONDS, registry=registry
        )
        self._duration = Histogram(
            "clover_request_seconds", "The whole time of a generation.", buckets=_SECONDS, registry=registry
        )
        self._totals = [
            (Counter(f"clover_{name}", meaning, registry=registry), amount)
            for name, (meaning, amount) in _TOTALS.items()
        ]
        registry.register(self)

    def observe(self, record: RequestRecord) -> None:
        self._requests.labels(record.route, record.outcome).inc()
        self._duration.observe(record.seconds)
        if record.first_token_seconds is not None:
            self._first_token.observe(record.first_token_seconds)
        for counter, amount in self._totals:
            counter.inc(amount(record))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        loaded, memory = self._manager.loaded, memory_use()
        stats = loaded.engine.stats if loaded else EngineStats()
        for name, meaning, value in (
            ("ready", "1 while requests can be served.", self._manager.serving),
            ("model_loaded", "1 while the model is in memory.", self._manager.state == "ready"),
            ("requests_running", "Generations in progress.", stats.running),
            (
                "requests_queued",
                "Generations that wait for their turn.",
                stats.queued + self._manager.waiting,
            ),
            ("state_live_bytes", "Memory held for running requests.", stats.live_bytes),
            ("state_cached_bytes", "Memory held by the prefix cache.", stats.cached_bytes),
            ("state_budget_bytes", "The most that live and cached state may hold.", stats.budget_bytes),
            ("memory_bytes", "The process's memory.", memory.current),
            ("memory_peak_bytes", "The process's memory at its highest.", memory.peak),
        ):
            yield GaugeMetricFamily(f"clover_{name}", meaning, value)
        yield CounterMetricFamily(
            "clover_pauses", "Times that a request gave its memory back.", stats.preemptions
        )
