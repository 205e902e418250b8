"""The released GGUF files' mixes of types, at true size with random blocks.

    python -m benchmarks.gguf_import plan       each choice's size, and a verify's launches on Metal
    python -m benchmarks.gguf_import time       time and peak memory on two layers, projected to all 40

`plan` uses 40-layer files that are holes but for their headers. `time` needs 5 GB in the temporary folder.
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks import metal_graph
from benchmarks.launch_count import Launches
from benchmarks.random_pack import plan
from clover_serve.convert.gguf import Import, ImportChoice
from clover_serve.convert.gguf.formats import piece_of, specs_of
from clover_serve.convert.gguf.importing import flag
from clover_serve.kernels import Kernels, metal
from clover_serve.model.config import TargetConfig
from clover_serve.util.disk import amount
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.synthetic import synthetic_checkpoint
from clover_serve.weights.target import build_target, target_tensors
from tests.support.gguf_files import gguf_name, random_blocks, start_writer, target_metadata

POOL_ROWS = 257
MLX_TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32, "U32": mx.uint32, "U8": mx.uint8}


def iq4_xs(name: str) -> Type:
    early_down = "ffn_down" in name and int(name.split(".")[1]) < 5
    if early_down or "attn_qkv" in name or "attn_v" in name:
        return Type.Q5_K
    return Type.Q6_K if name == "output.weight" else Type.IQ4_XS


def nvfp4(name: str) -> Type:
    return Type.NVFP4 if name.endswith(("_exps.weight", "_shexp.weight")) else Type.BF16


def nvfp4_with_head(name: str) -> Type:
    return Type.NVFP4 if name == "output.weight" else nvfp4(name)


RELEASES = {"IQ4_XS": iq4_xs, "NVFP4": nvfp4, "NVFP4-head": nvfp4_with_head}


def write_release(path: Path, release: str, layers: int, hollow: bool) -> Path:
    """Clover's tensors throughout: the NVFP4 releases are of Qwen3.6, and one has an MTP block besides."""
    config = plan.model_config(layers)
    writer, tensors = start_writer(path, target_metadata(config)), []
    for parameter in plan.model_parameters(config):
        name = (
            parameter.name.removeprefix(plan.PREFIX).removeprefix("model.").replace("switch_mlp", "experts")
        )
        name = gguf_name(name + ".weight" if parameter.bits and "experts" not in name else name, config)
        shape = tuple(size for size in parameter.shape if size > 1)
        tensors.append((name, shape, RELEASES[release](name) if parameter.bits == 4 else Type.F32))
        if tensors[-1][2] == Type.NVFP4:
            tensors.append((name.replace("weight", "scale"), shape[:-2] or (1,), Type.F32))
    sizes = [math.prod(gguf.quant_shape_to_byte_shape(shape, kind)) for _, shape, kind in tensors]
    for (name, shape, kind), size in zip(tensors, sizes, strict=True):
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        end = path.stat().st_size
        for (_, shape, kind), size in zip(tensors, sizes, strict=True):
            end = file.seek(end + -end % 32) + size
            if not hollow:
                floats = np.random.default_rng(0).uniform(0.1, 1, 1024).astype(np.float32)
                pool = (
                    floats if kind == Type.F32 else random_blocks(kind, (POOL_ROWS, shape[-1]))[0]
                ).tobytes()
                file.writelines(pool[: size - start] for start in range(0, size, len(pool)))
        file.truncate(end)
    return path


def verify_launches(job: Import, choice: ImportChoice, rows: int) -> Launches:
    """Of the network that the loader would build from the pack."""
    specs = {name: spec for part, form in job.plan(choice) for name, spec in specs_of(part, form).items()}
    arrays = {name: mx.zeros(spec.shape, MLX_TYPES[spec.dtype]) for name, spec in specs.items()}

    def imported(kernels: Kernels, shallow: bool, name: str) -> object:
        checkpoint = synthetic_checkpoint(kernels, shallow)
        config = TargetConfig.read(JsonFields(job.contents.config, "imported"))
        target = build_target(config, target_tensors(Path(), arrays, "auto"), kernels, history_decay=False)
        target.aux_layers, checkpoint.target = checkpoint.target.aux_layers, target
        return checkpoint

    with mock.patch.object(metal_graph, "synthetic_checkpoint", imported):
        decoders = metal_graph.build(metal.backend(), shallow=False)
    with mock.patch.object(metal_graph, "true_shape", lambda _: decoders):
        return metal_graph.verify_launches(rows)


def show_plans(folder: Path) -> None:
    for release in RELEASES:
        job = Import.open(write_release(folder / f"{release}.gguf", release, plan.TRUE_LAYERS, hollow=True))
        sizes = ", ".join(f"{flag(choice)} {amount(job.estimate(choice).size)}" for choice in job.choices)
        launches = [verify_launches(job, "default", rows).total() for rows in (1, 5, 8)]
        print(f"{release}, {amount(job.file.size)}: {sizes}. Launches at 1, 5 and 8 rows: {launches}")


def show_times(folder: Path, release: str, layers: int) -> None:
    job = Import.open(write_release(folder / "model.gguf", release, layers, hollow=False))
    ends: dict[bool, list[float]] = {True: [], False: []}  # by whether a piece is in a layer: its seconds

    def timed(part, form):
        piece = piece_of(part, form)
        make = piece.rows

        def rows():
            start = time.perf_counter()
            yield from make()
            ends[".layers." in part.name].append(time.perf_counter() - start)

        piece.rows = rows
        return piece

    start = time.perf_counter()
    with mock.patch("clover_serve.convert.gguf.importing.piece_of", timed):
        job.write("default", folder / "pack")
    seconds, in_layers, outside = time.perf_counter() - start, sum(ends[True]), sum(ends[False])
    # The rest, mostly checksums, is taken to grow like the pieces' time.
    whole = (outside + in_layers * plan.TRUE_LAYERS / layers) * seconds / (outside + in_layers)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{release}, {layers} layers: {seconds:.0f} s, peak {amount(peak)}. All 40: {whole / 60:.1f} minutes."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("plan", "time"))
    parser.add_argument("--release", choices=RELEASES, default="IQ4_XS", help="for `time`")
    parser.add_argument("--layers", type=int, default=2, help="for `time`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "plan":
            show_plans(Path(folder))
        else:
            show_times(Path(folder), args.release, args.layers)


if __name__ == "__main__":
    main()
