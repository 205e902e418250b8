"""Imports a model that Ollama keeps for its MLX runner, as a safetensors blob for each tensor. No value changes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from clover_serve.model.config import TargetConfig
from clover_serve.util.json_fields import JsonFields, read_small
from .imports import FORMAT
from .job import CARRIED
from .plan import copied, pack_tensors
from .source import SourceTensor, tensors_in
from .writing import as_json, write_pack

COMPANION_NAMES = {"scale": "scales", "bias": "biases", "global_scale": "weight_scale_2"}


def import_tensors(
    blobs: Mapping[str, Path], files: Mapping[str, Path], out: Path, name: str, fingerprint: str
) -> None:
    """`blobs` and `files` are the manifest's tensor layers and JSON layers, by name."""
    config = JsonFields.read(files["config.json"])
    TargetConfig.read(config)
    stored = {key: tensor for blob in blobs.values() for key, tensor in tensors_in(blob).items()}
    small = {key: read_small(path) for key, path in files.items() if CARRIED.fullmatch(key)}
    # The tensors' shapes tell their formats. What the config says of them is from before Ollama's own conversion.
    dropped = ("quantization", "quantization_config", "auto_map")
    small["config.json"] = as_json({key: value for key, value in config.values.items() if key not in dropped})
    pieces = [copied(tensor) for tensor in pack_tensors(dict(_in_mlx_terms(stored)))]
    record = {"import_format": FORMAT, "source": {"fingerprint": fingerprint}}
    write_pack(out, pieces, small, record, lambda: {"name": name}, "Importing")


def _in_mlx_terms(stored: Mapping[str, SourceTensor]) -> Iterator[tuple[str, SourceTensor]]:
    """Ollama names the scales of `X.weight` `X.weight.scale`. A layer's own bias has no such weight before it."""
    has_head = any("mtp." in name for name in stored)
    for name, tensor in stored.items():
        if name.startswith("draft."):  # another program's drafter
            continue
        weight, _, part = name.rpartition(".")
        if part in COMPANION_NAMES and weight in stored:
            yield f"{weight.removesuffix('.weight')}.{COMPANION_NAMES[part]}", tensor
        elif name.endswith("conv1d.weight") and has_head:
            # Ollama takes a head to mean that the norms lack their 1. Our loader goes by this shape.
            yield name, replace(tensor, shape=(tensor.shape[0], 1, max(tensor.shape[1:], default=1)))
        else:
            yield name, tensor
