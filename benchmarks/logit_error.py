"""How far 16-bit activations, rounded to 8 bits for the products, move the logits; and llama.cpp's beside them.

    python -m benchmarks.logit_error OUT --llama-python PYTHON

OUT is from `make_pack.py OUT --gguf OUT/model.gguf`, so both engines hold the same weights. The truth is our
float32 run, which rounds nothing.
"""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from clover_serve.core import EngineOptions, Precision
from clover_serve.engine import startup
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.weights.checkpoint import Checkpoint

TOKENS = random.Random(0).choices(range(100_000), k=512)

LLAMA_PROGRAM = """
import sys, llama_cpp, numpy
gguf, out, *ids = sys.argv[1:]
model = llama_cpp.Llama(gguf, n_ctx=len(ids), n_batch=len(ids), logits_all=True, verbose=False)
model.eval(list(map(int, ids)))
numpy.save(out, model.scores)
"""


def our_logits(model: Path, dtype: Precision) -> np.ndarray:
    options = EngineOptions(model, kernels="cpu", dtype=dtype)
    target = startup.load(Checkpoint.open(options, startup.start_kernels(options)), options)[0].target
    [output] = target.run([Segment(target, target.new_state(len(TOKENS)), "prefill", int32(*TOKENS), 0)])
    return np.array(output.logits.astype(mx.float32))


def llama_logits(gguf: Path, python: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "logits.npy"
        subprocess.run([python, "-c", LLAMA_PROGRAM, gguf, out, *map(str, TOKENS)], check=True)
        return np.load(out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path)
    parser.add_argument("--llama-python", required=True, help="an interpreter with llama-cpp-python")
    args = parser.parse_args()
    found = {"llama.cpp": llama_logits(args.pack / "model.gguf", args.llama_python)}
    found["clover-serve"] = our_logits(args.pack / "model", "bfloat16")
    truth = our_logits(args.pack / "model", "float32")
    print(f"{len(TOKENS)} positions; the logits' own RMS is {np.sqrt(np.mean(truth**2)):.3f}.")
    for name, logits in found.items():
        squares, same = np.mean((logits - truth) ** 2, axis=-1), logits.argmax(-1) == truth.argmax(-1)
        errors = (
            f"RMS error {np.mean(squares) ** 0.5:.4f}, at the median position {np.median(squares) ** 0.5:.4f}"
        )
        print(f"{name:13} {errors}, same top token at {np.mean(same):.0%}")


if __name__ == "__main__":
    main()
