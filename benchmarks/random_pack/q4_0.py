"""The pack's causal network as a GGUF for llama.cpp. Every weight has the same value in both."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from tqdm import tqdm

from . import plan
from .values import RandomQuantized, draw

BLOCK, BLOCK_BYTES = 32, 18

# The preview pass's tensors are not here: llama.cpp runs the causal pass only.
NAMES = {
    "model.embed_tokens": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head": "output.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "self_attn.q_proj": "attn_q.weight",
    "self_attn.k_proj": "attn_k.weight",
    "self_attn.v_proj": "attn_v.weight",
    "self_attn.o_proj": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv": "attn_qkv.weight",
    "linear_attn.in_proj_z": "attn_gate.weight",
    "linear_attn.in_proj_a": "ssm_alpha.weight",
    "linear_attn.in_proj_b": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj": "ssm_out.weight",
    "mlp.gate": "ffn_gate_inp.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp.weight",
    **{f"mlp.{part}_proj": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    **{f"mlp.switch_mlp.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp.weight" for part in ("gate", "up", "down")},
}


def write_gguf(path: Path, config: plan.Config, tokenizer: plan.Config, template: str, seed: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "qwen35moe" if "num_experts" in config else "qwen35")
    _describe_network(writer, config)
    _describe_tokenizer(writer, tokenizer, config["vocab_size"])
    writer.add_chat_template(template)
    tensors = list(_tensors(config))
    for name, _, parameter in tensors:
        shape = tuple(size for size in parameter.shape if size > 1)
        if parameter.bits == 4:
            size, kind = math.prod(shape) // BLOCK * BLOCK_BYTES, gguf.GGMLQuantizationType.Q4_0
        else:
            size, kind = math.prod(shape) * 4, gguf.GGMLQuantizationType.F32
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, role, parameter in tqdm(tensors, desc=path.name, unit="tensor"):
        writer.write_tensor_data(_tile_value_heads(_encode(draw(parameter, seed), role), role, config))
    writer.close()


def _tensors(config: plan.Config) -> Iterator[tuple[str, str, plan.Parameter]]:
    """Each tensor's name in the file, that name without its layer, and where its values come from."""
    for parameter in plan.model_parameters(config):
        name = parameter.name.removeprefix(plan.PREFIX)
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        if role := NAMES.get(layer[2] if layer else name):
            yield (f"blk.{layer[1]}.{role}" if layer else role), role, parameter


def _encode(value: np.ndarray | RandomQuantized, role: str) -> np.ndarray:
    if isinstance(value, RandomQuantized):
        if value.bits == 4:
            return _q4_0_blocks(value)
        return (value.codes.astype(np.float32) - 128) * np.repeat(value.scales, plan.GROUP, axis=-1)
    if role == "ssm_a":
        return -np.exp(value)
    zero_centred = role.endswith("norm.weight") and role != "ssm_norm.weight"
    return value + 1 if zero_centred else value


def _q4_0_blocks(value: RandomQuantized) -> np.ndarray:
    """MLX puts neighbours in one byte; Q4_0 puts values j and j + 16 there, after the block's scale."""
    halves = value.codes.reshape(-1, 16).view(np.uint64)  # [blocks, values 0-15 | values 16-31]
    first, second, low = halves[:, 0], halves[:, 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    even = ((first & low) | (second & low) << 4).view(np.uint8).reshape(-1, 8)
    odd = ((first >> 4 & low) | (second & ~low)).view(np.uint8).reshape(-1, 8)
    blocks = np.empty((len(halves), BLOCK_BYTES // 2), np.uint16)
    blocks[:, 0] = np.repeat(value.scales.astype(np.float16).view(np.uint16), plan.GROUP // BLOCK)
    blocks[:, 1:] = odd.astype(np.uint16) << 8 | even
    return blocks.view(np.uint8).reshape(*value.codes.shape[:-1], -1)


def _tile_value_heads(array: np.ndarray, role: str, config: plan.Config) -> np.ndarray:
    """The pack keeps a key head's value heads together; GGUF has all the firsts, then all the seconds."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tile(part: np.ndarray, outer: int = 1) -> np.ndarray:
        return part.reshape(outer, keys, values // keys, -1).swapaxes(1, 2).reshape(part.shape)

    match role.partition(".")[0]:
        case "attn_qkv" | "ssm_conv1d":
            start = 2 * keys * config["linear_key_head_dim"]
            return np.concatenate([array[:start], tile(array[start:])])
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt":
            return tile(array)
        case "ssm_out":  # its heads are columns, each a whole number of blocks
            return tile(array, outer=len(array))
        case _:
            return array


def _describe_network(writer: gguf.GGUFWriter, config: plan.Config) -> None:
    rotated = int(config["head_dim"] * config["partial_rotary_factor"])
    writer.add_name("Random weights")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_dimension_sections([len(range(axis, rotated // 2, 3)) for axis in range(3)] + [0])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    else:
        writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: plan.Config, vocab_size: int) -> None:
    entries = [(f"[PAD{token}]", gguf.TokenType.UNUSED) for token in range(vocab_size)]
    for text, token in tokenizer["model"]["vocab"].items():
        entries[token] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([int(kind) for _, kind in entries])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(plan.END_OF_TEXT)
    writer.add_eos_token_id(plan.IM_END)
    writer.add_add_bos_token(False)
