"""The scratch memory of every prefill chunk on each size of Mac, counted at Clover's true shape without one.

Run `python -m benchmarks.prefill_scratch [--kv-bits 8] [--context 262144]`. The real prefill builds its Metal
graph on weights that take no memory, and nothing is evaluated. At each evaluation, a chunk holds all that it has
made since the last one, and whatever it made earlier and still needs. The count errs high: attention is never
fused, only a softmax and a cache's update work in place, and the new recurrent state counts too.
"""

import argparse
import math
from collections.abc import Iterator
from functools import cache
from typing import Any
from unittest import mock

import mlx.core as mx

from benchmarks import launch_count, metal_graph
from benchmarks.launch_costs import VIEWS
from benchmarks.launch_count import hollow
from benchmarks.mlx_lm_graph import seeming_metal
from clover_serve.core import Request, SamplingParams
from clover_serve.decoding.causal import LAST_ROW
from clover_serve.decoding.prefill import prefill
from clover_serve.engine.device import CACHE_THRESHOLD
from clover_serve.engine.memory import GB, MemoryPlan, plan_memory
from clover_serve.kernels import Kernels
from clover_serve.model.segment import PrefillLimits, run_alone
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.synthetic import synthetic_checkpoint

WORKING_SETS = {24: 17.2 * GB, 32: 22.9 * GB, 36: 29.0 * GB, 48: 38.7 * GB, 128: 103.1 * GB}
"""By a Mac's memory: two thirds of it up to 32 GB, and three quarters above."""

SHORT_CHUNKS = (32, 238, 256)
"""A prompt's last chunk, or a follow-up, may have any size. These are counted at the end of the context."""

NO_NEW_MEMORY = VIEWS | {"DynamicSliceUpdate", "SliceUpdate", "Softmax"}


@cache
def unread(kv_bits: int | None) -> Checkpoint:
    checkpoint = synthetic_checkpoint(Kernels(), shallow=False)
    checkpoint.target.kv_bits = kv_bits
    return checkpoint


def mac_plan(working_set: float, context: int | None = None, kv_bits: int | None = None) -> MemoryPlan:
    return plan_memory(
        unread(kv_bits), int(working_set), context, True, threshold=int(CACHE_THRESHOLD * working_set)
    )


def chunks(plan: MemoryPlan) -> Iterator[tuple[int, int]]:
    """The start and end of each chunk of a prompt that fills the context."""
    start = 0
    while start < plan.context:
        yield start, (start := plan.prefill.end(start, plan.context))


def short_chunks(plan: MemoryPlan) -> list[tuple[int, int]]:
    return [(plan.context - rows, plan.context) for rows in SHORT_CHUNKS]


@seeming_metal()
def chunk_scratch(plan: MemoryPlan, start: int, end: int, kv_bits: int | None = None) -> int:
    """The most bytes that the chunk holds, with its drafter's share and a restore point at its end."""
    decoders = metal_graph.true_shape()
    target, evaluations = decoders.target, []

    def record(*trees: Any) -> None:
        evaluations.append(list(launch_count._arrays(trees)))

    def outputs() -> list[mx.array]:
        with mock.patch.multiple(mx, eval=record, async_eval=record):
            output = run_alone(prefill(seq, drafter, end, LAST_ROW))
        record(output.logits, seq.state.arrays, seq.points[0].arrays)
        return [array for arrays in evaluations for array in arrays]

    with (
        mock.patch.multiple(target, most_pending=plan.most_pending, kv_bits=kv_bits),
        mock.patch.object(decoders, "context", plan.context + 1),
    ):
        seq = decoders.sequence(
            decoders.resolve(Request((1,) * end, SamplingParams(max_tokens=1)), "auto").settings
        )
        seq.prefill_limits, seq.restore_positions = PrefillLimits(end - start, end * end), [end]
        seq.reach(start)
        drafter = decoders.drafter("dflash", seq, 8)
        hollow((seq.state, drafter.windows))
        with (
            mock.patch.multiple(mx.fast, **launch_count._FAST | {"scaled_dot_product_attention": unfused}),
            mock.patch.multiple(mx, **launch_count._CORE),
            launch_count._compilation(enabled=False),
        ):
            records = launch_count._export(outputs)
    return most_held(records, [len(arrays) for arrays in evaluations])


def unfused(q: mx.array, k: mx.array, v: mx.array, **_: Any) -> mx.array:
    """One node that makes all that MLX's fallback does: its result, the scaled queries, two scores and a mask."""
    _, heads, rows, _ = q.shape
    scores = mx.zeros((heads, rows, k.shape[2]), q.dtype)
    mask = mx.zeros((rows, k.shape[2]), mx.bool_)
    return launch_count._stand_in("Unfused", [q, k, v], [q, q, scores, scores, mask])[0]


def most_held(records: list[dict[str, Any]], counts: list[int]) -> int:
    """`counts` divides the exported outputs among the evaluations that asked for them."""
    [results] = [record["outputs"] for record in records if record["type"] == "outputs"]
    primitives = [record for record in records if record["type"] == "primitive"]
    makers = {name: index for index, each in enumerate(primitives) for name, _, _ in each["outputs"]}

    turn_of: dict[int, int] = {}  # the evaluation that runs each primitive
    needed: dict[str, int] = {}  # the last one that needs each array
    names = iter(name for name, _, _ in results)
    for turn, count in enumerate(counts):
        pending = [next(names) for _ in range(count)]
        while pending:
            needed[name := pending.pop()] = turn
            if name in makers and (index := makers[name]) not in turn_of:
                turn_of[index] = turn
                pending += (source for source, _, _ in primitives[index]["inputs"])

    held = [0] * len(counts)
    for index in sorted(turn_of, reverse=True):  # a view comes after its source, and keeps that alive
        made, first = primitives[index], turn_of[index]
        for name, shape, dtype in made["outputs"]:
            last = needed.get(name, first)
            if made["name"] not in NO_NEW_MEMORY:
                for turn in range(first, last + 1):
                    held[turn] += math.prod(shape) * dtype.size
            elif made["inputs"]:
                source = made["inputs"][0][0]
                needed[source] = max(needed[source], last)
    return max(held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-bits", type=int, choices=(8, 4))
    parser.add_argument("--context", type=int)
    args = parser.parse_args()
    print("Mac     working set  context  chunks  rows  scratch planned  most held")
    for memory, working_set in WORKING_SETS.items():
        try:
            plan = mac_plan(working_set, args.context, args.kv_bits)
        except CloverError as error:
            print(f"{memory:3} GB  {error}")
            continue
        whole = list(chunks(plan))
        most = max(chunk_scratch(plan, *each, args.kv_bits) for each in whole + short_chunks(plan))
        sizes = f"{plan.context:7}  {len(whole):6}  {plan.prefill.tokens:4}"
        print(
            f"{memory:3} GB  {working_set / GB:8.1f} GB  {sizes}  {plan.scratch / GB:12.2f} GB  {most / GB:6.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
