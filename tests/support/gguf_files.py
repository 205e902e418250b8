"""Writes GGUF files as llama.cpp's converter would, with the `gguf` library, and reads packs back."""

import json
import re
from functools import cache

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from clover_serve.convert.gguf import Import
from clover_serve.weights.files import open_tensors
from clover_serve.weights.target import PREFIX
from clover_serve.weights.tensors import Tensors
from tests.support.stack import CLOVER

RENAMES = [
    (r"^embed_tokens", "token_embd"),
    (r"^lm_head", "output"),
    (r"^norm", "output_norm"),
    (r"^hidden_norm", "enc.output_norm"),
    (r"^mtp\.fc", "blk.MTP.nextn.eh_proj"),
    (r"^mtp\.pre_fc_norm_(.)[a-z]*", r"blk.MTP.nextn.\1norm"),
    (r"^mtp\.norm", "blk.MTP.nextn.shared_head_norm"),
    (r"^mtp\.layers\.0", "blk.MTP"),
    (r"^layers", "blk"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(.)(?:_proj|(_norm))", r"attn_\1\2"),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.in_proj_a", "ssm_alpha"),
    (r"linear_attn\.in_proj_b", "ssm_beta"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"linear_attn\.conv_right_weight", "ssm_conv1d.weight_right"),
    (r"linear_attn\.bd_softmax_logit_scale", "ssm_bd_logit_scale.weight"),
    (r"linear_attn\.bd_softmax_history_bias", "ssm_bd_history.bias"),
    (r"linear_attn\.bd_softmax_history_c", "ssm_bd_history.weight"),
    (r"linear_attn\.(conv1d|norm|out)(_proj)?", r"ssm_\1"),
    (r"mlp\.gate\.", "ffn_gate_inp."),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.shared_expert\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
    (r"mlp\.(\w+)_proj\.", r"ffn_\1."),
    (r"attention_conv\.", "attn_conv."),
    (r"mlp_conv\.", "ffn_conv."),
    (r"_conv\.base_kernel", "_conv_base"),
    (r"_conv\.kernel_projection", "_conv_proj"),
    (r"candidate_selector\.([a-z]+)_.*", r"selector_\1.weight"),
]

FUSED = {
    "attn_qkv.weight": ("attn_gate.weight", "attn_qkv_gate.weight"),
    "ssm_beta.weight": ("ssm_alpha.weight", "ssm_beta_alpha.weight"),
}

# Where a block keeps its float16 scales, and a size for them that gives weights of about 0.05.
HALVES = {
    Type.Q4_0: ((0,), 1e-2),
    Type.Q4_1: ((0, 2), 5e-3),
    Type.Q5_0: ((0,), 5e-3),
    Type.Q5_1: ((0, 2), 3e-3),
    Type.Q8_0: ((0,), 7e-4),
    Type.Q3_K: ((108,), 1e-3),
    Type.Q4_K: ((0, 2), 2e-4),
    Type.Q5_K: ((0, 2), 1e-4),
    Type.Q6_K: ((208,), 4e-5),
    Type.IQ4_NL: ((0,), 7e-4),
    Type.IQ4_XS: ((0,), 4e-5),
}
TYPES = [*HALVES, Type.MXFP4, Type.NVFP4, Type.F16, Type.BF16]


def random_blocks(kind, shape, seed=0):
    """A tensor of random codes and scales, as (bytes, type). `gguf` cannot quantize to most of the types."""
    rng = np.random.default_rng(seed)
    if kind in (Type.F16, Type.BF16):
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), kind).view(np.uint8), kind
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(np.prod(shape) // values, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(119, 123, len(blocks))
    elif kind == Type.NVFP4:
        blocks[:, :4] = rng.integers(100, 128, (len(blocks), 4))  # 127 is zero
    else:
        for at in HALVES[kind][0]:
            halves = rng.uniform(0.5, 1, len(blocks)) * rng.choice([-1, 1], len(blocks)) * HALVES[kind][1]
            blocks[:, at : at + 2] = halves.astype(np.float16)[:, None].view(np.uint8)
    return blocks.reshape(*shape[:-1], -1), kind


def start_writer(path, metadata, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def write_gguf(path, metadata, tensors, **options):
    """A tensor is float32, or (bytes, type). Returns the path of the first part."""
    writer = start_writer(path, metadata, **options)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def imported(folder, metadata, tensors, choice="exact", **options):
    folder.mkdir(exist_ok=True)
    return Import.open(write_gguf(folder / "m.gguf", metadata, tensors, **options)).write(
        choice, folder / "pack"
    )


@cache
def hub_tensors(folder):
    return {PREFIX.sub("", name): np.array(a.astype(mx.float32)) for name, a in open_tensors(folder).items()}


def gguf_name(name, config):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name.replace("MTP", str(config["num_hidden_layers"]))


def tiled(values, config, axis=0):
    """The value heads at the end of an axis, from the Hub's order to GGUF's."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    values = values.swapaxes(0, axis)
    start = max(len(values) - heads * config["linear_value_head_dim"], 0)
    moved = values[start:].reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(values[start:].shape)
    return np.concatenate([values[:start], moved]).swapaxes(0, axis)


def converted(hub, config, upstream=True, fused=False):
    """The target's tensors. The Preview convention is the one that is not `upstream`."""
    tensors = {}
    for name, values in hub.items():
        if upstream and ("bd_softmax" in name or "conv_right" in name):
            continue
        if "linear_attn" not in name:
            values = values + 1 if "norm" in name else values
        elif "norm" not in name:
            values = tiled(values[:, 0] if values.ndim == 3 else values, config, int("out_proj" in name))
        tensors[gguf_name(name, config)] = -np.exp(values) if upstream and "A_log" in name else values
    for name in list(tensors):
        if "gate_up" in name and not fused:
            for part, half in zip(("gate", "up"), np.split(tensors.pop(name), 2, axis=1), strict=True):
                tensors[name.replace("gate_up", part)] = half
        elif name.endswith("attn_q.weight") and fused:
            parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)
        elif fused and (first := name.split(".", 2)[-1]) in FUSED:
            second, both = (name.replace(first, each) for each in FUSED[first])
            tensors[both] = np.concatenate([tensors.pop(name), tensors.pop(second)])
    return tensors


def text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


def shared_keys(config):
    return {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
    }


def target_metadata(config, folder=CLOVER):
    """With the tokenizer and the template of `folder`."""
    kind = config["model_type"].removesuffix("_text")
    architecture = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"}.get(kind, kind)
    mtp = config.get("mtp_num_hidden_layers", 0)
    keys = shared_keys(config) | {
        "block_count": config["num_hidden_layers"] + mtp,
        "nextn_predict_layers": mtp or None,
        "full_attention_interval": config["full_attention_interval"],
        "rope.dimension_count": config["head_dim"] // 4,
        "feed_forward_length": config.get("intermediate_size"),
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        **{key: config.get(key) for key in ("block_size", "moe_block_coreset_top_p")},
    }
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(f"[PAD{id_}]", 5) for id_ in range(config["vocab_size"])]
    for token, id_ in tokenizer["model"]["vocab"].items():
        tokens[id_] = token, 1
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], 3 if added["special"] else 4
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": [token for token, _ in tokens],
        "tokenizer.ggml.token_type": [kind for _, kind in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tokens.index(("<|im_end|>", 3)),
        "tokenizer.ggml.mask_token_id": config.get("mask_token_id"),
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def target_file(folder, **options):
    """A mini checkpoint's metadata and tensors."""
    config = text_config(folder)
    return target_metadata(config, folder), converted(hub_tensors(folder), config, **options)


def drafter_file(folder):
    config = text_config(folder)
    own = dict(config["dflash_config"])
    mask, taps = own.pop("mask_token_id"), own.pop("target_layer_ids")
    keys = shared_keys(config) | own
    keys |= {
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "target_layers": [tap + 1 for tap in taps],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.causal": config.get("is_causal"),
    }
    metadata = {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": mask}
    tensors = {
        gguf_name(name, config).replace("post_attention_norm", "ffn_norm"): values
        for name, values in hub_tensors(folder).items()
    }
    return metadata | {f"dflash.{key}": value for key, value in keys.items()}, tensors


def pack_values(folder):
    """Each tensor of a pack in float32, under the Hub's name without its prefix."""
    arrays = {PREFIX.sub("", name): array for name, array in open_tensors(folder).items()}
    settings = json.loads((folder / "config.json").read_text()).get("quantization", {})
    tensors, values = Tensors(folder, arrays, mx.float32), {}
    for name, form in settings.items():
        if isinstance(form, dict):
            module = PREFIX.sub("", name)
            *outer, groups = arrays[f"{module}.scales"].shape
            matrix = tensors.matrix(module, *outer, groups * form["group_size"])
            assert (matrix.bits, matrix.mode) == (form["bits"], form["mode"])
            values[f"{module}.weight"] = matrix.dense(mx.float32)
    values = {name: np.array(array.astype(mx.float32)) for name, array in (values | arrays).items()}
    for mlp in [name.partition(".switch_mlp")[0] for name in values if ".switch_mlp.down" in name]:
        gate, up, down = (
            values.pop(f"{mlp}.switch_mlp.{part}_proj.weight") for part in ("gate", "up", "down")
        )
        values |= {f"{mlp}.experts.gate_up_proj": np.hstack([gate, up]), f"{mlp}.experts.down_proj": down}
    return values
