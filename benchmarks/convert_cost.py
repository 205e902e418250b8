"""The converter's time and peak memory on true-size layers of random values, and what all 40 would take.

    python -m benchmarks.convert_cost [--layers 1] [--recipe 24gb] [--calibrate TOKENIZER]

A layer needs 2.2 GB of temporary disk, and the embedding and head 2.6 GB. The projection multiplies the layers'
share of the CPU time, and assumes a disk that keeps up.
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
import psutil

from benchmarks.random_pack import plan, text
from clover_serve.convert.writing import JOURNAL, Piece, TensorSpec, as_json, work_folder, write_pack

CONVERT = """
import json, sys
from clover_serve import cli
from clover_serve.util import machine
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


def write_checkpoint(folder: Path, config: plan.Config, files: dict[str, bytes]) -> None:
    pieces = [random_piece(*tensor) for tensor in checkpoint_shapes(config)]
    write_pack(folder, pieces, files | {"config.json": as_json(config)}, {"source": "random"})


def cpu_seconds_when_done(child: subprocess.Popen[str], out: Path, piece: str) -> float:
    journal = work_folder(out) / JOURNAL
    while not (journal.exists() and piece in journal.read_text()):
        if child.poll() is not None:
            sys.exit("The conversion ended early.")
        time.sleep(0.1)
    return sum(psutil.Process(child.pid).cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--recipe", default="published")
    parser.add_argument(
        "--calibrate", type=Path, metavar="TOKENIZER", help="Clover's or Qwen3.6's tokenizer.json"
    )
    args = parser.parse_args()
    config = plan.model_config(args.layers)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "checkpoint"), Path(scratch, "pack")
        files, flags = {}, ["--recipe", args.recipe]
        if args.calibrate:
            files["tokenizer.json"] = as_json(text.read_tokenizer(args.calibrate))
            flags.append("--calibrate")
        write_checkpoint(source, config, files)
        command = [sys.executable, "-c", CONVERT, source, out, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            # The layers lie between these two.
            start, end = (cpu_seconds_when_done(child, out, name) for name in ("embed_tokens", "model.norm"))
            *table, peak = child.communicate()[0].splitlines()
    cpu, layer = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), (end - start) / args.layers
    print(*table[:-1], sep="\n")
    print(f"{cpu:.0f} CPU-s, of which {layer:.0f} a layer; peak {json.loads(peak) / 1e9:.2f} GB")
    projected = cpu + layer * (plan.TRUE_LAYERS - args.layers)
    print(f"All {plan.TRUE_LAYERS} layers, projected: {projected / 60:.0f} CPU-minutes")


if __name__ == "__main__":
    main()
