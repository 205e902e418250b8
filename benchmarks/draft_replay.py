"""Replays DFlash2's candidates against a Mac's cycle costs, to price draft trees.

    python -m benchmarks.draft_replay --drafter FOLDER/drafter

FOLDER is that of `benchmarks.demo_tuning`, whose drafter was trained for other tasks. The drafter first runs at
every position of some real replies. Each way of drafting then walks through them on a simulated clock, and verifies
as many rows as are worth their time. Each gets the best of several settings in hindsight. The net gain also charges
a tree for work of its own, which is an estimate.
"""

import argparse
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random

import mlx.core as mx
import numpy as np

from benchmarks.demo_accuracy import unseen
from benchmarks.width_policy import CYCLE, ROWS, record
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import Request, SamplingParams
from clover_serve.decoding.decoders import Decoders
from clover_serve.kernels.reference.sampling import gumbel
from clover_serve.store.names import DEMO
from tests.support import stack
from tools.demo import tasks

SHARPNESSES = (0.15, 0.25, 0.35)
"""A node's chance is the softmax of its scores times one of these, as a drafter is too sure of itself."""

RATES = (250, 400)
"""Prices of time, in tokens a second."""

OWN_WORK = 1e-4
"""Seconds a cycle: about 25 small launches of 2 microseconds, and a compiled call on the host."""


@dataclass(frozen=True)
class Lattice:
    """What the drafter offered at one position, and what the reply went on with."""

    anchor: int
    candidates: np.ndarray  # [drafts, candidates]
    logits: np.ndarray
    noise: np.ndarray  # the target's own, times the temperature
    hidden: np.ndarray  # [drafts, rank]
    truth: list[int]


def scores(lattice: Lattice, codebooks: np.ndarray, depth: int, before: int) -> np.ndarray:
    """DFlash2's selector."""
    predecessor, successor = codebooks
    wanted = predecessor[before] * lattice.hidden[depth]
    return lattice.logits[depth] + successor[lattice.candidates[depth]] @ wanted


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def nodes(lattice: Lattice, codebooks: np.ndarray, branches: int, sharpness: float) -> Iterator[tuple]:
    """The likeliest paths from the anchor, best first, each with its chance. One branch makes a chain."""
    frontier = [(-1.0, ())]
    for _ in range(ROWS):
        chance, path = heapq.heappop(frontier)
        yield -chance, path
        if (depth := len(path)) < len(lattice.candidates):
            own = scores(lattice, codebooks, depth, path[-1] if path else lattice.anchor)
            shares = softmax(sharpness * (own + lattice.noise[depth]))
            for index in np.argsort(-shares)[:branches]:
                heapq.heappush(
                    frontier, (chance * shares[index], (*path, int(lattice.candidates[depth, index])))
                )


def replay(
    replies: list[list[Lattice]], codebooks: np.ndarray, branches: int, sharpness: float, rate: float
) -> tuple[float, float]:
    """Tokens a second, and a cycle."""
    seconds = cycles = 0.0
    for reply in replies:
        position = 0
        while position < len(reply):
            lattice = reply[position]
            chances, paths = zip(*nodes(lattice, codebooks, branches, sharpness), strict=True)
            rows = 1 + int((np.cumsum(chances) - rate * CYCLE).argmax())
            position += 1 + max(
                len(path) for path in paths[:rows] if list(path) == lattice.truth[: len(path)]
            )
            seconds, cycles = seconds + CYCLE[rows - 1], cycles + 1
    tokens = sum(map(len, replies))
    return tokens / seconds, tokens / cycles


def floats(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))


def record_lattices(decoders: Decoders, count: int, temperature: float) -> list[list[Lattice]]:
    """With no penalties, as in the benchmark."""
    model, calls = DEMO / "model", stack.record(decoders.target.kernels, "select_chain")
    template = ChatTemplate((model / "chat_template.jinja").read_text(), Tokenizer.load(model))
    exchanges = [exchange for task in tasks.TASKS for exchange in unseen(task, count)]
    Random(0).shuffle(exchanges)
    replies = []
    for seed, exchange in enumerate(exchanges):
        calls.clear()
        sampling = SamplingParams(
            temperature=temperature, seed=seed, presence_penalty=0, repetition_penalty=1
        )
        reply = record(
            decoders, "dflash", Request(template.encode(exchange.conversation).tokens, sampling)
        ).reply
        replies.append([])
        for index, ((_, columns, logits, vocabulary, hidden, _, _, position, arrays), _) in enumerate(calls):
            candidates, truth = vocabulary[columns], reply[index + 1 : index + ROWS]
            noise = mx.stack(
                [gumbel(arrays.seed, position + row, each) for row, each in enumerate(candidates)]
            )
            parts = floats(logits), temperature * floats(noise), floats(hidden)
            replies[-1].append(Lattice(reply[index], np.array(candidates), *parts, truth))
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--drafter", type=Path, default=DEMO / "drafter")
    parser.add_argument("--count", type=int, default=25, help="replies for each task")
    parser.add_argument("--temperature", type=float, default=0.6)
    args = parser.parse_args()

    decoders = stack.load_decoders(DEMO / "model", drafter=args.drafter, dtype="auto")
    books = decoders.dflash.codebooks
    codebooks = np.stack([floats(books.predecessor), floats(books.successor)])
    replies = record_lattices(decoders, args.count, args.temperature)

    settings = list(product(SHARPNESSES, RATES))
    found = {
        name: max(replay(replies, codebooks, branches, *setting) for setting in settings)
        for name, branches in (("a chain", 1), ("a tree of 8 nodes", ROWS - 1))
    }
    print(
        f"{len(replies)} replies, {sum(map(len, replies))} tokens\n\n| Drafts | tok/s | Tokens a cycle | Gain | Net |"
    )
    print("|---|---|---|---|---|")
    for name, (rate, per_cycle) in found.items():
        net = per_cycle / (per_cycle / rate + OWN_WORK * (name != "a chain"))
        gains = " | ".join(f"{each / found['a chain'][0] - 1:+.1%}" for each in (rate, net))
        print(f"| {name} | {rate:.0f} | {per_cycle:.2f} | {gains} |")


if __name__ == "__main__":
    main()
