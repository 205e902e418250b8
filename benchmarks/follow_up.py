"""Time to the first token of a long conversation's next turn: cold, from memory, and from disk after a restart.

python benchmarks/make_pack.py OUT --layers 8
python -m benchmarks.follow_up OUT
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from tests.support.serving import Endpoint, serve

NEW_TOKENS = 24


def first_token(server: Endpoint, prompt: list[int]) -> tuple[float, int]:
    """The seconds to a reply of one token, and how much of the prompt was cached."""
    start = time.perf_counter()
    reply = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}, timeout=None)
    return time.perf_counter() - start, reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def forget_pages(folder: Path) -> None:
    """So that the entries really come from the disk."""
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--tokens", type=int, default=16384, help="default: %(default)s")
    args = parser.parse_args()
    tokens = random.Random(0).choices(range(50_000), k=args.tokens + 4 * NEW_TOKENS)
    turns = [tokens[: args.tokens + turn * NEW_TOKENS] for turn in range(5)]
    flags = "--model", args.pack / "model", "--drafter", args.pack / "drafter", "--disk-cache"
    with tempfile.TemporaryDirectory() as home:
        with serve(*flags, env={"CLOVER_HOME": home}) as server:
            results = [("cold", *first_token(server, turns[0]))]
            for turn in turns[1:4]:
                time.sleep(2)  # as an agent runs its tool
                results.append(("memory", *first_token(server, turn)))
        forget_pages(Path(home) / "conversations")
        with serve(*flags, env={"CLOVER_HOME": home}) as server:
            results.append(("disk", *first_token(server, turns[4])))
    for source, seconds, cached in results:
        print(f"{source:7}{seconds:9.3f} s {cached:7} cached {results[0][1] / seconds:7.0f} times sooner")


if __name__ == "__main__":
    main()
