"""Time plain decoding and prefill on the CPU, beside llama.cpp and optionally mlx-lm, on the same weights.

    python benchmarks/make_pack.py OUT --gguf OUT/model.gguf
    python benchmarks/beside_llama_cpp.py --model OUT/model --gguf OUT/model.gguf --llama-python PYTHON
    python benchmarks/beside_llama_cpp.py --gguf OUT/model.gguf --llama-python PYTHON --logits 1,2,3 FILE.npy

PYTHON is an interpreter with llama-cpp-python compiled for this machine. Each engine runs alone in a process
of its own, which is this file again; so each side imports what it needs only when it runs.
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
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

Figures = dict[str, float]

VERIFY_ROWS = 5
PASSES = 4  # of each width, in every repeat
MLX_LM_TOKENS = 2  # its CPU products are scalar, and a token can take many seconds


def prompts(args: argparse.Namespace, vocabulary: int) -> Iterator[list[int]]:
    """The same for every engine, and new for every repeat. The first is a warm-up that pages the weights in."""
    for repeat in range(args.repeats + 1):
        yield random.Random(repeat).choices(range(vocabulary), k=args.prefill)


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def run_ours(args: argparse.Namespace) -> list[Figures]:
    from clover_serve.core import EngineOptions, Event, Failed, Request, SamplingParams
    from clover_serve.engine import Engine
    from clover_serve.util.errors import CloverError

    def generate(prompt: list[int]) -> Figures:
        greedy = {"temperature": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
        events: queue.SimpleQueue[tuple[float, Event]] = queue.SimpleQueue()
        start, times = time.perf_counter(), []
        request = Request(tuple(prompt), SamplingParams(max_tokens=args.decode + 1, **greedy))
        engine.submit(request, lambda event: events.put((time.perf_counter(), event)))
        while len(times) <= args.decode:
            now, event = events.get()
            if isinstance(event, Failed):
                raise CloverError(event.message)
            times += [now] * len(event.ids)
        decoded = sum(moment > times[0] for moment in times)
        return {"prefill": len(prompt) / (times[0] - start), "decode": decoded / (times[-1] - times[0])}

    os.environ["CLOVER_THREADS"] = str(args.threads)
    context = args.prefill + args.decode + 1
    try:
        with closing(
            Engine(EngineOptions(args.model, decode="causal", kernels="cpu", context=context))
        ) as engine:
            engine.start()
            return [generate(prompt) for prompt in prompts(args, engine.info.vocab_size)][1:]
    except CloverError as error:
        sys.exit(str(error))


class LlamaCpp:
    """llama.cpp running one sequence, through the C interface, where a pass chooses the rows that get logits."""

    def __init__(self, args: argparse.Namespace, context: int) -> None:
        import llama_cpp

        self.c, self.position = llama_cpp, 0
        threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
        self.llama = llama_cpp.Llama(str(args.gguf), n_ctx=context, n_batch=context, verbose=False, **threads)
        self.batch = llama_cpp.llama_batch_init(context, 0, 1)

    def reset(self) -> None:
        self.c.llama_memory_clear(self.c.llama_get_memory(self.llama.ctx), True)
        self.position = 0

    def run(self, tokens: list[int], rows: int = 1) -> Any:
        """The logits of the last `rows` tokens, [rows, vocabulary], valid until the next pass."""
        import numpy as np

        batch = self.batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self.position + i, i >= len(tokens) - rows
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := self.c.llama_decode(self.llama.ctx, batch):
            sys.exit(f"llama_decode returned {status}; check that the token ids are in the vocabulary")
        self.position += len(tokens)
        return np.ctypeslib.as_array(self.c.llama_get_logits(self.llama.ctx), (rows, self.llama.n_vocab()))


def run_llama_cpp(args: argparse.Namespace) -> list[Figures]:
    model = LlamaCpp(args, context=args.prefill + args.decode + PASSES * (VERIFY_ROWS + 1))

    def generate(prompt: list[int]) -> Figures:
        model.reset()
        start = time.perf_counter()
        token = int(model.run(prompt).argmax())
        first = time.perf_counter()
        for _ in range(args.decode):
            token = int(model.run([token]).argmax())
        last = time.perf_counter()
        ratios = []
        for _ in range(PASSES):  # every row of a verify needs its logits
            wide = random.Random(model.position + token).choices(range(model.llama.n_vocab()), k=VERIFY_ROWS)
            ratios.append(seconds(model.run, wide, VERIFY_ROWS) / seconds(model.run, wide[:1]))
        rates = {"prefill": len(prompt) / (first - start), "decode": args.decode / (last - first)}
        return rates | {"wide_pass": statistics.median(ratios)}

    return [generate(prompt) for prompt in prompts(args, model.llama.n_vocab())][1:]


def dump_logits(args: argparse.Namespace) -> list[Figures]:
    import numpy as np

    ids, path = args.logits
    tokens = [int(token) for token in ids.split(",")]
    model = LlamaCpp(args, context=max(len(tokens), 32))  # it owns the logits' memory
    np.save(path, model.run(tokens, rows=len(tokens)))
    return []


def run_mlx_lm(args: argparse.Namespace) -> list[Figures]:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from clover_serve.bench.mlx_lm_view import write_view

    mx.set_default_device(mx.cpu)
    with tempfile.TemporaryDirectory() as view:
        write_view(args.model, Path(view))
        model, _ = load_model(Path(view), trust_remote_code=True)
    cache, token, restore_positions = model.make_cache(), 0, []
    for _ in range(MLX_LM_TOKENS + 1):
        token = model(mx.array([[token]]), cache=cache).argmax().item()
        restore_positions.append(time.perf_counter())
    return [{"decode": 1 / (end - start)} for start, end in itertools.pairwise(restore_positions)]


SIDES = {"clover-serve": run_ours, "llama.cpp": run_llama_cpp, "mlx-lm": run_mlx_lm, "logits": dump_logits}


def in_own_process(side: str, python: str) -> list[Figures]:
    print(f"Running {side}", file=sys.stderr)
    try:
        output = subprocess.check_output([python, __file__, *sys.argv[1:], "--side", side], text=True)
    except OSError as error:
        sys.exit(f"Cannot run {python} ({error.strerror}). Check --llama-python.")
    except subprocess.CalledProcessError as error:
        sys.exit(f"The {side} side ended with status {error.returncode}; see above.")
    return json.loads(output.splitlines()[-1])


def summary(results: dict[str, list[Figures]]) -> Iterator[str]:
    """Medians with their ranges, and our median as a multiple of each other engine's."""
    for test in ("decode", "prefill"):
        rates = {side: [run[test] for run in runs] for side, runs in results.items() if test in runs[0]}
        for side, values in rates.items():
            median = statistics.median(values)
            line = f"{test:8}{side:13}{median:8.2f} tok/s ({min(values):.2f}-{max(values):.2f})"
            ratio = statistics.median(rates["clover-serve"]) / median
            yield line if side == "clover-serve" else f"{line}  clover-serve is {ratio:.2f} times this"
    wide = statistics.median(run["wide_pass"] for run in results["llama.cpp"])
    yield f"llama.cpp's {VERIFY_ROWS}-row pass takes {wide:.2f} times its 1-row pass"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, help="the pack's folder")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--llama-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--prefill", type=int, default=256, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("--decode", type=int, default=32, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("--mlx-lm", action="store_true", help=f"also time {MLX_LM_TOKENS} tokens of mlx-lm")
    parser.add_argument("--logits", nargs=2, metavar=("IDS", "FILE"), help="only save llama.cpp's logits")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.threads, args.repeats, args.prefill, args.decode) < 1:
        parser.error("--threads, --repeats, --prefill and --decode must be above 0")
    if not args.gguf.is_file():
        parser.error(f"{args.gguf} is not a file; make_pack.py --gguf writes one")
    if args.logits and not all(token.isdecimal() for token in args.logits[0].split(",")):
        parser.error("--logits takes token ids joined by commas, then a file")
    if not args.logits and not args.model:
        parser.error("give --model, or --logits")
    return args


def main() -> None:
    args = parse()
    if args.side:
        print(json.dumps(SIDES[args.side](args)))
    elif args.logits:
        in_own_process("logits", args.llama_python)
    else:
        from clover_serve.util.machine import chip

        pythons = {"llama.cpp": args.llama_python, "clover-serve": sys.executable}
        pythons |= {"mlx-lm": sys.executable} if args.mlx_lm else {}
        results = {side: in_own_process(side, python) for side, python in pythons.items()}
        print(f"{chip()}, {args.threads} threads; {args.prefill} prompt tokens, then {args.decode} decoded")
        print(*summary(results), sep="\n")


if __name__ == "__main__":
    main()
