"""The shapes of a DFlash drafter, from its config.json."""

from dataclasses import dataclass

from ..kernels.operands import MAX_STEP_ROWS
from .config import AttentionShape, TargetConfig, read_layer_count
from .fields import Fields


@dataclass(frozen=True)
class DrafterConfig:
    """DFlash2."""

    layers: int
    mlp_width: int
    eps: float
    attention: AttentionShape
    window: int
    causal: bool
    block_size: int  # the anchor included
    mask_id: int
    taps: tuple[int, ...]  # the target layers whose outputs it reads
    conv_group: int
    rank: int
    candidates: int

    @classmethod
    def read(cls, top: Fields, target: TargetConfig) -> "DrafterConfig":
        top.require(
            top.get("architectures") == ["DFlash2DraftModel"], "architectures", '["DFlash2DraftModel"]'
        )
        fields = top.section("dflash_config").over(top)
        for key, neutral in (
            ("speculators_model_type", None),
            ("final_logit_softcapping", None),
            ("input_embedding_scale", 1),
            ("output_multiplier", 1),
            ("conv_kernel_size", 2),
        ):
            fields.one_of(key, neutral)
        target_layers = len(target.full_attention)
        for key, size in (
            ("hidden_size", target.hidden),
            ("vocab_size", target.vocabulary),
            ("num_target_layers", target_layers),
        ):
            fields.require(fields.get(key, size) == size, key, f"{size} for a drafter of this model")

        layers = read_layer_count(fields)
        sliding = ["sliding_attention"] * layers
        kinds = fields.get("layer_types", sliding if fields.flag("use_swa", False) else None)
        fields.require(kinds == sliding, "layer_types", "sliding_attention in every layer")
        config = cls(
            layers=layers,
            mlp_width=fields.integer("intermediate_size"),
            eps=fields.number("rms_norm_eps", 1e-6),
            attention=AttentionShape.read(fields, rotated_share=1.0),
            window=fields.integer(
                "swa_window_size" if fields.get("swa_window_size") else "sliding_window", least=2
            ),
            causal=fields.flag("is_causal", fields.flag("causal", True)),
            block_size=fields.integer("block_size", least=2),
            mask_id=fields.integer("mask_token_id", least=0),
            taps=fields.integers("target_layer_ids", below=target_layers),
            conv_group=fields.integer("conv_group_size"),
            rank=fields.integer("selector_rank"),
            candidates=fields.integer("selector_top_k"),
        )
        fields.require(bool(config.taps), "target_layer_ids", "a list of layers")
        fields.require(config.block_size <= MAX_STEP_ROWS, "block_size", f"at most {MAX_STEP_ROWS}")
        fields.require(config.mask_id < target.vocabulary, "mask_token_id", "below vocab_size")
        fields.require(target.hidden % config.conv_group == 0, "conv_group_size", "a divisor of hidden_size")
        return config
