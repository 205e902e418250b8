"""Ollama's own files. One holds the trunk, the MTP head and the vision tower, partly under other names."""

import math
import re
from dataclasses import replace

from clover_serve.model.vision import CHANNELS, FRAMES
from clover_serve.util.json_fields import JsonFields
from .header import GgufFile, inconsistent, unsupported
from .names import MTP, TARGET_LAYER, in_layers, plain_parts, renamed, with_biases
from .settings import Json, PrefixedMetadata, vision_config
from .views import TensorView

HEAD, TOWER = ("mtp.",), ("v.", "mm.")
HEAD_LAYER = "mtp.layers.0."

TOWER_TOP = {"v.pos_embed.weight": "pos_embed.weight"} | with_biases(
    {"v.patch_embed": "patch_embed.proj"}
    | {f"v.merger.{name}": f"merger.{name}" for name in ("norm", "linear_fc1", "linear_fc2")}
)
TOWER_LAYER = with_biases(
    {"attn_q": "attn.qkv", "attn_out": "attn.proj"}
    | {name: name for name in ("norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")}
)
KEYS_OR_VALUES = re.compile(r"v\.blk\.\d+\.attn_[kv]\..+")


def section(file: GgufFile, prefixes: tuple[str, ...]) -> GgufFile:
    return replace(
        file, tensors={name: each for name, each in file.tensors.items() if name.startswith(prefixes)}
    )


def trunk_of(file: GgufFile) -> GgufFile:
    """The file as llama.cpp's converter would have written it. One that it did write stays the same."""
    keys, values = PrefixedMetadata(file, file.fields.get("general.architecture")), dict(file.fields.values)
    one_to_one = values.get(keys("ssm.group_count")) == values.get(keys("ssm.time_step_rank"))
    if values.get(keys("ssm.v_head_reordered")) is False and not one_to_one:
        raise unsupported(file.path, "keeps its value heads in another order than llama.cpp's")
    if isinstance(values.get(key := keys("attention.head_count_kv")), list):
        counts = file.fields.integers(key, below=2**16)
        file.fields.require(len(set(counts) - {0}) == 1, key, "the same for every attention layer")
        values[key] = max(counts)
        if len(counts) == keys.blocks() and 0 in counts:
            values.setdefault(keys("attention.recurrent_layers"), [count == 0 for count in counts])
    tensors = {
        f"{name}.bias" if name.endswith(".ssm_dt") and f"{name}.bias" not in file.tensors else name: stored
        for name, stored in file.tensors.items()
        if not name.startswith(HEAD + TOWER)
    }
    return replace(file, fields=JsonFields(values, file.fields.source), tensors=tensors)


def head_parts(file: GgufFile) -> list[TensorView]:
    """Unlike the trunk's, its norms lack their 1, as a pack's do. Its experts are apart, which the loader takes."""

    def restored(part: TensorView) -> TensorView:
        name = part.name.removeprefix("mtp.")
        if known := TARGET_LAYER.get(part.name.removeprefix(HEAD_LAYER)):
            name = f"layers.0.{known}"
        if name.endswith("shared_expert_gate.weight"):
            part = replace(part, shape=(part.size // part.width, part.width), matrix=True)
        return replace(part, name=MTP + name)

    return [restored(part) for part in plain_parts(section(file, HEAD))]


def tower_of(file: GgufFile) -> tuple[Json, list[TensorView]]:
    """The tower's `vision_config` and its tensors."""
    keys, tower = (
        PrefixedMetadata(file, f"{file.fields.get('general.architecture')}.vision"),
        section(file, TOWER),
    )
    parts = [part for part in plain_parts(tower) if not KEYS_OR_VALUES.fullmatch(part.name)]
    parts = renamed(tower, parts, TOWER_TOP | in_layers(TOWER_LAYER, keys.blocks(), "v.blk", "blocks"))
    shapes = {part.name: part.shape for part in parts}
    sizes = ("block_count", "embedding_length", "attention.head_count", "patch_size", "spatial_merge_size")
    metadata = keys.sizes({name: name for name in sizes})
    metadata |= {  # which older files do not state
        "feed_forward_length": shapes["blocks.0.mlp.linear_fc1.bias"][0],
        "projection_dim": shapes["merger.linear_fc2.bias"][0],
        "image_size": math.isqrt(shapes["pos_embed.weight"][0]) * metadata["patch_size"],
    }
    values = {f"clip.vision.{name}": value for name, value in metadata.items()}
    as_mmproj = JsonFields(values | {"clip.projector_type": "qwen3vl_merger"}, file.fields.source)

    def restored(part: TensorView) -> TensorView:
        rows, *rest = part.shape
        if part.name == "patch_embed.proj.weight" and rows % CHANNELS == 0 and rest[:1] == [FRAMES]:
            # A GGUF tensor has at most four axes.
            part = replace(part, shape=(rows // CHANNELS, CHANNELS, *rest))
        elif ".attn.qkv." in part.name:
            others = [tower.tensors.get(part.stored.name.replace("attn_q", f"attn_{each}")) for each in "kv"]
            siblings = tuple(other for other in others if other and other.shape == part.shape)
            if len(siblings) < len(others):
                raise inconsistent(file.path, f"{part.stored.name!r} lacks keys and values of its shape")
            part = replace(part, shape=(3 * rows, *rest), siblings=siblings)
        return replace(part, name=f"model.visual.{part.name}", matrix=False)

    return vision_config(replace(file, fields=as_mmproj))["vision_config"], [restored(part) for part in parts]
