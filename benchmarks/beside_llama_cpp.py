"""Time the cpu kernels beside the benchmarks of llama.cpp and ik_llama.cpp, on the same weights.

    python benchmarks/make_pack.py OUT --layers 8 --gguf OUT/model.gguf
    python -m benchmarks.beside_llama_cpp OUT --llama-cpp FOLDER --ik-llama-cpp FOLDER [--plot FILE] [TEST ...]

Each FOLDER holds llama-bench and llama-batched-bench. A test is one of these, with any number:

    decode:0     plain decoding, after so many tokens
    verify:5     a cycle of so many rows, against a prompt of that length (llama-bench makes one row's logits)
    streams:4    plain decoding of so many sequences, in total
    prefill:256  a prompt of so many tokens
    turn:16384   both a prefill and the decoding after it, in the time of one

ik_llama.cpp's llama-batched-bench feeds token 0 to every row, so that all use the same experts. Before building it,
put `std::rand() % 50000` in place of that 0 in each `common_batch_add`, as llama.cpp's own does.

The engines take turns. Short tests have a round to warm up. Our times are the client's, and include sampling.
"""

import argparse
import csv
import os
import queue
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.rounds import spread
from clover_serve.core import EngineOptions, Event, Failed, Request, SamplingParams, Tokens
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.engine import Engine
from clover_serve.engine.startup.warmup import DummyDrafter, Warmup
from clover_serve.kernels.cpu import build, thread_count
from clover_serve.kernels.cpu.layout import wait_for_huge_pages
from clover_serve.util.errors import CloverError
from clover_serve.util.machine import chip

USUAL_TESTS = ("decode:0", "verify:5", "streams:4", "streams:8", "prefill:256")
TOKENS = 32  # decoded in a round
PASSES = 8  # of several rows or streams, in a round
SHORT_PROMPT, LONG_PROMPT = 4, 4096
SPACER = 63
"""llama-batched-bench times a prompt from its start, so it is suspended in one of this length, which is not counted."""

OURS, IK = "clover-serve", "ik_llama.cpp"
LABELS = {
    "decode": "decoding\nafter {:,} tokens",
    "verify": "a verify\nof {} rows",
    "streams": "{} streams",
    "prefill": "prefill\nof {:,} tokens",
}

Rates = Iterator[float]
"""Tokens a second. Each is measured when it is asked for."""

Results = dict[str, list[float]]
"""By engine: its rate in each round of a test."""


class Test(NamedTuple):
    kind: str
    size: int

    @classmethod
    def parse(cls, text: str) -> "Test":
        kind, _, size = text.partition(":")
        least = {"decode": 0, "verify": 1, "streams": 1, "prefill": 1, "turn": SPACER + 1}.get(kind)
        if least is None or not size.isdecimal() or int(size) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a test, such as {', '.join(USUAL_TESTS)}")
        return cls(kind, int(size))

    def __str__(self) -> str:
        return f"{self.kind}:{self.size}"

    @property
    def parts(self) -> list["Test"]:
        """What each round measures, in order."""
        return [Test("prefill", self.size), Test("decode", self.size)] if self.kind == "turn" else [self]

    @property
    def warm_ups(self) -> int:
        return int(self.size < LONG_PROMPT)


def random_prompt(length: int) -> list[int]:
    return random.choices(range(50_000), k=length)


def token_times(engine: Engine, prompts: list[list[int]], count: int) -> list[float]:
    """When each of the last prompt's first `count` tokens arrives. It shares every pass with all the others."""
    events: queue.SimpleQueue[tuple[int, float, Event]] = queue.SimpleQueue()
    plain = {"temperature": 0, "presence_penalty": 0, "repetition_penalty": 1, "ignore_eos": True}
    params = SamplingParams(max_tokens=count if len(prompts) == 1 else None, **plain)
    jobs = [
        engine.submit(
            Request(tuple(prompt), params), lambda event, i=i: events.put((i, time.perf_counter(), event))
        )
        for i, prompt in enumerate(prompts)
    ]
    times: list[float] = []
    while len(times) < count:
        index, now, event = events.get()
        if isinstance(event, Failed):
            raise CloverError(event.message)
        if isinstance(event, Tokens) and index == len(jobs) - 1:
            times += [now] * len(event.ids)
    if len(jobs) > 1 and engine.stats.running < len(jobs):
        raise CloverError(f"Only {engine.stats.running} of {len(jobs)} streams fit in memory.")
    for job in jobs:
        job.cancel()
    while engine.stats.running:
        time.sleep(0.01)
    return times


def our_rates(engine: Engine, test: Test) -> Rates:
    context = random_prompt(max(test.size, SHORT_PROMPT))  # after the first round, the prefix cache has it
    while True:
        if test.kind == "decode":
            times = token_times(engine, [context], TOKENS + 1)
            yield TOKENS / (times[-1] - times[0])
        elif test.kind == "streams":
            times = token_times(engine, [random_prompt(SHORT_PROMPT) for _ in range(test.size)], PASSES + 1)
            yield test.size * PASSES / (times[-1] - times[0])
        elif test.kind in ("prefill", "turn"):
            start = time.perf_counter()
            times = token_times(engine, [random_prompt(test.size)], 1 + TOKENS * (test.kind == "turn"))
            yield test.size / (times[0] - start)
            yield from [TOKENS / (times[-1] - times[0])] if times[1:] else []
        else:  # no request can ask for drafts that cost nothing
            warmup = Warmup(engine._decoders)
            seq = warmup.started(SHORT_PROMPT, False, Drafter(), warmup.decoders.sampler.exact)
            start = time.perf_counter()
            warmup.cycles(seq, DummyDrafter(test.size, test.size), PASSES)
            yield test.size * PASSES / (time.perf_counter() - start)


def llama_command(args: argparse.Namespace, peer: str, test: Test) -> list[str]:
    """It prints a line for each round. ik_llama.cpp repacks its weights, which is its fastest setting."""

    def rounds(value: object) -> str:
        return ",".join([str(value)] * (args.rounds + test.warm_ups))

    decode, cold = f"-n {rounds(TOKENS)} -d {test.size}", "--no-warmup"
    if peer == IK:
        after_prompt = "-n 0" + f" -gp {test.size},{TOKENS}" * (args.rounds + test.warm_ups)
        decode, cold = after_prompt if test.size else f"-n {rounds(TOKENS)}", "-w 0"
    flags = {
        "decode": f"-p 0 {decode} -r 1 -o csv",
        "verify": f"-p {rounds(test.size)} -n 0 -r {PASSES} -o csv",
        "prefill": f"-p {rounds(test.size)} -n 0 -r 1 {cold} -o csv",
        "streams": f"-npp {SHORT_PROMPT} -ntg {PASSES} -npl {rounds(test.size)} -c {256 * test.size}",
        "turn": f"-npp {rounds(f'{SPACER},{test.size}')} -ntg {TOKENS} -npl 1 -c {test.size + 256}",
    }[test.kind]
    program, repack = ("llama-batched-bench", "-rtr") if "-npl" in flags else ("llama-bench", "-rtr 1")
    flags += f" -t {thread_count()} {repack if peer == IK else ''}"
    return [str(args.peers[peer] / program), "-m", str(args.pack.resolve() / "model.gguf"), *flags.split()]


def llama_rates(command: list[str], test: Test) -> Rates:
    """Between rounds the process is suspended, in the untimed work that opens the next."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    log, columns = "", []
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, **output) as process:
        try:
            for line in process.stdout:
                log += line
                if line.startswith("build_commit,"):
                    columns = line.strip().split(",")
                    continue
                if columns and line.startswith('"'):
                    rates = [next(csv.reader([line]))[columns.index("avg_ts")]]
                elif re.fullmatch(r"(\|[ \d.]+){10}\|\s*", line):  # a row of llama-batched-bench's table
                    if int(line.split("|")[1]) == SPACER:
                        continue
                    rates = [line.split("|")[6 if part.kind == "prefill" else 8] for part in test.parts]
                else:
                    continue
                process.send_signal(signal.SIGSTOP)
                yield from map(float, rates)
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
    raise CloverError(f"{command[0]} ended early:\n{log[-2000:]}")


def started_engine(pack: Path, tests: list[Test]) -> Engine:
    context = max(test.size for test in tests) + 256
    engine = Engine(EngineOptions(pack / "model", decode="causal", kernels="cpu", context=context))
    engine.start()
    wait_for_huge_pages()
    return engine


def measure(args: argparse.Namespace, test: Test, engines: dict[str, Rates]) -> Results:
    """The engines take turns, a round at a time. A round's parts follow each other in the results."""
    first, end = (count * len(test.parts) for count in (test.warm_ups, test.warm_ups + args.rounds))
    with ExitStack() as stack:
        turns = zip(*(stack.enter_context(closing(rates)) for rates in engines.values()), strict=True)
        rounds = list(islice(turns, first, end))
    return dict(zip(engines, map(list, zip(*rounds, strict=True)), strict=True))


def race(args: argparse.Namespace) -> Iterator[Results]:
    """For each test. With `--apart`, each peer has run before our model is loaded."""
    peers = [
        {peer: llama_rates(llama_command(args, peer, test), test) for peer in args.peers}
        for test in args.tests
    ]
    earlier: list[Results] = [{} for _ in args.tests]
    for test, waiting, results in zip(args.tests, peers, earlier, strict=True):
        while args.apart and waiting:
            results |= measure(args, test, dict([waiting.popitem()]))
    with closing(started_engine(args.pack, args.tests)) as engine:
        for test, waiting, results in zip(args.tests, peers, earlier, strict=True):
            yield results | measure(args, test, {OURS: our_rates(engine, test)} | waiting)


def ratios(results: Results, peer: str) -> list[float]:
    return [ours / theirs for ours, theirs in zip(results[OURS], results[peer], strict=True)]


def table_row(test: Test, results: Results, peers: list[str]) -> str:
    """Median rates, then median ratios with their ranges."""
    cells = [f"{statistics.median(results[name]):.1f}" for name in (OURS, *peers)]
    cells += [spread(ratios(results, peer)) for peer in peers]
    return f"| {test} | {' | '.join(cells)} |"


def plot(by_test: dict[Test, Results], peers: list[str], file: Path) -> None:
    """Each engine's speed as a multiple of the faster peer's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, names = figure.subplots(), [OURS, *peers]
    fastest = [max(peers, key=lambda peer: statistics.median(each[peer])) for each in by_test.values()]
    for index, (name, colour) in enumerate(zip(names, ("#2e7d46", "#b8bcc2", "#70757c"), strict=False)):
        speeds = [
            statistics.median(own / best for own, best in zip(each[name], each[peer], strict=True))
            for each, peer in zip(by_test.values(), fastest, strict=True)
        ]
        places = [place + 0.27 * (index - len(peers) / 2) for place in range(len(speeds))]
        axes.bar_label(axes.bar(places, speeds, 0.25, label=name, color=colour), fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(by_test)), [LABELS[test.kind].format(test.size) for test in by_test])
    axes.set(
        ylabel="speed; the faster peer is 1", title=f"On {thread_count()} cores of an {chip()}, not on a Mac"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(file, dpi=110)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote, with model.gguf")
    parser.add_argument("tests", nargs="*", type=Test.parse, default=[*map(Test.parse, USUAL_TESTS)])
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    usable = build.usable_instruction_sets()
    parser.add_argument(
        "--instruction-set", choices=usable, default=usable[0], help="ours; default: %(default)s"
    )
    parser.add_argument("--apart", action="store_true", help="take no turns, if memory holds only one engine")
    args = parser.parse_intermixed_args()
    if args.rounds < 1:
        parser.error("--rounds must be above 0")
    if not (args.pack / "model.gguf").is_file():
        parser.error(f"{args.pack} has no model.gguf; make_pack.py --gguf writes one")
    folders = {"llama.cpp": args.llama_cpp, IK: args.ik_llama_cpp}
    args.peers = {peer: folder.resolve() for peer, folder in folders.items() if folder}
    for peer, test in product(args.peers, args.tests):
        if not os.access(program := llama_command(args, peer, test)[0], os.X_OK):
            parser.error(f"{program} is not a program")
    return args


def main() -> None:
    args = parse()
    build.INSTRUCTION_SETS = {args.instruction_set: build.INSTRUCTION_SETS[args.instruction_set]}
    print(f"{chip()}, {args.instruction_set}, {thread_count()} threads, {args.rounds} rounds\n")
    peers, by_test = list(args.peers), {}
    columns = ["tok/s", OURS, *peers, *(f"Ratio to {peer}" for peer in peers)]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    with closing(race(args)) as measured:
        for test, results in zip(args.tests, measured, strict=True):
            for index, part in enumerate(test.parts):
                by_test[part] = {name: rates[index :: len(test.parts)] for name, rates in results.items()}
                print(table_row(part, by_test[part], peers), flush=True)
    if args.plot and peers:
        plot(by_test, peers, args.plot)


if __name__ == "__main__":
    try:
        main()
    except CloverError as error:
        sys.exit(str(error))
