"""Times the host's work on the agent controls in a decoding cycle, after a long prompt. It needs no model.

python -m benchmarks.controls_cost [--context 131072]
"""

import argparse
import time

import mlx.core as mx
import numpy as np

from clover_serve.core import Fences, ReplyTags, Request, SamplingParams
from clover_serve.decoding.sampling.loops import CHECK_INTERVAL, LoopGuard
from clover_serve.decoding.sampling.params import GenerationConfig, Ramp, ResolvedParams
from clover_serve.decoding.sampling.penalties import PenaltyScope
from clover_serve.decoding.sampling.phases import PhaseTracker

VOCABULARY, ROWS, TOKENS_A_CYCLE = 248_320, 8, 4
TAGS = ReplyTags(False, 1, 2, 3, Fences((4,), lambda token: b"word\n" if token % 10 == 0 else b" word"))
CLOVER = SamplingParams(presence_penalty=0.9, repetition_penalty=1.05)
DEFAULTS = GenerationConfig(CLOVER, CLOVER, Ramp(0, 0, 1), Ramp(0, 0, 1), frozenset(), frozenset(), 1)


def cycle_times(context: int, length: int, window: int | None) -> list[float]:
    """The milliseconds of each cycle of a reply of that length."""
    history = np.random.default_rng(0).integers(5, VOCABULARY, context + length, dtype=np.int32)
    request = Request(tuple(history[:context].tolist()), SamplingParams(repeat_last_n=window), tags=TAGS)
    settings = ResolvedParams.resolve(request, DEFAULTS, VOCABULARY, history.size)
    phases, loops, scope = PhaseTracker(settings), LoopGuard(settings), PenaltyScope(settings, VOCABULARY, 1)
    counts, fed, times = scope.count(history[:context], phases.phase), mx.array([0] * ROWS), []
    for end in range(context + TOKENS_A_CYCLE, history.size, TOKENS_A_CYCLE):
        start = time.perf_counter()
        for token in history[end - TOKENS_A_CYCLE : end].tolist():
            phases.add(token)
        if (end - context) % CHECK_INTERVAL == 0:
            loops.cuts(history[:end], phases.phase)
        scope.slide(counts, history[:end])
        scope.lookback(history[:end], fed)
        times.append((time.perf_counter() - start) * 1000)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=131_072, help="the prompt's tokens")
    parser.add_argument("--reply", type=int, default=16_384, help="the reply's tokens")
    args = parser.parse_args()
    for window in (None, 64, 65_536):
        times = cycle_times(args.context, args.reply, window)
        print(
            f"repeat_last_n {window}: mean {np.mean(times):.3f} ms, 99th percentile {np.percentile(times, 99):.3f}"
        )


if __name__ == "__main__":
    main()
