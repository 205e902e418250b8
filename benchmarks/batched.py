"""Total decoding throughput at 1 to 128 streams, beside llama.cpp's batched decoding on the same weights.

    python benchmarks/make_pack.py OUT --layers 8 --gguf OUT/model.gguf
    python benchmarks/batched.py OUT --llama-python PYTHON

Both sides decode greedily, without drafts, from different random prompts. A figure is the number of streams
over the median time of a step. The sides take turns, each in a process of its own, which is this file again.
The table has the medians of the rounds.
"""

import argparse
import itertools
import json
import os
import queue
import random
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

STREAMS = (1, 2, 4, 8, 32, 128)
PROMPT = 4
ROUNDS = 5


def steps_for(streams: int) -> int:
    return max(96 // streams, 8)


def prompts(streams: int) -> list[list[int]]:
    rng = random.Random(streams)
    return [rng.choices(range(50_000), k=PROMPT) for _ in range(streams)]


def throughput(streams: int, moments: list[float]) -> float:
    return streams / statistics.median(after - before for before, after in itertools.pairwise(moments))


def run_ours(pack: Path) -> list[float]:
    from clover_serve.core import EngineOptions, Request, SamplingParams
    from clover_serve.engine import Engine

    def measure(streams: int) -> float:
        events: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        plain = {"temperature": 0, "presence_penalty": 0, "repetition_penalty": 1, "ignore_eos": True}
        jobs = [
            engine.submit(
                Request(tuple(prompt), SamplingParams(**plain)),
                lambda _, i=i: events.put((i, time.perf_counter())),
            )
            for i, prompt in enumerate(prompts(streams))
        ]
        moments: list[float] = []  # the last to start shares each of its passes with all the others
        while len(moments) <= steps_for(streams):
            index, now = events.get()
            moments += [now] * (index == streams - 1)
        running = engine.stats.running
        for job in jobs:
            job.cancel()
        if running != streams:
            sys.exit(f"Only {running} of {streams} streams fit in memory.")
        return throughput(streams, moments)

    with closing(Engine(EngineOptions(pack / "model", decode="causal", context=256))) as engine:
        engine.start()
        return [measure(streams) for streams in STREAMS]


def run_llama_cpp(pack: Path) -> list[float]:
    import llama_cpp as c
    import numpy as np

    c.llama_backend_init()
    model = c.llama_model_load_from_file(os.fsencode(pack / "model.gguf"), c.llama_model_default_params())
    vocabulary = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

    def measure(streams: int) -> float:
        options = c.llama_context_default_params()
        options.n_seq_max, options.n_ctx = streams, 256 * streams
        options.n_threads = options.n_threads_batch = os.cpu_count()
        context, batch = c.llama_init_from_model(model, options), c.llama_batch_init(streams, 0, 1)
        fed, moments = prompts(streams), []
        for position in range(PROMPT + steps_for(streams)):
            batch.n_tokens = streams
            for i, tokens in enumerate(fed):
                batch.token[i], batch.pos[i], batch.logits[i] = tokens[position], position, True
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, i
            if status := c.llama_decode(context, batch):
                sys.exit(f"llama_decode returned {status}")
            if position >= PROMPT - 1:
                logits = np.ctypeslib.as_array(c.llama_get_logits(context), (streams, vocabulary))
                for tokens, token in zip(fed, logits.argmax(axis=1).tolist(), strict=True):
                    tokens.append(token)
                moments.append(time.perf_counter())
        c.llama_free(context)
        return throughput(streams, moments)

    return [measure(streams) for streams in STREAMS]


SIDES = {"clover-serve": run_ours, "llama.cpp": run_llama_cpp}


def run_side(side: str, python: str, pack: Path) -> list[float]:
    run = subprocess.run([python, __file__, pack, "--side", side], capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"The {side} side failed:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--llama-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(SIDES[args.side](args.pack)))
        return
    pythons = dict(zip(SIDES, (sys.executable, args.llama_python), strict=True))
    rounds = [[run_side(side, python, args.pack) for side, python in pythons.items()] for _ in range(ROUNDS)]
    print("streams  clover-serve  times one  llama.cpp  ratio (range)")
    for index, streams in enumerate(STREAMS):
        rows = [(a[index], a[index] / a[0], b[index], a[index] / b[index]) for a, b in rounds]
        ours, gain, theirs, ratio = map(statistics.median, zip(*rows, strict=True))
        spread = f"{min(row[-1] for row in rows):.2f}-{max(row[-1] for row in rows):.2f}"
        print(f"{streams:7} {ours:13.1f} {gain:10.2f} {theirs:10.1f} {ratio:6.2f} ({spread})")


if __name__ == "__main__":
    main()
