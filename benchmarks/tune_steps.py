"""Take training steps at the true shape of Clover's drafter, as `tune-drafter` does, and report peak memory.

    python benchmarks/make_pack.py OUT --layers 8
    python benchmarks/tune_steps.py OUT

Training reads only the target's embedding and head, but eight layers give the drafter its eight aux layers.
Samples are random. On Linux, put OpenBLAS in LD_PRELOAD, or a pass takes twenty minutes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from clover_serve.core import EngineOptions
from clover_serve.training.fit import Recipe, Trainer
from clover_serve.training.samples import Sample
from clover_serve.util import machine
from clover_serve.weights.files import open_tensors

SAMPLES = 8


def random_sample(path: Path, prompt: int, reply: int, width: int, rng: np.random.Generator) -> Sample:
    tokens = rng.integers(200_000, size=prompt + reply, dtype=np.int32)
    aux_hidden = mx.array(rng.standard_normal((tokens.size, width), dtype=np.float32))
    return Sample.write(path, tokens, prompt, aux_hidden)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--passes", type=int, help="cut each step to this many; they are held one at a time")
    parser.add_argument("--prompt", type=int, default=128, help="tokens; the drafter sees up to 2047")
    parser.add_argument("--reply", type=int, default=1024, help="tokens")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    options = EngineOptions(args.pack / "model", args.pack / "drafter")
    width = open_tensors(args.pack / "drafter")["fc.weight"].shape[1]

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        samples = [random_sample(work / str(n), args.prompt, args.reply, width, rng) for n in range(SAMPLES)]
        trainer = Trainer(options, samples, Recipe(epochs=100, rank=32), work)
        trained = sum(array.size for array in trainer.state["changes"].values())
        print(f"{trained / 1e6:.1f} M trained values, over {trainer.student.tokens.size} rows of the head.")
        batches_of = trainer.sampler.step
        trainer.sampler.step = lambda step: batches_of(0)[
            : args.passes
        ]  # the same blocks, so the loss must fall
        for step in range(args.steps):
            start, loss = time.perf_counter(), trainer.step()
            print(f"Step {step + 1}: loss {loss:.4f}, {time.perf_counter() - start:.1f} s", flush=True)
        trainer.student.save(trainer.state["changes"], work / "drafter")
    print(f"Peak memory: {mx.get_peak_memory() / 1e9:.2f} GB in MLX's arrays, ", end="")
    print(f"{machine.memory_use().peak / 1e9:.2f} GB in the process.")


if __name__ == "__main__":
    main()
