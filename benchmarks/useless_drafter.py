"""What `auto` keeps of `causal` on the `cpu` kernels, when no draft is ever right.

    python -m benchmarks.useless_drafter

The weights are random, at Clover's shape, with one bank of experts for all layers. A machine's speed drifts by more
than the difference. So each reply's time is set against its own one-row passes, and the modes are compared by that.
"""

import argparse
import sys
import time
from pathlib import Path
from random import Random

import mlx.core as mx

from clover_serve.core import EngineOptions
from clover_serve.engine import startup
from clover_serve.weights.synthetic import tied_checkpoint
from tests.support.stack import generate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--replies", type=int, default=2, help="in `auto`")
    args = parser.parse_args()

    options = EngineOptions(Path(), kernels="cpu", expert_cache=sys.maxsize, context=4096)
    decoders, _ = startup.load(tied_checkpoint(startup.start_kernels(options)), options)
    startup.price_drafts(decoders)
    run, passes = decoders.target.run, []

    def timed(segments: list) -> list:
        start = time.perf_counter()
        outputs = run(segments)
        mx.eval(outputs[0].logits)
        if segments[0].tokens.size == 1:
            passes.append(time.perf_counter() - start)
        return outputs

    def share(mode: str, seed: int) -> float:
        """Of the reply's time, what its tokens would take in one-row passes alone."""
        passes.clear()
        settings = {"temperature": 0.8, "seed": seed, "max_tokens": args.tokens, "ignore_eos": True}
        reply = generate(decoders, Random(seed).choices(range(5000), k=8), decode=mode, **settings)
        return (args.tokens - 1) * sum(passes) / len(passes) / (reply.timings.predicted_ms / 1000)

    decoders.target.run = timed
    shares = [share("auto", seed) for seed in range(args.replies)]
    causal = share("causal", args.replies)
    print("`auto` over `causal`, reply by reply:", ", ".join(f"{each / causal:.3f}" for each in shares))


if __name__ == "__main__":
    main()
