"""Mixed traffic for a long time, under a tight budget: does memory stay flat, and does every request succeed?

python -m benchmarks.soak [MODEL] [--minutes 20]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.serving import Endpoint, serve

CLIENTS = 4


def agent(server: Endpoint, modes: list[str], seed: int, deadline: float, rest: float) -> Counter[str]:
    """Holds growing conversations, and now and then hangs up."""
    rng, counts = random.Random(seed), Counter[str]()
    history: list[int] = []
    while time.monotonic() < deadline:
        if len(history) > rng.randint(300, 1500):
            history = history[: rng.choice([0, 100])]
        history += rng.choices(range(256), k=rng.randint(1, 200))
        body = {
            "prompt": history,
            "max_tokens": rng.randint(1, 48),
            "decode": rng.choice(modes),
            "block_size": 4,
        }
        body |= {"ignore_eos": True, "temperature": rng.choice([0, 1]), "return_token_ids": True}
        if rng.random() < 0.2:
            with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
                counts["hung up" if response.is_success else "failed"] += 1
        elif (response := server.http.post("/v1/completions", json=body)).is_success:
            history += (tokens := response.json()["choices"][0]["token_ids"])
            counts.update(answered=1, tokens=len(tokens))
        else:
            counts["failed"] += 1
        time.sleep(rng.uniform(0, 2 * rest))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rest", type=float, default=1, help="mean seconds between a client's requests")
    args = parser.parse_args()
    flags = "--model", args.model, "--context", 2048, "--memory-limit", 0.05, "--disk-cache", 0.02
    with (
        tempfile.TemporaryDirectory() as home,
        serve(*flags, env={"CLOVER_HOME": home}) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        modes, deadline = server.http.get("/health").json()["modes"], time.monotonic() + 60 * args.minutes
        agents = [pool.submit(agent, server, modes, seed, deadline, args.rest) for seed in range(CLIENTS)]
        for tenth in range(1, 11):
            time.sleep(6 * args.minutes)
            held = server.http.get("/health").json()["memory"]["current_bytes"]
            print(f"{tenth * args.minutes / 10:5.1f} min {held / 1e6:7.1f} MB", flush=True)
        counts = sum((each.result() for each in agents), Counter[str]())
        print(dict(counts), f"{server.command.stderr.count('is preempted')} preemptions")
        sys.exit(bool(counts["failed"] or "Traceback" in server.command.stderr))


if __name__ == "__main__":
    main()
