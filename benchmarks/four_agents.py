"""Four agents with sub-agents, on a server whose memory holds a context and a half. It checks three claims.

    python -m benchmarks.four_agents [--minutes 60] [--tokens 100000]

1. Every greedy reply equals that of a second server, which has ample memory and gets one request at a time.
2. 98% of the follow-ups' tokens are cached.
3. The peak of the server's arrays stays within the plan. That of its whole process stays within the plan, what the
   idle interpreter holds, and the room that a default budget leaves for the tokenizer and request bodies.

The agents share a system prompt, and take their turns at once. Some hang up and ask again, the model is unloaded
a third of the way, and another is used at two thirds. New agents then start, until the time is up. The first four
always finish. The exit status is 1 if a claim fails.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from benchmarks.agent_replay import WORDS, AgentReply, Json, chat, gauges, printed_bytes
from clover_serve.core import EngineOptions
from clover_serve.engine.device import HOST_BYTES
from clover_serve.engine.memory import plan_memory
from clover_serve.kernels import Kernels
from clover_serve.store.names import DEMO
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.serving import Endpoint, serve, wait_for

AGENTS, LEAST_SHARE = 4, 0.98
GREEDY = {
    "model": "demo",
    "temperature": 0,
    "max_tokens": 16,
    "reasoning_effort": "none",
    "thinking_budget": None,
}

PEAK_REPORTER = """
import signal, sys
def report(*_):
    print("MLX peak", sys.modules["mlx.core"].get_peak_memory(), file=sys.stderr, flush=True)
signal.signal(signal.SIGUSR1, report)
"""
"""The server's `sitecustomize`, since it does not publish that figure."""


@dataclass(frozen=True)
class Sizes:
    """An agent's conversation, in tokens."""

    system: int
    task: int
    tokens: int  # at its end
    turns: int

    @property
    def context(self) -> int:
        return self.tokens + self.tokens // 10


@dataclass(frozen=True)
class Answer:
    """A reply in company, and the tokens that the same request got alone."""

    reply: AgentReply
    alone: list[int]
    follow_up: bool


def tight_limit(context: int) -> float:
    """The --memory-limit at which requests and their cache get a context and a half."""
    checkpoint = Checkpoint.open(EngineOptions(DEMO / "model", DEMO / "drafter", dtype="float32"), Kernels())

    def contexts(megabytes: int) -> float:
        try:
            plan = plan_memory(checkpoint, megabytes * 10**6, context, on_gpu=False)
        except CloverError:
            return 0
        return plan.sequences / plan.footprint.alone(context)

    return bisect_left(range(10_000), 1.5, key=contexts) / 1000


@contextmanager
def servers(context: int) -> Iterator[tuple[Endpoint, Endpoint]]:
    """In float32, since near-ties in 16 bits may fall differently in company."""
    flags = "--model", "demo", "--dtype", "float32", "--context", context
    with tempfile.TemporaryDirectory() as folder:
        other = shutil.copytree(DEMO / "model", Path(folder) / "other")
        Path(folder, "sitecustomize.py").write_text(PEAK_REPORTER)
        env = {"PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        tight = "--memory-limit", tight_limit(context), "--offer", other
        with serve(*flags, *tight, env=env) as server, serve(*flags, "--disk-cache", "off") as solo:
            yield server, solo


class Team:
    """Four agents, and the sub-agents that they start."""

    def __init__(self, server: Endpoint, solo: Endpoint, sizes: Sizes, seed: int) -> None:
        self.server, self.solo, self.sizes, self.rng = server, solo, sizes, random.Random(seed)
        sample = server.http.post("/tokenize", json={"prompt": " ".join(WORDS * 20)}).json()["tokens"]
        self.tokens_per_word = len(sample) / (20 * len(WORDS))
        self.system = self.message("system", sizes.system)
        self.histories = [[self.system, self.message("user", sizes.task)] for _ in range(AGENTS)]

    def message(self, role: str, tokens: float) -> Json:
        return {
            "role": role,
            "content": " ".join(self.rng.choices(WORDS, k=max(round(tokens / self.tokens_per_word), 1))),
        }

    def turn(self, number: int) -> list[Answer]:
        """A sub-agent starts from the system prompt, or from its parent's whole history."""
        requests = list(self.histories)
        if number % 3 == 1:
            parent = self.histories[number % AGENTS]
            task = self.message("user", self.sizes.task / 10)
            requests.append(
                [*parent, {"role": "assistant", "content": "ok"}, task] if number % 2 else [self.system, task]
            )

        def ask(index: int) -> AgentReply | None:
            body = GREEDY | {"messages": requests[index]}
            if number % 5 == 2 and index == number % AGENTS:
                chat(self.server, body, hang_up="prompt" if number % 2 else "reply")
            return chat(self.server, body)

        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(ask, range(len(requests))))
        answers = []
        for index, (messages, reply) in enumerate(zip(requests, replies, strict=True)):
            alone = chat(self.solo, GREEDY | {"messages": messages})
            assert reply and alone
            answers.append(Answer(reply, alone.tokens, follow_up=number > 0 and index < AGENTS))
            left = (self.sizes.tokens - reply.prompt_tokens) / max(self.sizes.turns - number - 1, 1)
            messages += [
                {"role": "assistant", "content": reply.message["content"]},
                self.message("user", left - 20),
            ]
        return answers

    def play(self) -> Iterator[list[Answer]]:
        http = self.server.http
        for number in range(self.sizes.turns):
            if number == self.sizes.turns // 3:
                http.post("/api/generate", json={"model": "demo", "keep_alive": 0}).raise_for_status()
                wait_for(lambda: not http.get("/api/ps").json()["models"])
            if number == 2 * self.sizes.turns // 3:
                http.post(
                    "/v1/completions", json={"model": "other", "prompt": "a", "max_tokens": 1}
                ).raise_for_status()
            yield self.turn(number)


def array_peak(server: Endpoint) -> int:
    def printed() -> list[str]:
        return re.findall(r"MLX peak (\d+)\n", server.command.stderr)

    before = len(printed())
    server.command.process.send_signal(signal.SIGUSR1)
    return int(wait_for(lambda: printed()[before:])[0])


def report(answers: list[Answer], plan: float, arrays: float, process: float) -> bool:
    """Prints the claims, and returns whether they hold. The peak of the `process` is without the interpreter."""
    equal = sum(each.reply.tokens == each.alone for each in answers)
    replies = [each.reply for each in answers if each.follow_up]
    share = sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)
    longest = max(reply.prompt_tokens for reply in replies)
    claims = {
        f"{equal} of {len(answers)} replies equal those given alone": equal == len(answers),
        f"{share:.2%} of {len(replies)} follow-ups' tokens were cached; the longest had {longest}": share
        >= LEAST_SHARE,
        f"arrays peaked at {arrays / 1e6:.0f} MB of the plan's {plan / 1e6:.0f} MB": arrays <= plan,
        f"the process peaked at {process / 1e6:.0f} MB beside the interpreter": process <= plan + HOST_BYTES,
    }
    for claim, holds in claims.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}.")
    return all(claims.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=60, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100_000, help="for each agent (default: %(default)s)")
    parser.add_argument("--turns", type=int, default=100, help="for each agent (default: %(default)s)")
    args = parser.parse_args()
    sizes, start = Sizes(args.tokens // 5, args.tokens // 20, args.tokens, args.turns), time.monotonic()
    answers: list[Answer] = []
    with servers(sizes.context) as (server, solo):
        plan, weights = (printed_bytes(server.command.stderr, label) for label in ("Of", "weights take"))
        interpreter = gauges(server)["clover_memory_bytes"] - weights
        print(f"The plan is {plan / 1e6:.0f} MB, beside {interpreter / 1e6:.0f} MB for the interpreter.")
        turns = (
            (team, *turn) for team in count() for turn in enumerate(Team(server, solo, sizes, team).play())
        )
        for seed, number, turn in turns:
            answers += turn
            minutes, peak = (
                (time.monotonic() - start) / 60,
                gauges(server)["clover_memory_peak_bytes"] - interpreter,
            )
            cached = " ".join(f"{each.reply.cached_tokens}/{each.reply.prompt_tokens}" for each in turn)
            differs = "  DIFFERS" * any(each.reply.tokens != each.alone for each in turn)
            peaks = f"arrays {array_peak(server) / 1e6:.0f} MB, process {peak / 1e6:.0f}"
            print(f"{minutes:5.1f} min  {peaks}  cached {cached}{differs}", flush=True)
            if (seed or number == sizes.turns - 1) and minutes >= args.minutes:
                break
        return 0 if report(answers, plan, array_peak(server), peak) else 1


if __name__ == "__main__":
    sys.exit(main())
