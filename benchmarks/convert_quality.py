"""How far packs' predictions are from their checkpoint's, on text that calibration has not seen.

    python -m benchmarks.convert_quality CHECKPOINT PACK... [--plain]

The text is up to 512 tokens each of `eval`'s prose and code, and of two essays in Python's standard library.
Everything runs in float32. `--plain` adds the first pack's layout as `mx.quantize` rounds it.
"""

import argparse
import heapq
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np

from clover_serve.bench.quality.material import MATERIAL
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.convert.plan import pack_tensors
from clover_serve.convert.source import stored_tensors
from clover_serve.core import EngineOptions
from clover_serve.engine.startup import start_kernels
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.model.target import Target
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.files import open_tensors

TEXTS = (MATERIAL["prose"], MATERIAL["code"], heapq.__about__, topics["execmodel"])
TOKENS = 512
Passages = Sequence[Sequence[int]]


class Judge:
    """Prints a row for each model's logits, against the unquantized model's."""

    def __init__(self, passages: Passages, logits: Iterable[mx.array]) -> None:
        self.passages, self.truth = passages, list(map(log_softmax, logits))
        print(f"{'':24}{'KL':>8}{'same top':>10}{'perplexity':>12}   KL by text")
        self.row("unquantized", self.truth)

    def row(self, name: str, logits: Iterable[mx.array | np.ndarray]) -> None:
        divergences, same, losses = [], [], []
        for tokens, truth, ours in zip(self.passages, self.truth, map(log_softmax, logits), strict=True):
            divergences.append(np.einsum("ij,ij->i", np.exp(truth), truth - ours))
            same.append(truth.argmax(axis=1) == ours.argmax(axis=1))
            losses.append(-ours[np.arange(len(tokens) - 1), tokens[1:]])
        kl, agreement, loss = (np.concatenate(each).mean() for each in (divergences, same, losses))
        each = " ".join(f"{values.mean():.3f}" for values in divergences)
        print(f"{name:24}{kl:8.4f}{agreement:10.1%}{np.exp(loss):12.2f}   {each}", flush=True)


def log_softmax(logits: mx.array | np.ndarray) -> np.ndarray:
    values = np.array(logits)
    values -= values.max(axis=1, keepdims=True)
    values -= np.log(np.exp(values).sum(axis=1, keepdims=True))
    return values


def held_out(model: Path) -> Passages:
    tokenizer = Tokenizer.load(model)
    return [tokenizer.encode_quoted(tokenizer.quote(text))[:TOKENS] for text in TEXTS]


def load(model: Path) -> Target:
    options = EngineOptions(model, dtype="float32")
    checkpoint = Checkpoint.open(options, start_kernels(options))
    checkpoint.read()
    return checkpoint.target


def logits_of(target: Target, passages: Passages) -> Iterable[mx.array]:
    for tokens in passages:
        yield target.run([Segment(target, target.new_state(2 * TOKENS), "prefill", int32(*tokens), 0)])[
            0
        ].logits


def write_plain(checkpoint: Path, like: Path, out: Path) -> Path:
    shutil.copytree(like, out, ignore=shutil.ignore_patterns("*.safetensors*", "conversion.json"))
    tensors = open_tensors(like)
    for tensor in pack_tensors(stored_tensors(checkpoint)):
        names = [f"{tensor.name.removesuffix('.weight')}.{part}" for part in ("weight", "scales", "biases")]
        if names[1] in tensors:
            words, scales, width = tensors[names[0]], tensors[names[1]], tensor.shape[-1]
            values = mx.array(np.stack([run.matrix() for run in tensor.runs])).reshape(tensor.shape)
            parts = mx.quantize(
                values.astype(scales.dtype), width // scales.shape[-1], words.shape[-1] * 32 // width
            )
            mx.eval(parts)
            tensors.update(zip(names, parts, strict=True))
    mx.save_safetensors(str(out / "model.safetensors"), tensors)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("packs", type=Path, nargs="+")
    parser.add_argument("--plain", action="store_true")
    args = parser.parse_args()
    passages = held_out(args.checkpoint)
    judge = Judge(passages, logits_of(load(args.checkpoint), passages))
    for pack in args.packs:
        judge.row(pack.name, logits_of(load(pack), passages))
    if args.plain:
        with tempfile.TemporaryDirectory() as scratch:
            plain = write_plain(args.checkpoint, args.packs[0], Path(scratch, "plain"))
            judge.row("mx.quantize", logits_of(load(plain), passages))


if __name__ == "__main__":
    main()
