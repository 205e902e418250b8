"""Serve a true-size pack with its experts on disk, at several cache sizes. Linux only.

    python benchmarks/make_pack.py OUT
    python -m benchmarks.expert_cache OUT

The bytes are the kernel's count for the server's process, between a reply's first token and its last. The hit
rate follows from them, as a causal token uses the same number of experts every time. `warm` leaves the page cache
alone, so many misses never reach the disk. `cold` keeps dropping the pack from it, as a Mac's reads bypass it.
"""

import argparse
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.offload.on_demand import ExpertSizes
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.serving import Endpoint, serve

DROP_SECONDS = 0.05


@contextmanager
def uncached(folder: Path) -> Iterator[None]:
    done = threading.Event()

    def drop() -> None:
        for path in folder.glob("*.safetensors"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def keep_dropping() -> None:
        while not done.wait(DROP_SECONDS):
            drop()

    drop()
    dropper = threading.Thread(target=keep_dropping)
    dropper.start()
    try:
        yield
    finally:
        done.set()
        dropper.join()


def decode(server: Endpoint, tokens: int, seed: int) -> tuple[float, float, float]:
    """Tokens a second, then a token's bytes from files, and those of them that came from the disk."""
    process, first = psutil.Process(server.command.process.pid), None
    body: dict[str, object] = {
        "prompt": [1000 * seed + index for index in range(4)],
        "max_tokens": tokens + 1,
        "seed": seed,
    }
    body |= {"temperature": 1.0, "decode": "causal", "ignore_eos": True, "return_token_ids": True}
    body |= {"model": "clover", "stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if first is None and any(choice.get("token_ids") for choice in chunk["choices"]):
                    first = process.io_counters()
    assert first is not None
    last = process.io_counters()
    read, from_disk = last.read_chars - first.read_chars, last.read_bytes - first.read_bytes
    return tokens / chunk["timings"]["predicted_ms"] * 1000, read / tokens, from_disk / tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--sizes", type=float, nargs="+", default=[1.5, 4, 10], metavar="GB")
    parser.add_argument("--tokens", type=int, default=24, help="in each reply")
    parser.add_argument("--drafter", action="store_true", help="load it too, for its memory; slower to start")
    args = parser.parse_args()
    model, drafter = args.pack / "model", args.pack / "drafter" if args.drafter else "none"
    sizes = ExpertSizes.of(Checkpoint.open(EngineOptions(model), Kernels()).target)
    assert sizes is not None
    print("cache GB  held  start s  peak GB  page cache  tok/s  hit rate  read MB/token  from disk")
    for size in args.sizes:
        start, held = time.perf_counter(), min(size * 1e9 // sizes.slot / sizes.experts, 1)
        with serve("--model", model, "--drafter", drafter, "--expert-cache", size) as server:
            ready = time.perf_counter() - start
            for seed, name in enumerate(("warm", "cold"), 1):
                with uncached(model) if name == "cold" else nullcontext():
                    rate, read, from_disk = decode(server, args.tokens, seed)
                peak = server.http.get("/health").json()["memory"]["peak_bytes"]
                print(
                    f"{size:8.1f} {held:5.0%} {ready:8.0f} {peak / 1e9:8.2f}  {name:10} {rate:6.2f} "
                    f"{1 - read / (sizes.top_k * sizes.slot):9.0%} {read / 1e6:14.0f} {from_disk / 1e6:10.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
