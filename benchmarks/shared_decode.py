"""Total decoding speed of several streams on one long prefix, beside another checkout's in the same run.

python benchmarks/make_pack.py OUT --layers 8
python -m benchmarks.shared_decode OUT CHECKOUT

Both servers stay up and take turns, so a drift in the machine's speed meets both.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.rounds import spread
from tests.support.serving import Endpoint, serve


def rate(server: Endpoint, prefix: list[int], streams: int, tokens: int, seed: int) -> float:
    """Tokens a second of all the streams together, each by the server's own clock."""

    def stream(index: int) -> float:
        own = random.Random(100 * seed + index).choices(range(200), k=8)
        body = {
            "prompt": prefix + own,
            "max_tokens": tokens,
            "ignore_eos": True,
            "decode": "causal",
            "seed": index,
        }
        reply = server.http.post("/v1/completions", json=body, timeout=None).raise_for_status().json()
        return float(1000 * (tokens - 1) / reply["timings"]["predicted_ms"])

    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(stream, range(streams)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("checkout", type=Path, help="the repository to compare with")
    parser.add_argument("--prefix", type=int, default=16384, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=96, help="for each stream (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    prefix = random.Random(0).choices(range(200), k=args.prefix)
    flags = (
        "--model",
        args.pack / "model",
        "--decode",
        "causal",
        "--context",
        2 * args.prefix,
        "--memory-limit",
        9,
    )
    with (
        serve(*flags) as ours,
        serve(*flags, env={"PYTHONPATH": str(args.checkout.absolute() / "src")}) as theirs,
    ):
        for server in (ours, theirs):
            rate(server, prefix, 1, 2, seed=0)
        for streams in (4, 1):
            pairs = [
                [rate(server, prefix, streams, args.tokens, 10 * streams + seed) for server in (ours, theirs)]
                for seed in range(args.rounds)
            ]
            ratios, (new, old) = [a / b for a, b in pairs], map(median, zip(*pairs, strict=True))
            print(
                f"{streams} streams: {new:.1f} tok/s against {old:.1f}, a ratio of {spread(ratios)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
