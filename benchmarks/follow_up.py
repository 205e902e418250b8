"""Time to the first token of a long conversation's next turn: cold, from memory, the spill and the disk cache.

python benchmarks/make_pack.py OUT --layers 8
python -m benchmarks.follow_up OUT
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from tests.support.serving import Endpoint, serve, wait_for

NEW_TOKENS = 24


def first_token(server: Endpoint, prompt: list[int]) -> tuple[float, int]:
    """The seconds to a reply of one token, and how much of the prompt was cached."""
    start = time.perf_counter()
    reply = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}, timeout=None)
    return time.perf_counter() - start, reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def forget_pages(paths: Iterable[Path]) -> None:
    """So that the entries really come from the disk."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spill(server: Endpoint, home: str) -> None:
    """Unload the model and wake it, so that only the conversation is left to read."""
    name = server.http.get("/v1/models").json()["data"][0]["id"]
    server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()
    wait_for(lambda: not server.http.get("/api/ps").json()["models"])
    first_token(server, [1, 2, 3])
    time.sleep(5)  # the weights move to huge pages meanwhile
    descriptors = Path(f"/proc/{server.command.process.pid}/fd").glob("*")
    forget_pages(each for each in descriptors if each.is_file() and str(each.readlink()).startswith(home))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--tokens", type=int, default=16384, help="default: %(default)s")
    parser.add_argument(
        "--restart", action="store_true", help="also time --disk-cache, at the cost of a second prefill"
    )
    args = parser.parse_args()
    tokens = random.Random(0).choices(range(50_000), k=args.tokens + 4 * NEW_TOKENS)
    turns = [tokens[: args.tokens + turn * NEW_TOKENS] for turn in range(5)]
    flags = "--model", args.pack / "model", "--drafter", args.pack / "drafter"
    with tempfile.TemporaryDirectory() as home:
        with serve(*flags, env={"CLOVER_HOME": home}) as server:
            results = [("cold", *first_token(server, turns[0]))]
            for turn in turns[1:4]:
                time.sleep(2)  # as an agent runs its tool
                results.append(("memory", *first_token(server, turn)))
            spill(server, home)
            results.append(("spill", *first_token(server, turns[4])))
        if args.restart:
            with serve(*flags, "--disk-cache", env={"CLOVER_HOME": home}) as server:
                first_token(server, turns[3])
            forget_pages((Path(home) / "conversations").iterdir())
            with serve(*flags, "--disk-cache", env={"CLOVER_HOME": home}) as server:
                results.append(("disk", *first_token(server, turns[4])))
    for source, seconds, cached in results:
        print(f"{source:7}{seconds:9.3f} s {cached:7} cached {results[0][1] / seconds:7.0f} times sooner")


if __name__ == "__main__":
    main()
