"""The model's and the drafter's folders in their published layouts, written one tensor at a time."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from . import plan
from .values import RandomQuantized, bfloat16_bits, draw

SHARD_BYTES = 5 * 2**30
HEADER_BLOCK = 16 * 1024
ITEM_BYTES = {"BF16": 2, "U32": 4}


def write_model(folder: Path, config: plan.Config, seed: int) -> None:
    parameters = list(plan.model_parameters(config))
    shards = split_into_shards(parameters)
    folder.mkdir(parents=True, exist_ok=True)
    weight_map, files = {}, {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        digest = _write_safetensors(path, shard, seed, align=HEADER_BLOCK)
        files[path.name] = {"size": path.stat().st_size, "sha256": digest}
        weight_map |= {name: path.name for parameter in shard for name in parameter.stored()}

    recipe = {"group_size": plan.GROUP, "bits": 4}
    quantization = (
        recipe | {"mode": "affine"} | {p.name: recipe | {"bits": 8} for p in parameters if p.bits == 8}
    )
    index = {"metadata": {"total_size": stored_bytes(parameters)}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)
    write_json(
        folder / "conversion.json", {"source": f"random, seed {seed}", "recipe": recipe, "files": files}
    )
    if config["model_type"] == "clover_moe":
        write_json(folder / "generation_config.json", plan.generation_config())
    write_json(
        folder / "config.json", config | {"quantization": quantization, "quantization_config": quantization}
    )


def write_drafter(folder: Path, config: plan.Config, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_safetensors(folder / "model.safetensors", list(plan.drafter_parameters(config)), seed, align=8)
    write_json(folder / "config.json", config)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def stored_bytes(parameters: Iterable[plan.Parameter]) -> int:
    return sum(_bytes(*tensor) for parameter in parameters for tensor in parameter.stored().values())


def split_into_shards(parameters: list[plan.Parameter]) -> list[list[plan.Parameter]]:
    shards: list[list[plan.Parameter]] = [[]]
    for parameter in parameters:
        if stored_bytes([*shards[-1], parameter]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(parameter)
    return shards


def _bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return ITEM_BYTES[dtype] * math.prod(shape)


def _write_safetensors(path: Path, parameters: list[plan.Parameter], seed: int, align: int) -> str:
    """Returns the file's SHA-256. The safetensors library would need the whole shard in memory."""
    entries, offset = {}, 0
    for parameter in parameters:
        for name, (dtype, shape) in parameter.stored().items():
            end = offset + _bytes(dtype, shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
            offset = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % align)
    header = struct.pack("<Q", len(header)) + header

    digest = hashlib.sha256(header)
    with path.open("wb") as out, tqdm(desc=path.name, total=offset, unit="B", unit_scale=True) as bar:
        out.write(header)
        for array in _arrays(parameters, seed):
            digest.update(array.data)
            bar.update(out.write(array.data))
    return digest.hexdigest()


def _arrays(parameters: list[plan.Parameter], seed: int) -> Iterator[np.ndarray]:
    for parameter in parameters:
        value = draw(parameter, seed)
        if isinstance(value, RandomQuantized):
            yield from (value.codes, bfloat16_bits(value.scales), bfloat16_bits(value.biases))
        else:
            yield bfloat16_bits(value)
