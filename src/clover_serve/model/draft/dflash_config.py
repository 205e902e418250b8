"""The shapes of a DFlash or DFlash2 drafter, from its config.json."""

from dataclasses import dataclass

from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.model.config import AttentionShape, TargetConfig, Yarn, read_attention, read_layer_count
from clover_serve.util.json_fields import JsonFields

FIRST, SECOND = ["DFlashDraftModel"], ["DFlash2DraftModel"]
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class DFlashConfig:
    """A DFlash drafter's shapes. DFlash2 has them too."""

    mlp_width: int
    eps: float
    attention: AttentionShape
    yarn: Yarn | None
    sliding: tuple[bool, ...]  # per layer; the others see the whole context
    window: int  # of the sliding layers
    causal: bool  # within the block, in the sliding layers
    full_causal: bool  # and in the others
    block_size: int  # the anchor included
    mask_id: int
    aux_layers: tuple[int, ...]  # the target layers whose outputs it reads

    @property
    def layers(self) -> int:
        return len(self.sliding)

    @classmethod
    def read(cls, top: JsonFields, target: TargetConfig) -> "DFlashConfig":
        fields = top.section("dflash_config").over(top)
        require_fit(fields, target)
        sliding = read_sliding(fields)
        window_key = "swa_window_size" if fields.get("swa_window_size") else "sliding_window"
        attention, yarn = read_attention(fields, rotated_share=1.0)
        fields.require(
            not yarn or attention.rotated_dims == attention.head_dim, "partial_rotary_factor", "1 with YaRN"
        )
        config = DFlashConfig(
            mlp_width=fields.integer("intermediate_size"),
            eps=fields.number("rms_norm_eps", 1e-6),
            attention=attention,
            yarn=yarn,
            sliding=sliding,
            window=fields.integer(window_key, least=2) if any(sliding) else 0,
            causal=fields.flag("is_causal", fields.flag("causal", True)),
            full_causal=fields.flag("is_causal", fields.flag("causal", False)),
            block_size=fields.integer("block_size", least=2),
            mask_id=fields.integer("mask_token_id", least=0),
            aux_layers=fields.integers("target_layer_ids", below=len(target.full_attention)),
        )
        fields.require(bool(config.aux_layers), "target_layer_ids", "a list of layers")
        fields.require(config.block_size <= MAX_DECODE_TOKENS, "block_size", f"at most {MAX_DECODE_TOKENS}")
        fields.require(config.mask_id < target.vocabulary, "mask_token_id", "below vocab_size")
        return config


@dataclass(frozen=True)
class DFlash2Config(DFlashConfig):
    """A DFlash2 drafter's shapes."""

    conv_group: int
    rank: int
    candidates: int

    @classmethod
    def read(cls, top: JsonFields, target: TargetConfig) -> "DFlash2Config":
        common, fields = DFlashConfig.read(top, target), top.section("dflash_config").over(top)
        fields.one_of("conv_kernel_size", 2)
        fields.require(all(common.sliding), "layer_types", f"{SLIDING} in every layer")
        config = cls(
            **vars(common),
            conv_group=fields.integer("conv_group_size"),
            rank=fields.integer("selector_rank"),
            candidates=fields.integer("selector_top_k"),
        )
        fields.require(target.hidden % config.conv_group == 0, "conv_group_size", "a divisor of hidden_size")
        return config


def is_dflash2(top: JsonFields) -> bool:
    """Both versions have one `model_type`, so only `architectures` tells them apart."""
    return bool(top.get("architectures") == SECOND)


def read_drafter_config(top: JsonFields, target: TargetConfig) -> DFlashConfig:
    known = top.get("architectures") in (FIRST, SECOND)
    top.require(known, "architectures", f'["{SECOND[0]}"] or ["{FIRST[0]}"]')
    return (DFlash2Config if is_dflash2(top) else DFlashConfig).read(top, target)


def require_fit(fields: JsonFields, target: TargetConfig) -> None:
    for key, neutral in (
        ("speculators_model_type", None),
        ("final_logit_softcapping", None),
        ("input_embedding_scale", 1),
        ("output_multiplier", 1),
    ):
        fields.one_of(key, neutral)
    for key, size in (
        ("hidden_size", target.hidden),
        ("vocab_size", target.vocabulary),
        ("num_target_layers", len(target.full_attention)),
    ):
        fields.require(fields.get(key, size) == size, key, f"{size} for a drafter of this model")


def read_sliding(fields: JsonFields) -> tuple[bool, ...]:
    layers = read_layer_count(fields)
    kinds = fields.get("layer_types", [SLIDING if fields.flag("use_swa", False) else FULL] * layers)
    known = (
        isinstance(kinds, list) and len(kinds) == layers and all(kind in (SLIDING, FULL) for kind in kinds)
    )
    fields.require(known, "layer_types", f"{layers} of {SLIDING} or {FULL}")
    return tuple(kind == SLIDING for kind in kinds)
