"""Replays real edits through prompt lookup and the width policy, on a clock with Kapitsa's cycle costs.

    python -m benchmarks.edit_replay edits TOKENIZER REPOSITORY...   # tokens a cycle, and modelled tok/s
    python -m benchmarks.edit_replay forms TOKENIZER REPOSITORY...   # tokens a cycle in each form, with no drafter
    python -m benchmarks.edit_replay cost  TOKENIZER REPOSITORY...   # lookup's own time, at 4K and 128K tokens

TOKENIZER is a folder with a tokenizer.json, and a REPOSITORY is a git repository's path or URL. No model runs: each
reply is known. The copies, the choices of width and the cycles are the product's own, so they are counted. Two things
are modelled: how often the drafter is right, and what a cycle costs.
"""

import argparse
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from benchmarks.edit_cases import AGENTS, FORMS, LARGEST_WRITE, Repository, Turn, conversations, turn
from benchmarks.edit_verbatim import NoLookup, VerbatimLookup
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.decoding.output import CycleResult
from clover_serve.decoding.speculative import policy
from clover_serve.decoding.speculative.adaptive import AdaptiveDrafter
from clover_serve.decoding.speculative.base import BlockDrafter, DraftBlock, Drafter, TargetRows
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.lookup import PromptLookup
from clover_serve.decoding.speculative.policy import CopyPolicy, WidthPolicy
from clover_serve.model.segment import Passes, run_alone
from clover_serve.model.state import int32

CYCLE_MS = (7.5, 8.4, 9.4, 10.0, 10.2, 10.8, 11.4, 11.7)
"""Published for Kapitsa, on Clover and an M5 Max: a cycle of 1 to 8 live rows, drafter included."""

EXPERTS = {1: 8, 8: 36, 32: 105}
"""Distinct experts in a layer, by rows. Past 8 rows, each further expert costs what one does up to 8."""

DEAD_SHARE = 0.25
"""Of a live row's cost, what a dead row past the eighth costs."""

DRAFT_MS = 1.15
WAIT_MS, WAIT_BEHIND_DRAFT_MS = 1.0, 0.3
"""How long the device idles when the host reads the last cycle before it builds the next."""

ROWS, WINDOW, LONGEST_CONVERSATION = len(CYCLE_MS), 2047, 32_768
RIGHT, RIGHT_IF_SEEN = 0.64, 0.95
"""The modelled drafter's chance for each token, and for one that repeats three tokens within its window."""


def cycle_costs(widest: int) -> Costs:
    rows = np.arange(1, widest + 1)
    per_expert = (CYCLE_MS[-1] - CYCLE_MS[0]) / (EXPERTS[ROWS] - EXPERTS[1])
    further = np.interp(rows, list(EXPERTS), list(EXPERTS.values())) - EXPERTS[ROWS]
    live = np.interp(rows, range(1, ROWS + 1), CYCLE_MS) + per_expert * np.maximum(further, 0)
    dead = DEAD_SHARE * np.maximum(live[:, None] - np.maximum(live, CYCLE_MS[-1]), 0)
    return Costs((live + dead - DRAFT_MS) / 1000, DRAFT_MS / 1000)


class KnownReply:
    """Stands in for a sequence's output. As on Metal, the host reads each cycle only when it waits for it."""

    def __init__(self, prompt: np.ndarray, truth: list[int]) -> None:
        self.all, self.start, self.truth = np.array([*prompt, *truth], dtype=np.int32), prompt.size, truth
        self.tokens, self.written, self.cycles = truth[:1], 1, 0
        self.last_cycle = self.pending = None

    @property
    def history(self) -> np.ndarray:
        return self.all[: self.start + len(self.tokens)]

    @property
    def max_unread(self) -> int:
        return self.pending.rows if self.pending else 0

    def collect(self) -> Passes[None]:
        yield from ()
        if self.pending:
            self.tokens += self.truth[len(self.tokens) : self.written]
            self.cycles, self.last_cycle, self.pending = self.cycles + 1, self.pending, None


class ModelledDrafter(BlockDrafter):
    """A drafter that is right by chance, and whose confidence is that chance. A reply always gets the same luck."""

    def __init__(self, reply: KnownReply, tokenizer: Tokenizer) -> None:
        super().__init__(ROWS)
        self.reply, self.passes = reply, 0
        rng = np.random.default_rng(reply.truth[:50])
        means = np.where(list(seen(reply, tokenizer))[-len(reply.truth) :], RIGHT_IF_SEEN, RIGHT)
        chances = rng.beta(2 * means, 2 * (1 - means))
        guesses = np.where(rng.random(chances.size) < chances, reply.truth, -1)
        self.chances, self.guesses = (np.pad(each, (0, ROWS)).tolist() for each in (chances, guesses))

    def draft(self, seq: SimpleNamespace) -> Passes[DraftBlock]:
        yield from ()
        self.passes, start = self.passes + 1, self.reply.written
        tokens = [self.reply.truth[start - 1], *self.guesses[start : start + ROWS - 1]]
        return DraftBlock(mx.array(tokens), mx.array(self.chances[start : start + ROWS - 1]))


def seen(reply: KnownReply, tokenizer: Tokenizer) -> Iterator[bool]:
    """Whether each token, with the two before it, occurred in the drafter's window. Layout is left out of account."""
    last, run, was_seen = {}, (b"", b"", b""), False
    for position, token in enumerate(reply.all[max(reply.start - WINDOW, 0) :].tolist()):
        text = tokenizer.spelling(token).translate(None, b" \t\r\n\\+-:0123456789")
        if text not in (b"", b"n", b"t"):
            run = (*run[1:], text)
            was_seen, last[run] = position - last.get(run, -WINDOW) < WINDOW, position
        yield was_seen


@dataclass
class Tally:
    tokens: int = 0
    cycles: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.tokens / self.cycles:.2f}, {self.tokens / self.seconds:.0f}"


class Server:
    """One way of drafting. Its policy and its lookup serve all replies, from cold."""

    def __init__(self, lookup: object, widest: int, waits: bool = True, drafts: bool = True) -> None:
        """Without `waits`, the lookup has the last cycle's tokens for nothing, as one on the device would."""
        self.waits, self.drafts = waits, drafts
        self.policy = (WidthPolicy if drafts else CopyPolicy)(cycle_costs(widest), ROWS, lookup)
        self.verify_seconds = self.policy.costs.verify

    def serve(self, prompt: np.ndarray, truth: list[int], tokenizer: Tokenizer, tally: Tally) -> None:
        reply = KnownReply(prompt, truth)
        inner = ModelledDrafter(reply, tokenizer)
        drafter = AdaptiveDrafter(inner if self.drafts else Drafter(), self.policy, True)
        kernels = SimpleNamespace(pipelined=True, compiled=lambda function: function)
        seq = SimpleNamespace(reply=reply, kernels=kernels, min_position=0, anchor=int32(0))
        while (start := reply.written) < len(truth):
            if not self.waits:
                run_alone(reply.collect())
            pending, passes = reply.pending, inner.passes
            chain = run_alone(drafter.propose(seq))
            drafted, waited = inner.passes > passes, pending and not reply.pending
            rows, live, kept = chain.tokens.size, chain.live.item(), 1
            for draft, token in zip(chain.tokens.tolist()[1:live], truth[start:], strict=False):
                if draft != token:
                    break
                kept += 1
            run_alone(reply.collect())
            drafter.on_verify(seq, TargetRows(chain.tokens, mx.zeros((rows, 0)), None), int32(kept))
            idle = (WAIT_BEHIND_DRAFT_MS if drafted and not copied(pending) else WAIT_MS) if waited else 0
            seconds = self.verify_seconds[rows - 1, live - 1] + (DRAFT_MS * drafted + idle) / 1000
            reply.written, reply.pending = min(start + kept, len(truth)), CycleResult(rows, live, seconds)
            tally.cycles, tally.seconds = tally.cycles + 1, tally.seconds + seconds
        tally.tokens += len(truth) - 1


def copied(cycle: CycleResult) -> bool:
    """After a wide copy the host waits before it queues a draft, so that draft hides nothing."""
    return cycle.rows > ROWS


def requests(turns: list[Turn], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Each turn's prompt and reply, in a conversation that starts afresh once it is long."""
    history: list[int] = []
    for each in turns:
        history = (history if len(history) < LONGEST_CONVERSATION else []) + tokenizer.encode(each.prompt)
        reply = tokenizer.encode(each.reply)
        yield np.array(history, dtype=np.int32), reply
        history += reply


def print_table(columns: list[str], rows: dict[str, list[object]]) -> None:
    for cells in (columns, ["---"] * len(columns), *([name, *row] for name, row in rows.items())):
        print("|", " | ".join(map(str, cells)), "|")


def edits(repositories: list[Repository], tokenizer: Tokenizer, count: int) -> None:
    makers = {
        "No lookup": lambda: Server(NoLookup(), 8),
        "Verbatim, 8 rows, on the device": lambda: Server(VerbatimLookup(), 8, waits=False),
        "Verbatim, 16 rows": lambda: Server(VerbatimLookup(), 16),
        "Ours": lambda: Server(PromptLookup(tokenizer), policy.COPY_WIDTHS[-1]),
    }
    # Each kind has servers of its own, or they would learn a commit in one agent's form and be tested in another's.
    servers: dict[str, list[Server]] = defaultdict(lambda: [make() for make in makers.values()])
    tallies: dict[str, list[Tally]] = defaultdict(lambda: [Tally() for _ in makers])
    for repository in repositories:
        for kind, turns in conversations(repository, count).items():
            for request in requests(turns, tokenizer):
                for server, tally in zip(servers[kind], tallies[kind], strict=True):
                    server.serve(*request, tokenizer, tally)
    tallies["all five agents"] = [
        Tally(*np.sum([list(vars(tallies[agent][column]).values()) for agent in AGENTS], axis=0))
        for column in range(len(makers))
    ]
    rows = {kind: [f"{row[0].tokens:,.0f}", *row] for kind, row in tallies.items()}
    print_table(["Tokens a cycle, tok/s", "Tokens", *makers], rows)


def forms(repositories: list[Repository], tokenizer: Tokenizer, count: int) -> None:
    files = [each for repo in repositories for each in islice(repo.changes("M", LARGEST_WRITE), count // 8)]
    rows = {}
    for name, (shown, written) in FORMS.items():
        rows[name] = []
        for each, widest in (
            (VerbatimLookup(), 16),
            *((PromptLookup(tokenizer), n) for n in policy.COPY_WIDTHS),
        ):
            server, tally = Server(each, widest, drafts=False), Tally()
            for file in files:
                [request] = requests([turn(file, shown(file.after), written(file.after))], tokenizer)
                server.serve(*request, tokenizer, tally)
            rows[name].append(f"{tally.tokens / tally.cycles:.1f}")
    print_table(
        [
            f"Tokens a cycle, {len(files)} files",
            "Verbatim, 16 rows",
            *(f"Ours, {n} rows" for n in policy.COPY_WIDTHS),
        ],
        rows,
    )


class TimedLookup:
    """A lookup that adds up the processor time of its calls. It serves one reply at a time."""

    def __init__(self, lookup: PromptLookup) -> None:
        self.lookup, self.starts, self.seconds = lookup, [], 0.0

    def copier(self, prompt: np.ndarray) -> "TimedLookup":
        start = time.thread_time()
        self._copier = self.lookup.copier(prompt)
        self.starts.append(time.thread_time() - start)
        return self

    def follow(self, history: np.ndarray) -> None:
        start = time.thread_time()
        self._copier.follow(history)
        self.seconds += time.thread_time() - start

    @property
    def promising(self) -> bool:
        start = time.thread_time()
        promising = self._copier.promising
        self.seconds += time.thread_time() - start
        return promising

    def copy(self, most: int) -> object:
        start = time.thread_time()
        copy = self._copier.copy(most)
        self.seconds += time.thread_time() - start
        return copy


def cost(repositories: list[Repository], tokenizer: Tokenizer, count: int) -> None:
    turns = conversations(repositories[0], count)
    others = (each for repo in repositories for each in conversations(repo, count)["opencode"])
    text = [token for each in others for token in tokenizer.encode(each.prompt + each.reply)]
    rows = {}
    for context in (4096, 131_072):
        earlier = np.array(list(islice(cycle(text), context)), dtype=np.int32)
        for kind in ("opencode", "Pi", "Codex", "whole file", "new code", "prose"):
            if len(turns[kind]) < 2:
                continue
            lookup, tally = TimedLookup(PromptLookup(tokenizer)), Tally()
            server = Server(lookup, policy.COPY_WIDTHS[-1])
            for prompt, reply in requests(turns[kind], tokenizer):
                server.serve(np.concatenate([earlier, prompt]), reply, tokenizer, tally)
            times = lookup.seconds / tally.cycles, lookup.starts[0], np.median(lookup.starts[1:])
            rows[f"{kind}, after {context:,} tokens"] = [f"{1000 * each:.3f}" for each in times]
    print_table(["Processor ms", "A cycle", "Indexing a new prompt", "Indexing a follow-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tests = {test.__name__: test for test in (edits, forms, cost)}
    parser.add_argument("test", choices=tests)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("repositories", nargs="+", metavar="repository")
    parser.add_argument("--count", type=int, default=16, help="commits from each repository")
    parser.add_argument(
        "--widest", type=int, default=policy.COPY_WIDTHS[-1], help="rows of the widest copy, from 17 to 32"
    )
    parser.add_argument("--experts", type=int, default=EXPERTS[32], help="that a layer reads for 32 rows")
    args = parser.parse_args()
    EXPERTS[32], policy.COPY_WIDTHS = args.experts, (policy.COPY_WIDTHS[0], args.widest)

    with tempfile.TemporaryDirectory() as clones:
        paths = []
        for number, source in enumerate(args.repositories):
            paths.append(Path(source) if Path(source).is_dir() else Path(clones, str(number)))
            if not paths[-1].is_dir():
                subprocess.run(["git", "clone", "--quiet", "--bare", "--", source, paths[-1]], check=True)
        tokenizer = Tokenizer.load(args.tokenizer)
        tests[args.test]([Repository(path) for path in paths], tokenizer, args.count)


if __name__ == "__main__":
    main()
