"""Time the cpu kernels beside llama.cpp's own benchmarks, on the same weights.

    python benchmarks/make_pack.py OUT --layers 8 --gguf OUT/model.gguf
    python -m benchmarks.beside_llama_cpp OUT --llama-bin FOLDER [TEST ...]

FOLDER holds llama-bench and llama-batched-bench. A test is one of these, with any number:

    decode:0     plain decoding, after so many tokens
    verify:5     a cycle of so many rows, against a prompt of that length (llama-bench makes one row's logits)
    streams:4    plain decoding of so many sequences, in total
    prefill:256  a prompt of so many tokens

The engines take turns, after a round to warm up. Our times are the client's, and include sampling.
"""

import argparse
import json
import os
import queue
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
SHORT_PROMPT = 4

Rates = Iterator[float]
"""Tokens a second. Each is measured when it is asked for."""


class Test(NamedTuple):
    kind: str
    size: int

    @classmethod
    def parse(cls, text: str) -> "Test":
        kind, _, size = text.partition(":")
        least = {"decode": 0, "verify": 1, "streams": 1, "prefill": 1}.get(kind)
        if least is None or not size.isdecimal() or int(size) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a test, such as {', '.join(USUAL_TESTS)}")
        return cls(kind, int(size))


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
        elif test.kind == "prefill":
            start = time.perf_counter()
            yield test.size / (token_times(engine, [random_prompt(test.size)], 1)[0] - start)
        else:  # no request can ask for drafts that cost nothing
            warmup = Warmup(engine._decoders)
            seq = warmup.started(SHORT_PROMPT, False, Drafter(), warmup.decoders.sampler.exact)
            start = time.perf_counter()
            warmup.cycles(seq, DummyDrafter(test.size, test.size), PASSES)
            yield test.size * PASSES / (time.perf_counter() - start)


def llama_command(args: argparse.Namespace, test: Test) -> list[str]:
    """It prints a line for each round."""

    def rounds(value: int) -> str:
        return ",".join([str(value)] * (args.rounds + 1))

    flags = {
        "decode": f"-p 0 -n {rounds(TOKENS)} -d {test.size} -r 1 -o jsonl",
        "verify": f"-p {rounds(test.size)} -n 0 -r {PASSES} -o jsonl",
        "prefill": f"-p {rounds(test.size)} -n 0 -r 1 --no-warmup -o jsonl",
        "streams": f"-npp {SHORT_PROMPT} -ntg {PASSES} -npl {rounds(test.size)} -c {256 * test.size}"
        " --output-format jsonl",
    }
    program = args.llama_bin / ("llama-batched-bench" if test.kind == "streams" else "llama-bench")
    return [
        str(program),
        "-m",
        str(args.pack / "model.gguf"),
        "-t",
        str(thread_count()),
        *flags[test.kind].split(),
    ]


def llama_rates(command: list[str]) -> Rates:
    """Between rounds the process is suspended, in the untimed work that opens the next."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            for line in process.stdout:
                if line.startswith("{"):
                    process.send_signal(signal.SIGSTOP)
                    result = json.loads(line)
                    yield result.get("avg_ts") or result["speed_tg"]
                    process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
        log.seek(0)
        raise CloverError(f"{command[0]} ended early:\n{log.read()[-2000:]}")


def started_engine(pack: Path, tests: list[Test]) -> Engine:
    context = max(test.size for test in tests) + 256
    engine = Engine(EngineOptions(pack / "model", decode="causal", kernels="cpu", context=context))
    engine.start()
    wait_for_huge_pages()
    return engine


def in_turns(args: argparse.Namespace) -> Iterator[list[tuple[float, float]]]:
    """For each test, our rate and theirs in each round."""
    with closing(started_engine(args.pack, args.tests)) as engine:
        for test in args.tests:
            with closing(llama_rates(llama_command(args, test))) as theirs:
                yield list(islice(zip(our_rates(engine, test), theirs, strict=True), 1, args.rounds + 1))


def one_after_the_other(args: argparse.Namespace) -> Iterator[list[tuple[float, float]]]:
    def measured(rates: Rates) -> list[float]:
        with closing(rates):
            return list(islice(rates, 1, args.rounds + 1))

    theirs = [measured(llama_rates(llama_command(args, test))) for test in args.tests]
    with closing(started_engine(args.pack, args.tests)) as engine:
        for test, rates in zip(args.tests, theirs, strict=True):
            yield list(zip(measured(our_rates(engine, test)), rates, strict=True))


def table_row(test: Test, pairs: list[tuple[float, float]]) -> str:
    """Medians, with their ranges."""
    columns = [*zip(*pairs, strict=True), [ours / theirs for ours, theirs in pairs]]
    cells = [f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})" for values in columns]
    return f"| {test.kind}:{test.size} | {' | '.join(cells)} |"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote, with model.gguf")
    parser.add_argument("tests", nargs="*", type=Test.parse, default=[*map(Test.parse, USUAL_TESTS)])
    parser.add_argument("--llama-bin", type=Path, required=True, metavar="FOLDER")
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
    for test in args.tests:
        if not os.access(program := llama_command(args, test)[0], os.X_OK):
            parser.error(f"{program} is not a program; check --llama-bin")
    return args


def main() -> None:
    args = parse()
    build.INSTRUCTION_SETS = {args.instruction_set: build.INSTRUCTION_SETS[args.instruction_set]}
    print(f"{chip()}, {args.instruction_set}, {thread_count()} threads, {args.rounds} rounds\n")
    print("| tok/s | clover-serve | llama.cpp | Ratio |\n|---|---|---|---|")
    with closing(one_after_the_other(args) if args.apart else in_turns(args)) as results:
        for test, pairs in zip(args.tests, results, strict=True):
            print(table_row(test, pairs), flush=True)


if __name__ == "__main__":
    try:
        main()
    except CloverError as error:
        sys.exit(str(error))
