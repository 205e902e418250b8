"""The Hub's config.json and generation_config.json, from a file's metadata."""

from collections.abc import Mapping
from typing import Any

from clover_serve.util.json_fields import JsonFields
from .header import GgufFile
from .names import PREVIEW_SUFFIX, mtp_layers
from .vocabulary import Vocabulary

Json = dict[str, Any]

MAX_LAYERS = 1024
QWEN_TYPES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}

SIZES = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
DENSE_SIZES = {"intermediate_size": "feed_forward_length"}
MOE_SIZES = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
DELTA_SIZES = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
VISION_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
}

QWEN_GENERATION: Json = {"do_sample": True, "temperature": 1.0, "top_k": 20, "top_p": 0.95}
CLOVER_GENERATION: Json = {
    "do_sample": False,
    "max_new_tokens": 24576,
    "presence_penalty": 0.9,
    "repetition_penalty": 1.05,
    "dllm_length_penalty": 10.0,
    "dllm_length_penalty_start": 8192,
    "dllm_length_penalty_window": 8192,
}
CLOVER_THINKING: Json = {
    "dllm_think_end_bias": 10.0,
    "dllm_think_end_start": 4096,
    "dllm_think_end_window": 4096,
}
"""The published defaults. A GGUF has no place for any but the sampling settings."""


class PrefixedMetadata:
    """The metadata under one prefix."""

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self.fields, self.prefix = file.fields, prefix

    def __call__(self, key: str) -> str:
        return f"{self.prefix}.{key}"

    def sizes(self, names: Mapping[str, str]) -> Json:
        return {hub: self.fields.integer(self(key)) for hub, key in names.items()}

    def given(self, names: Mapping[str, str]) -> Json:
        """Optional values, which are checked when the config is read."""
        return {hub: value for hub, key in names.items() if (value := self.fields.get(self(key))) is not None}

    def blocks(self) -> int:
        count = self.fields.integer(self("block_count"))
        self.fields.require(count <= MAX_LAYERS, self("block_count"), f"at most {MAX_LAYERS}")
        return count

    def for_each_block(self, key: str, default: list[bool]) -> list[bool]:
        flags = self.fields.get(self(key), default)
        self.fields.require(
            isinstance(flags, list) and len(flags) == len(default), self(key), "one flag a block"
        )
        return [bool(flag) for flag in flags]

    def shared_settings(self) -> Json:
        """What the target and the drafter have in common."""
        rope = {"rope_type": "default", "rope_theta": self.fields.number(self("rope.freq_base"), least=1)}
        if self.fields.get(self("rope.scaling.type"), "none") != "none":
            rope |= self.given(
                {
                    "rope_type": "rope.scaling.type",
                    "factor": "rope.scaling.factor",
                    "original_max_position_embeddings": "rope.scaling.original_context_length",
                    "beta_fast": "rope.scaling.yarn_beta_fast",
                    "beta_slow": "rope.scaling.yarn_beta_slow",
                }
            )
        eps = self.fields.number(self("attention.layer_norm_rms_epsilon"))
        return {**self.sizes(SIZES), "hidden_act": "silu", "rms_norm_eps": eps, "rope_parameters": rope}


def target_config(file: GgufFile, architecture: str, vocabulary: Vocabulary) -> Json:
    keys, fields = PrefixedMetadata(file, architecture), file.fields
    blocks, mtp = keys.blocks(), mtp_layers(file)
    fields.require(mtp < blocks, keys("nextn_predict_layers"), "less than the number of blocks")
    interval = fields.integer(keys("full_attention_interval"), 4)
    recurrent = keys.for_each_block(
        "attention.recurrent_layers", [(i + 1) % interval > 0 for i in range(blocks)]
    )
    config = keys.shared_settings() | keys.sizes(
        DELTA_SIZES | (DENSE_SIZES if architecture == "qwen35" else MOE_SIZES)
    )
    rope, share = config["rope_parameters"], fields.integer(keys("rope.dimension_count")) / config["head_dim"]
    rope["partial_rotary_factor"] = share
    if sections := fields.integers(keys("rope.dimension_sections"), below=config["head_dim"]):
        rope |= {"mrope_interleaved": True, "mrope_section": list(sections[:3])}
    config |= {
        "vocab_size": vocabulary.size,
        "num_hidden_layers": blocks - mtp,
        "full_attention_interval": interval,
        "layer_types": [
            "linear_attention" if flag else "full_attention" for flag in recurrent[: blocks - mtp]
        ],
        "linear_value_head_dim": fields.integer(keys("ssm.inner_size")) // config["linear_num_value_heads"],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "eos_token_id": stop_ids(vocabulary),
    }
    if kind := QWEN_TYPES.get(architecture):
        return {
            "model_type": kind,
            "text_config": config | {"model_type": f"{kind}_text", "mtp_num_hidden_layers": mtp},
        }
    masks = vocabulary.find("mask", "<|mask|>")
    fields.require(bool(masks), "tokenizer.ggml.mask_token_id", "a token")
    config |= {"model_type": "clover_moe", "mask_token_id": masks[0]}
    if not any(name.endswith(PREVIEW_SUFFIX) for name in file.tensors):
        return config | {"causal_only": True}
    preview = ("block_size", "moe_block_coreset_enabled", "moe_block_coreset_top_p")
    return config | keys.given({key: key for key in preview})


def stop_ids(vocabulary: Vocabulary) -> list[int]:
    """A file names only the end of a turn."""
    return vocabulary.find("eos", "<|im_end|>", "<|endoftext|>")


def generation_config(fields: JsonFields, architecture: str, vocabulary: Vocabulary) -> Json:
    """A dense model's holds only what the file says, which leaves the rest to the catalogue's advice."""
    config = dict({"clover_moe": CLOVER_GENERATION, "qwen35moe": QWEN_GENERATION}.get(architecture, {}))
    if architecture == "clover_moe" and "</think>" in vocabulary.ids:
        config |= CLOVER_THINKING | {"dllm_think_end_token_id": vocabulary.ids["</think>"]}
    for name, key, most in (("temperature", "temp", 100), ("top_p", "top_p", 1), ("min_p", "min_p", 1)):
        if fields.get(f"general.sampling.{key}") is not None:
            config[name] = fields.number(f"general.sampling.{key}", most=most)
    if fields.get("general.sampling.top_k") is not None:
        config["top_k"] = fields.integer("general.sampling.top_k", least=-1)
    if not config:
        return {}
    config.setdefault("do_sample", True)
    padding = vocabulary.find("padding", "<|endoftext|>")
    return config | {"eos_token_id": stop_ids(vocabulary), "pad_token_id": padding[0] if padding else None}


def dflash_config(file: GgufFile, architecture: str) -> Json:
    keys, fields = PrefixedMetadata(file, architecture), file.fields
    layers, second_version = keys.blocks(), "selector_hidden.weight" in file.tensors
    # llama.cpp names the layer whose input the drafter reads. The forks keep the Hub's numbers, which name outputs.
    shift = int(architecture == "dflash")
    aux_keys = [keys(key) for key in ("target_layers", "target_layer_ids", "dflash.target_layer_ids")]
    aux_key = first_given(fields, *aux_keys)
    aux_layers = [layer - shift for layer in fields.integers(aux_key, below=MAX_LAYERS)]
    fields.require(bool(aux_layers) and min(aux_layers) >= 0, aux_key, "a list of layers")
    mask_key = first_given(
        fields, "tokenizer.ggml.mask_token_id", keys("mask_token_id"), keys("dflash.mask_token_id")
    )
    own = {
        "block_size": fields.integer(first_given(fields, keys("block_size"), keys("dflash.block_size"))),
        "mask_token_id": fields.integer(mask_key, least=0),
        "target_layer_ids": aux_layers,
    }
    if second_version:
        selector = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
        own |= keys.sizes({key: key for key in selector})
    shared = keys.shared_settings()
    fields.one_of(keys("rope.dimension_count"), shared["head_dim"])
    fields.one_of(keys("attention.value_scale"), 1)
    window = fields.integer(keys("attention.sliding_window"), 0, least=0)
    sliding = keys.for_each_block("attention.sliding_window_pattern", [window > 0] * layers)
    return {
        "architectures": ["DFlash2DraftModel" if second_version else "DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": own,
        **shared,
        "num_hidden_layers": layers,
        "intermediate_size": fields.integer(keys("feed_forward_length")),
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in sliding],
        "sliding_window": window or None,
        "use_sliding_window": window > 0,
        **({"is_causal": False} if second_version else {}),
        **keys.given(
            {
                "is_causal": "attention.causal",
                "output_multiplier": "logit_scale",
                "input_embedding_scale": "embedding_scale",
                "final_logit_softcapping": "final_logit_softcapping",
            }
        ),
    }


def first_given(fields: JsonFields, *keys: str) -> str:
    return next((key for key in keys if fields.get(key) is not None), keys[0])


def vision_config(file: GgufFile) -> Json:
    keys, fields = PrefixedMetadata(file, "clip.vision"), file.fields
    fields.require(
        fields.get("clip.projector_type") == "qwen3vl_merger", "clip.projector_type", "qwen3vl_merger"
    )
    config = keys.sizes(VISION_SIZES)
    side = fields.integer(keys("image_size")) // config["patch_size"]
    config |= {
        "depth": keys.blocks(),
        "num_position_embeddings": side * side,
        "in_channels": 3,
        "temporal_patch_size": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "deepstack_visual_indexes": [],
    }
    return {"model_type": "qwen3_5_moe_vision", "vision_config": config}
