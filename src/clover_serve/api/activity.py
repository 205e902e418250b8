"""What the server has been doing lately, for the activity page and `clover-serve status`. It holds no text."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict

from clover_serve.chat.conversation import JsonObject
from clover_serve.core import EngineStats
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.record import RequestRecord
from clover_serve.util.machine import memory_use

RECENT_REQUESTS = 50
STEP_SECONDS, STEPS = 5, 120  # the plots cover ten minutes

History = dict[tuple[str, int], float]
"""By series and step of the clock: tokens decoded, tokens prefilled, and seconds that requests were in flight."""


class Activity:
    """The recent requests, and the work of the last minutes. It lives on the event loop."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._ended: deque[tuple[float, RequestRecord]] = deque(maxlen=RECENT_REQUESTS)
        self._history: History = {}

    def observe(self, record: RequestRecord) -> None:
        now = time.time()
        self._ended.appendleft((now, record))
        self._history = self._history_with([record], now)

    def report(self) -> JsonObject:
        manager, now = self._manager, time.time()
        running = [so_far() for so_far in reversed(manager.in_flight)]
        stats = manager.loaded.engine.stats if manager.loaded else EngineStats()
        history, last = self._history_with(running, now), int(now // STEP_SECONDS)
        idle_left, memory = manager.idle_left, memory_use()
        return {
            "running": stats.running,
            "queued": stats.queued + manager.waiting,
            "unload_seconds": idle_left if manager.state == "ready" and math.isfinite(idle_left) else None,
            "memory": {
                "current_bytes": memory.current,
                "state_bytes": stats.live_bytes + stats.cached_bytes,
                "state_budget_bytes": stats.budget_bytes,
            },
            "recent": _figures([*running, *(record for _, record in self._ended)]),
            "requests": [_row(*entry) for entry in (*((now, record) for record in running), *self._ended)],
            "step_seconds": STEP_SECONDS,
            "history": {  # means over each whole step, oldest first
                series: [
                    round(history.get((series, step), 0) / STEP_SECONDS, 2)
                    for step in range(last - STEPS, last)
                ]
                for series in ("decode", "prefill", "requests")
            },
        }

    def _history_with(self, records: Sequence[RequestRecord], now: float) -> History:
        """The history, with requests that have run until now. Each phase's work is spread evenly over its time."""
        oldest = int(now // STEP_SECONDS) - STEPS
        history = {key: amount for key, amount in self._history.items() if key[1] >= oldest}
        for record in records:
            began, prompt = now - record.seconds, record.prompt_work
            prefilled = now if record.first_token_seconds is None else began + record.first_token_seconds
            for series, amount, start, end in (
                ("requests", record.seconds, began, now),
                ("prefill", prompt.computed, prefilled - prompt.seconds, prefilled),
                ("decode", record.reply_tokens, prefilled, now),
            ):
                for step in range(max(int(start // STEP_SECONDS), oldest), int(end // STEP_SECONDS) + 1):
                    overlap = min(end, (step + 1) * STEP_SECONDS) - max(start, step * STEP_SECONDS)
                    share = overlap / (end - start) if end > start else 1
                    history[series, step] = history.get((series, step), 0) + amount * share
        return history


def _figures(records: Sequence[RequestRecord]) -> JsonObject:
    """The cache's hits and the speeds, over those of these requests that the engine has begun."""
    begun = [record for record in records if any(record.prompt_work)]
    decoded = sum(record.timings.decoded_n for record in begun)
    return {
        "prompt_tokens": sum(record.prompt_tokens for record in begun),
        "cached_tokens": sum(record.prompt_work.cached for record in begun),
        "prefill_rate": _ratio(
            sum(record.prompt_work.computed for record in begun),
            sum(record.prompt_work.seconds for record in begun),
        ),
        "decode_rate": _ratio(decoded, sum(record.timings.predicted_ms for record in begun) / 1000),
        "tokens_per_cycle": _ratio(decoded, sum(record.timings.cycles for record in begun)),
    }


def _row(until: float, record: RequestRecord) -> JsonObject:
    return _figures([record]) | {
        "started": until - record.seconds,
        "route": record.route,
        "outcome": record.outcome,
        "prompt_tokens": record.prompt_tokens,
        "computed_tokens": record.prompt_work.computed,
        "reply_tokens": record.reply_tokens,
        "miss": record.miss and asdict(record.miss),
        "first_token_seconds": record.first_token_seconds,
        "seconds": record.seconds,
    }


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if amount and per else None
