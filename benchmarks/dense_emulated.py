"""Run a DeltaNet layer and an attention layer of each true dense shape through the Metal kernels, beside `reference`.

    python -m benchmarks.dense_emulated [NAME ...]

Without a Mac the kernels' sources run in the emulator. Each call is compared as the start-up check compares it,
and so is every variant. The weights are random, and the vocabulary is cut short.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from unittest import mock

import mlx.core as mx

from clover_serve.kernels import Kernels, cpu, metal, reference
from clover_serve.kernels.backend import Backend, Operation, on_gpu
from clover_serve.kernels.check import checking, disagreement
from clover_serve.kernels.operands import Matrix
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.model.target import Target
from clover_serve.weights.shapes import Shape
from clover_serve.weights.synthetic import build, shallow_shapes
from tests.support.emulator import kernel_factory

NAMES = ("qwen3.5-0.8b", "qwen3.5-2b", "qwen3.5-4b", "qwen3.5-9b", "qwen3.8-27b")
PROMPT_TOKENS, VERIFIES = 40, (1, 3, 8, 16, 24, 2)
SHORT_VOCABULARY = {"vocab_size": 512, "eos_token_id": 0}


def plain_products() -> dict[str, Operation]:
    """They are MLX's own on Metal too. Its CPU ones take minutes at these widths, so ours stand in, in float32."""
    if on_gpu():
        return {}
    product = cpu.backend().operations["linear"]

    def linear(x: mx.array, matrix: Matrix) -> mx.array:
        return product(x.astype(mx.float32), matrix).astype(x.dtype)

    return {"linear": linear, "gated_linear": lambda x, matrix: reference.dense.swiglu(linear(x, matrix))}


def logits(target: Target, verifies: Sequence[int]) -> list[mx.array]:
    """Of a prompt, and of verifies that each lose their last row."""
    state, start = target.new_state(256, 256), PROMPT_TOKENS
    [output] = target.run([Segment(target, state, "prefill", int32(*range(start)), 0)])
    state.commit_prefill(output, start)
    results = [output.logits]
    for rows in verifies:
        [output] = target.run([Segment(target, state, "decode", int32(*range(start, start + rows)), start)])
        state.commit_decode(output, int32(kept := max(rows - 1, 1)))
        results.append(output.logits)
        start += kept
    mx.eval(results)
    return results


def compare(name: str, verifies: Sequence[int] = VERIFIES, **changes: int) -> tuple[Counter[str], list[str]]:
    """The calls that agreed, by kernel, and what went wrong. `changes` are to the model's shape."""
    shape: Shape = shallow_shapes(name)[0] | SHORT_VOCABULARY | changes
    products, faults = plain_products(), []

    def target_on(backend: Backend) -> Target:
        (checkpoint := build(Kernels(backend), shape, None)).read()
        return checkpoint.target

    def serving(operation: str, kernel: Operation) -> Operation:
        def call(*args: object) -> object:
            if (result := kernel(*args)) is None:
                faults.append(f"{operation} declined")
            return result

        return call

    expected = logits(target_on(Backend("reference", products)), verifies)
    with mock.patch.object(reference, "linear", products.get("linear", reference.linear)):
        target = target_on(metal.backend(kernel_factory()))
        kernels = target.kernels
        kernels.tuned = {operation: serving(operation, kernel) for operation, kernel in kernels.tuned.items()}
        with checking(kernels, target.dtype) as passed:
            actual = logits(target, verifies)
    faults += [f"{operation} {why}" for operation, why in kernels.disabled.items()]
    if why := disagreement(actual, expected, target.dtype):
        faults.append(f"the logits differ: {why}")
    return Counter(call.name for call in passed), faults


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    failed = False
    for name in parser.parse_args().names:
        passed, faults = compare(name)
        print(
            f"{name}: {passed.total()} calls of {len(passed)} kernels agree", *faults, sep="\n  ", flush=True
        )
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
