"""Replays DFlash2's candidates against a Mac's cycle costs, to price two levers: draft trees, and a learning selector.

    python -m benchmarks.draft_replay --drafter FOLDER/drafter

FOLDER is that of `benchmarks.demo_tuning`, whose drafter was trained for other tasks. The drafter first runs at
every position of some real replies. Each way of drafting then walks through them on a simulated clock, and verifies
as many rows as are worth their time. Each gets the best of several settings in hindsight. The net gain also charges
a lever for work of its own, which is an estimate.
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

LEARNING_RATES = (0.03, 0.1, 0.3)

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


class ReplayedSelector:
    """DFlash2's selector. With a learning rate, it takes an Adagrad step on its codebooks for each graded row."""

    def __init__(self, codebooks: np.ndarray, learning_rate: float) -> None:
        self.codebooks, self.learning_rate = codebooks.copy(), learning_rate  # [predecessor | successor]
        self.squares = np.zeros(codebooks.shape[:2])

    def scores(self, lattice: Lattice, depth: int, before: int) -> np.ndarray:
        predecessor, successor = self.codebooks
        wanted = predecessor[before] * lattice.hidden[depth]
        return lattice.logits[depth] + successor[lattice.candidates[depth]] @ wanted

    def learn(self, lattice: Lattice) -> None:
        """Each row is given the true token before it."""
        predecessor, successor = self.codebooks
        for depth, (before, token) in enumerate(
            zip([lattice.anchor, *lattice.truth], lattice.truth, strict=False)
        ):
            candidates, hidden = lattice.candidates[depth], lattice.hidden[depth]
            if token in candidates:
                error = softmax(self.scores(lattice, depth, before)) - (candidates == token)
                to_successors = error[:, None] * (predecessor[before] * hidden)
                self.step(0, before, error @ successor[candidates] * hidden)
                self.step(1, candidates, to_successors)

    def step(self, side: int, tokens: int | np.ndarray, gradient: np.ndarray) -> None:
        self.squares[side, tokens] += (gradient**2).mean(axis=-1)
        scale = self.learning_rate / np.sqrt(self.squares[side, tokens] + 1e-3)
        self.codebooks[side, tokens] -= np.expand_dims(scale, -1) * gradient


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def nodes(lattice: Lattice, selector: ReplayedSelector, branches: int, sharpness: float) -> Iterator[tuple]:
    """The likeliest paths from the anchor, best first, each with its chance. One branch makes a chain."""
    frontier = [(-1.0, ())]
    for _ in range(ROWS):
        chance, path = heapq.heappop(frontier)
        yield -chance, path
        if (depth := len(path)) < len(lattice.candidates):
            scores = selector.scores(lattice, depth, path[-1] if path else lattice.anchor)
            shares = softmax(sharpness * (scores + lattice.noise[depth]))
            for index in np.argsort(-shares)[:branches]:
                heapq.heappush(
                    frontier, (chance * shares[index], (*path, int(lattice.candidates[depth, index])))
                )


def replay(
    replies: list[list[Lattice]], selector: ReplayedSelector, branches: int, sharpness: float, rate: float
) -> tuple[float, float]:
    """Tokens a second, and a cycle. A selector learns from a draft once the reply has passed its end."""
    seconds = cycles = 0.0
    for reply in replies:
        position, ungraded = 0, []
        while position < len(reply):
            lattice = reply[position]
            chances, paths = zip(*nodes(lattice, selector, branches, sharpness), strict=True)
            rows = 1 + int((np.cumsum(chances) - rate * CYCLE).argmax())
            ungraded.append(position)
            position += 1 + max(
                len(path) for path in paths[:rows] if list(path) == lattice.truth[: len(path)]
            )
            seconds, cycles = seconds + CYCLE[rows - 1], cycles + 1
            while selector.learning_rate and ungraded and min(ungraded[0] + ROWS - 1, len(reply)) <= position:
                selector.learn(reply[ungraded.pop(0)])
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

    def run(branches: int, learning_rate: float, sharpness: float, rate: float) -> tuple[float, float]:
        return replay(replies, ReplayedSelector(codebooks, learning_rate), branches, sharpness, rate)

    chains = {setting: run(1, 0, *setting) for setting in product(SHARPNESSES, RATES)}
    best = max(chains, key=chains.get)
    found = {
        "a chain": chains[best],
        "a tree of 8 nodes": max(run(ROWS - 1, 0, *setting) for setting in chains),
        "a chain, with a selector that learns": max(run(1, rate, *best) for rate in LEARNING_RATES),
    }
    print(
        f"{len(replies)} replies, {sum(map(len, replies))} tokens\n\n| Drafts | tok/s | Tokens a cycle | Gain | Net |"
    )
    print("|---|---|---|---|---|")
    for name, (rate, per_cycle) in found.items():
        net = per_cycle / (per_cycle / rate + OWN_WORK * (name != "a chain"))
        gains = " | ".join(f"{each / chains[best][0] - 1:+.1%}" for each in (rate, net))
        print(f"| {name} | {rate:.0f} | {per_cycle:.2f} | {gains} |")


if __name__ == "__main__":
    main()
