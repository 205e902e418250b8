"""The converter's time and peak memory on true-size layers of random values, and what all 40 would take.

    python benchmarks/convert_cost.py [--layers 1] [--recipe 24gb]

A layer needs 2.2 GB of temporary disk, and the embedding and head 2.6 GB. The projection goes by the count of
weights, and assumes a disk that keeps up.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clover_serve.convert.writing import Piece, TensorSpec, as_json, write_pack
from random_pack import plan

CONVERT = """
import json, sys
from clover_serve import cli, machine
sys.exit(cli.main(["convert", *sys.argv[1:]]) or print(json.dumps(machine.memory_use().peak)))
"""
NOISE = np.random.default_rng(0).standard_normal(2**22, np.float32) / 50


def checkpoint_shapes(config: plan.Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The Hub's names and shapes, from the pack's."""
    for parameter in plan.model_parameters(config):
        name, shape = parameter.name.removeprefix(plan.PREFIX), parameter.shape
        mlp, stacked, part = name.partition(".switch_mlp.")
        if not stacked:
            yield name + ".weight" * bool(parameter.bits), shape
        elif part == "gate_proj":
            yield f"{mlp}.experts.gate_up_proj", (shape[0], 2 * shape[1], shape[2])
        elif part == "down_proj":
            yield f"{mlp}.experts.down_proj", shape


def random_piece(name: str, shape: tuple[int, ...]) -> Piece:
    starts = range(math.prod(shape), 0, -len(NOISE))
    return Piece({name: TensorSpec("BF16", shape)}, lambda: ({name: NOISE[:left]} for left in starts))


def count_weights(config: plan.Config) -> int:
    return sum(math.prod(shape) for _, shape in checkpoint_shapes(config))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--recipe", default="published")
    args = parser.parse_args()
    config = plan.model_config(args.layers)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "checkpoint"), Path(scratch, "pack")
        pieces = [random_piece(*tensor) for tensor in checkpoint_shapes(config)]
        write_pack(source, pieces, {"config.json": as_json(config)}, {"source": "random"})
        start = time.perf_counter()
        command = [sys.executable, "-c", CONVERT, source, out, "--recipe", args.recipe]
        *table, peak = subprocess.check_output(command, text=True).splitlines()
        wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu, weights = usage.ru_utime + usage.ru_stime, count_weights(config)
    factor = count_weights(plan.model_config(plan.TRUE_LAYERS)) / weights
    print(*table[:-1], sep="\n")
    print(
        f"{weights / 1e9:.2f} billion weights: {wall:.0f} s, {cpu:.0f} CPU-s, peak {json.loads(peak) / 1e9:.2f} GB"
    )
    print(
        f"All {plan.TRUE_LAYERS} layers: {wall * factor / 60:.0f} minutes, {cpu * factor / 60:.0f} CPU-minutes"
    )


if __name__ == "__main__":
    main()
