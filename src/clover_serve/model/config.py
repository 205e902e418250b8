"""The shapes of the target, from its config.json."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from clover_serve.util.json_fields import JsonFields

MODEL_TYPES = ("clover_moe", "qwen3_5_moe", "qwen3_5")
BLOCK_SIZES = (1, 2, 4, 8, 16, 32)
ROPE_TYPES = ("default", "mrope", "yarn")
SECTIONS = (11, 11, 10)
CLOVER_CONTEXT, BACKBONE_CONTEXT = 131072, 262144
"""Clover's authors state the first. Qwen3.6, whose rotary embedding it keeps, was trained for the second."""


def rope_settings(fields: JsonFields) -> JsonFields:
    """`rope_scaling` is the older spelling. It wins, as people add it and leave `rope_parameters` as it is."""
    return fields.section("rope_scaling").over(fields.section("rope_parameters")).over(fields)


@dataclass(frozen=True)
class AttentionShape:
    """The shape of an attention layer, and its rotary embedding."""

    heads: int
    kv_heads: int
    head_dim: int
    rotated_dims: int
    theta: float
    sections: tuple[int, ...]  # M-RoPE: how many pairs turn by time, by height and by width

    @classmethod
    def read(cls, fields: JsonFields, rotated_share: float) -> "AttentionShape":
        fields.one_of("attention_bias", False)
        fields.one_of("hidden_act", "silu")
        rope = rope_settings(fields)
        rope.one_of("rope_type", *ROPE_TYPES)
        rope.one_of("type", *ROPE_TYPES)
        heads, kv_heads = fields.integer("num_attention_heads"), fields.integer("num_key_value_heads")
        fields.require(heads % kv_heads == 0, "num_attention_heads", "a multiple of num_key_value_heads")
        head_dim = fields.integer("head_dim", fields.integer("hidden_size") // heads)
        rotated = int(head_dim * rope.number("partial_rotary_factor", rotated_share, most=1))
        rope.require(rotated > 0 and rotated % 2 == 0, "partial_rotary_factor", "an even part of a head")
        sections = rope.integers("mrope_section", below=head_dim) or SECTIONS
        rope.require(len(sections) >= 3, "mrope_section", "three numbers")
        return cls(heads, kv_heads, head_dim, rotated, rope.number("rope_theta", least=1), sections)

    def periods(self) -> mx.array:
        return mx.array([self.theta ** (j / self.rotated_dims) for j in range(0, self.rotated_dims, 2)])


@dataclass(frozen=True)
class Yarn:
    """YaRN, which stretches the slow rotations, for a longer context."""

    factor: float
    trained_context: int
    fast_turns: float  # a pair that turns more often than this within the trained context is left alone
    slow_turns: float  # one that turns less often than this is stretched in full
    gain: float  # of the rotated queries and keys

    @classmethod
    def read(cls, rope: JsonFields, stated_context: int | None) -> "Yarn":
        for key, neutral in (("truncate", True), ("mscale", None), ("mscale_all_dim", None)):
            rope.one_of(key, neutral)
        factor = rope.number("factor", least=1, most=1024)
        return cls(
            factor,
            rope.integer("original_max_position_embeddings", stated_context),
            rope.number("beta_fast", 32, least=1e-6),
            rope.number("beta_slow", 1, least=1e-6),
            rope.number("attention_factor", 1 + 0.1 * math.log(factor)),
        )

    @property
    def context(self) -> int:
        return min(int(self.trained_context * self.factor), 2**31 - 1)

    def periods(self, shape: AttentionShape) -> mx.array:
        dims = shape.rotated_dims

        def pair(angles: float) -> float:
            return (
                dims * math.log(self.trained_context / (2 * math.pi * angles)) / (2 * math.log(shape.theta))
            )

        low, high = max(math.floor(pair(self.fast_turns)), 0), min(math.ceil(pair(self.slow_turns)), dims - 1)
        stretched = np.clip((np.arange(dims // 2) - low) / max(high - low, 1e-3), 0, 1)
        return shape.periods() / mx.array((1 - stretched + stretched / self.factor).astype(np.float32))


def read_attention(fields: JsonFields, rotated_share: float) -> tuple[AttentionShape, Yarn | None]:
    shape, rope = AttentionShape.read(fields, rotated_share), rope_settings(fields)
    if "yarn" not in (rope.get("rope_type"), rope.get("type")):
        return shape, None
    rope.require(shape.theta > 1, "rope_theta", "above 1")
    return shape, Yarn.read(rope, fields.get("max_position_embeddings"))


@dataclass(frozen=True)
class DeltaShape:
    """The shape of a Gated DeltaNet layer."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, fields: JsonFields) -> "DeltaShape":
        key_heads, value_heads = (
            fields.integer("linear_num_key_heads"),
            fields.integer("linear_num_value_heads"),
        )
        fields.require(value_heads % key_heads == 0, "linear_num_value_heads", "a multiple of the key heads")
        key_dim, value_dim = fields.integer("linear_key_head_dim"), fields.integer("linear_value_head_dim")
        return cls(
            key_heads, key_dim, value_heads, value_dim, fields.integer("linear_conv_kernel_dim", least=2)
        )


@dataclass(frozen=True)
class MoeShape:
    """The shape of a mixture of experts."""

    experts: int
    top_k: int
    shared_width: int  # 0: no shared expert

    @classmethod
    def read(cls, fields: JsonFields) -> "MoeShape":
        experts, top_k = fields.integer("num_experts"), fields.integer("num_experts_per_tok")
        fields.require(top_k <= experts, "num_experts_per_tok", "at most num_experts")
        fields.one_of("norm_topk_prob", True)
        shared = fields.one_of("num_shared_experts", 1, 0)
        return cls(
            experts, top_k, fields.integer("shared_expert_intermediate_size", least=0) if shared else 0
        )


@dataclass(frozen=True)
class PreviewConfig:
    """Clover's second pathway."""

    mask_id: int
    block_size: int
    threshold: float
    coreset_top_p: float | None

    @classmethod
    def read(cls, fields: JsonFields) -> "PreviewConfig":
        top_p = fields.number("moe_block_coreset_top_p", 0.9, least=1e-6, most=1)
        return cls(
            mask_id=read_mask_id(fields),
            block_size=int(fields.one_of("block_size", *reversed(BLOCK_SIZES))),
            threshold=fields.section("denoising_config").number("threshold", 0.95, most=1),
            coreset_top_p=top_p if fields.flag("moe_block_coreset_enabled", True) else None,
        )


@dataclass(frozen=True)
class TargetConfig:
    """The target's shapes and limits."""

    hidden: int
    vocabulary: int
    context: int
    eps: float
    tied_head: bool
    full_attention: tuple[bool, ...]  # per layer; the others are DeltaNet
    attention: AttentionShape
    delta: DeltaShape
    mlp_width: int  # of one expert, if there are experts
    moe: MoeShape | None
    preview: PreviewConfig | None  # Clover has one, unless its weights came from a causal-only file
    mask_id: int | None  # Clover's, which is never generated even then
    stop_ids: tuple[int, ...]
    yarn: Yarn | None = None

    def periods(self) -> mx.array:
        """Of the rotary embedding."""
        return self.yarn.periods(self.attention) if self.yarn else self.attention.periods()

    @property
    def longest_context(self) -> int:
        """The most that a user may ask for."""
        return (
            BACKBONE_CONTEXT if self.mask_id is not None and self.context == CLOVER_CONTEXT else self.context
        )

    @classmethod
    def read(cls, top: JsonFields) -> "TargetConfig":
        kind = str(top.get("model_type")).removesuffix("_text")
        top.require(kind in MODEL_TYPES, "model_type", "one of " + ", ".join(MODEL_TYPES))
        fields = top.section("text_config").over(top)
        fields.one_of("attn_output_gate", True)
        moe = None if kind == "qwen3_5" else MoeShape.read(fields)
        vocabulary, clover = fields.integer("vocab_size"), kind == "clover_moe"
        attention, yarn = read_attention(fields, rotated_share=0.25)
        return cls(
            hidden=fields.integer("hidden_size"),
            vocabulary=vocabulary,
            context=max(fields.integer("max_position_embeddings", least=2), yarn.context if yarn else 0),
            eps=fields.number("rms_norm_eps", 1e-6),
            tied_head=fields.flag("tie_word_embeddings", False),
            full_attention=read_layer_kinds(fields),
            attention=attention,
            delta=DeltaShape.read(fields),
            mlp_width=fields.integer("moe_intermediate_size" if moe else "intermediate_size"),
            moe=moe,
            preview=PreviewConfig.read(fields) if clover and not fields.flag("causal_only", False) else None,
            mask_id=read_mask_id(fields) if clover else None,
            stop_ids=fields.integers("eos_token_id", below=vocabulary),
            yarn=yarn,
        )


def read_mask_id(fields: JsonFields) -> int:
    mask_id = fields.integer("mask_token_id", least=0)
    fields.require(mask_id < fields.integer("vocab_size"), "mask_token_id", "below vocab_size")
    return mask_id


def read_layer_count(fields: JsonFields) -> int:
    layers = fields.integer("num_hidden_layers")
    fields.require(layers <= 1024, "num_hidden_layers", "at most 1024")
    return layers


def read_layer_kinds(fields: JsonFields) -> tuple[bool, ...]:
    layers, kinds = read_layer_count(fields), fields.get("layer_types")
    if kinds is None:
        interval = fields.integer("full_attention_interval", 4)
        return tuple((index + 1) % interval == 0 for index in range(layers))
    known = isinstance(kinds, list) and all(kind in ("full_attention", "linear_attention") for kind in kinds)
    fields.require(
        known and len(kinds) == layers, "layer_types", f"{layers} of full_attention or linear_attention"
    )
    return tuple(kind == "full_attention" for kind in kinds)
