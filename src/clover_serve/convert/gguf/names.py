"""From GGUF's tensors to the Hub's: their names, and the undoing of what llama.cpp's converter did to them.

The pack has the published Clover pack's layout: MLX's names, with norms and convolutions as on the Hub.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import CloverError
from .header import GgufFile, GgufTensor, inconsistent, unsupported
from .views import HeadPermutation, RowRun, TensorView, all_values

TRUNK, MTP = "language_model.model.", "language_model.mtp."
BLOCK = re.compile(r"(?:v\.)?blk\.(0|[1-9][0-9]{0,3})\.(.+)")
PREVIEW_SUFFIX = ".ssm_conv1d.weight_right"


def weights(names: Mapping[str, str]) -> dict[str, str]:
    return {f"{gguf}.weight": f"{hub}.weight" for gguf, hub in names.items()}


def with_biases(names: Mapping[str, str]) -> dict[str, str]:
    return weights(names) | {f"{gguf}.bias": f"{hub}.bias" for gguf, hub in names.items()}


ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
}
MLP_PARTS = ("gate", "up", "down")
DENSE_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in MLP_PARTS}

TARGET_TOP = weights(
    {"token_embd": f"{TRUNK}embed_tokens", "output_norm": f"{TRUNK}norm", "output": "language_model.lm_head"}
)
TARGET_LAYER = weights(
    {
        **ATTENTION,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **DENSE_MLP,
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{part}_exps": f"mlp.switch_mlp.{part}_proj" for part in MLP_PARTS},
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in MLP_PARTS},
    }
) | {
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d.weight_right": "linear_attn.conv_right_weight",
    "ssm_bd_logit_scale.weight": "linear_attn.bd_softmax_logit_scale",
    "ssm_bd_history.bias": "linear_attn.bd_softmax_history_bias",
    "ssm_bd_history.weight": "linear_attn.bd_softmax_history_c",
}
MTP_TOP = weights(
    {
        "nextn.eh_proj": f"{MTP}fc",
        "nextn.enorm": f"{MTP}pre_fc_norm_embedding",
        "nextn.hnorm": f"{MTP}pre_fc_norm_hidden",
        "nextn.shared_head_norm": f"{MTP}norm",
    }
)
MTP_COPIES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")
"""Some files repeat the embedding and the output layer for the head, which shares the trunk's."""

DFLASH_TOP = weights({"fc": "fc", "enc.output_norm": "hidden_norm", "output_norm": "norm"})
DFLASH_LAYER = weights({**ATTENTION, **DENSE_MLP, "ffn_norm": "post_attention_layernorm"})
DFLASH2_TOP = DFLASH_TOP | {
    "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
}
DFLASH2_LAYER = DFLASH_LAYER | {
    "attn_conv_base": "attention_conv.base_kernel",
    "ffn_conv_base": "mlp_conv.base_kernel",
    **weights(
        {"attn_conv_proj": "attention_conv.kernel_projection", "ffn_conv_proj": "mlp_conv.kernel_projection"}
    ),
}
FORK_NAMES = weights({"dflash_fc": "fc", "dflash_hidden_norm": "enc.output_norm"})

VISION_TOP = weights({"v.position_embd": "pos_embed"}) | with_biases(
    {
        "v.patch_embd": "patch_embed.proj",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    }
)
VISION_LAYER = with_biases(
    {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
)


def plain_parts(file: GgufFile) -> Iterator[TensorView]:
    """Each tensor under its GGUF name, with its second scale. Scales for activations are dropped."""
    for name, stored in file.tensors.items():
        stem, _, suffix = name.rpartition(".")
        if suffix in ("scale", "input_scale") and f"{stem}.weight" in file.tensors:
            continue
        matrix = suffix == "weight" and len(stored.shape) > 1
        scale = file.tensors.get(f"{stem}.scale") if suffix == "weight" else None
        part = TensorView(name, stored, stored.shape, matrix, second_scale=scale)
        if scale and math.prod(scale.shape) not in (1, part.experts):
            raise misshapen(scale)
        yield part


def unknown(stored: GgufTensor) -> CloverError:
    return unsupported(stored.path, f"holds a tensor {stored.name!r}")


def misshapen(stored: GgufTensor) -> CloverError:
    return inconsistent(
        stored.path, f"tensor {stored.name!r} has shape {list(stored.shape)}, against the metadata"
    )


class TargetNames:
    """The mapping from a target model's GGUF tensors to the Hub's."""

    def __init__(self, file: GgufFile, config: TargetConfig) -> None:
        self.file, self.config = file, config
        decays = [stored for name, stored in file.tensors.items() if name.endswith(".ssm_a")]
        for stored in decays:
            if stored.shape != (config.delta.value_heads,):
                raise misshapen(stored)
        # Clover's own releases store A_log, and llama.cpp stores -exp(A_log). A single layer of A_log can be
        # negative throughout, and patched files keep their old metadata, so all the tensors decide together.
        values = [all_values(stored) for stored in decays if file.on_disk]
        self.positive_decay = any((layer > 0).any() for layer in values)
        zero = any((layer == 0).any() for layer in values)
        self.raw_decay = config.preview is not None or self.positive_decay or zero

    def parts(self) -> Iterator[TensorView]:
        layers = len(self.config.full_attention)
        blocks = layers + mtp_layers(self.file)
        for part in plain_parts(self.file):
            block = BLOCK.fullmatch(part.name)
            if part.name in TARGET_TOP:
                yield self.restored(replace(part, name=TARGET_TOP[part.name]))
            elif not block or (index := int(block[1])) >= blocks:
                raise unknown(part.stored)
            elif index == layers and block[2] in MTP_COPIES:
                continue
            elif index == layers and block[2] in MTP_TOP:
                yield self.restored(replace(part, name=MTP_TOP[block[2]]))
            else:
                prefix = f"{TRUNK}layers.{index}" if index < layers else f"{MTP}layers.{index - layers}"
                full = index >= layers or self.config.full_attention[index]
                for each in self.unfused(replace(part, name=block[2]), full):
                    if each.name not in TARGET_LAYER:
                        raise unknown(part.stored)
                    yield self.restored(replace(each, name=f"{prefix}.{TARGET_LAYER[each.name]}"))

    def unfused(self, part: TensorView, full_attention: bool) -> Iterator[TensorView]:
        delta = self.config.delta
        if part.name == "attn_qkv_gate.weight":
            values = delta.value_heads * delta.value_dim
            sizes = {"attn_qkv": 2 * delta.key_heads * delta.key_dim + values, "attn_gate": values}
        elif part.name == "ssm_beta_alpha.weight":
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), delta.value_heads)
        elif part.name == "ffn_gate_up_exps.weight":
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), self.config.mlp_width)
        elif part.name == "attn_qkv.weight" and full_attention:
            shape = self.config.attention
            kv_width = shape.kv_heads * shape.head_dim
            sizes = {"attn_q": 2 * shape.heads * shape.head_dim, "attn_k": kv_width, "attn_v": kv_width}
        else:
            yield part
            return
        first, total = 0, sum(sizes.values())
        if part.shape[-2:-1] != (total,):
            raise misshapen(part.stored)
        for name, rows in sizes.items():
            own_shape = (*part.shape[:-2], rows, part.width)
            yield replace(part, name=f"{name}.weight", shape=own_shape, rows=RowRun(first, rows, total))
            first += rows

    def restored(self, part: TensorView) -> TensorView:
        delta, (_, within, name) = self.config.delta, part.module.partition(".linear_attn.")
        if not within:
            if "norm" in part.name:
                return replace(part, undo=lambda values: values - np.float32(1))
            if part.module.endswith("shared_expert_gate"):
                return replace(part, shape=(part.size // part.width, part.width), matrix=True)
            return part
        by_head = HeadPermutation(delta.key_heads, delta.value_heads, 1)
        by_value = replace(by_head, size=delta.value_dim)
        after_keys = replace(by_value, start=2 * delta.key_heads * delta.key_dim)

        def moved(heads: HeadPermutation) -> TensorView:
            """Its rows may be a run of a fused tensor's."""
            return replace(part, rows=lambda indices: part.rows(heads(indices)))

        match name:
            case "norm":
                return part
            case "in_proj_qkv":
                return moved(after_keys)
            case "conv1d" | "conv_right_weight":
                shape = (part.size // part.width, 1, part.width)
                return replace(part, rows=after_keys, shape=shape, matrix=False)
            case "in_proj_z":
                return moved(by_value)
            case "in_proj_a" | "in_proj_b":
                return moved(by_head)
            case "out_proj":
                return replace(part, columns=by_value)
            case "A_log" if not self.raw_decay:
                return replace(part, columns=by_head, undo=lambda values: np.log(-values))
            case _:
                return replace(part, columns=by_head)


def mtp_layers(file: GgufFile) -> int:
    return file.fields.integer(f"{file.fields.get('general.architecture')}.nextn_predict_layers", 0, least=0)


def renamed(file: GgufFile, parts: list[TensorView], names: Mapping[str, str]) -> list[TensorView]:
    """The file must hold exactly these tensors."""
    for part in parts:
        if part.name not in names:
            raise unknown(part.stored)
    if missing := names.keys() - {part.name for part in parts}:
        raise inconsistent(file.path, f"tensor {min(missing)!r} is missing")
    return [replace(part, name=names[part.name]) for part in parts]


def in_layers(names: Mapping[str, str], count: int, gguf: str, hub: str) -> dict[str, str]:
    return {f"{gguf}.{i}.{old}": f"{hub}.{i}.{new}" for i in range(count) for old, new in names.items()}


def dflash_parts(file: GgufFile, layers: int, second_version: bool) -> list[TensorView]:
    """Nothing is permuted, and its norms have no 1 added."""
    top, layer = (DFLASH2_TOP, DFLASH2_LAYER) if second_version else (DFLASH_TOP, DFLASH_LAYER)
    parts = [replace(part, name=FORK_NAMES.get(part.name, part.name)) for part in plain_parts(file)]
    parts = renamed(file, parts, top | in_layers(layer, layers, "blk", "layers"))
    return [replace(part, matrix=part.matrix and part.name.endswith(".weight")) for part in parts]


def vision_parts(file: GgufFile, layers: int) -> list[TensorView]:
    second_frame = file.tensors.get("v.patch_embd.weight.1")
    parts = [part for part in plain_parts(file) if part.stored != second_frame]
    parts = renamed(file, parts, VISION_TOP | in_layers(VISION_LAYER, layers, "v.blk", "blocks"))

    def restored(part: TensorView) -> TensorView:
        if part.name == "patch_embed.proj.weight":
            if second_frame is None or second_frame.shape != part.shape or len(part.shape) != 4:
                raise inconsistent(file.path, "the patch embedding is not two frames of one shape")
            shape = (*part.shape[:2], 2, *part.shape[2:])
            part = replace(part, shape=shape, siblings=(second_frame,), sibling_axis=2)
        return replace(part, name=f"model.visual.{part.name}", matrix=False)

    return [restored(part) for part in parts]
