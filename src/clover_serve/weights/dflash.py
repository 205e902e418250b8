"""Builds the DFlash2 drafter."""

from pathlib import Path

import mlx.core as mx

from ..kernels.operands import Codebooks, HeadWeights, Matrix
from ..model.dflash import Conv, DFlash, DraftLayer, Head
from ..model.dflash_config import DrafterConfig
from ..model.layers import Mlp
from ..model.target import Target
from .matrices import join, quantize_for_drafting
from .target import PREFIX, build_mlp
from .tensors import Tensors

COMMON_TOKENS = 98_304
"""Qwen's ids below this cover English and code. The head is nearly half of a drafting pass."""

SPECIAL_TOKENS = 512
"""The control tokens lie among the vocabulary's last ids. With these, the head's rows are a multiple of 8."""


def drafter_tensors(folder: Path, stored: dict[str, mx.array], dtype: mx.Dtype) -> Tensors:
    return Tensors(folder, {PREFIX.sub("", name): array for name, array in stored.items()}, dtype)


def build_dflash(config: DrafterConfig, tensors: Tensors, target: Target) -> DFlash:
    """The drafter, with its weights still unread. It borrows the target's embedding and head."""
    hidden, vocabulary = target.config.hidden, target.config.vocabulary
    built = [tensors.stage(build_layer(config, tensors, f"layers.{i}", hidden)) for i in range(config.layers)]
    layers = [layer for layer, _ in built]
    predecessor, successor = (
        tensors.take(f"candidate_selector.{side}_codebook", (vocabulary, config.rank))
        for side in ("predecessor", "successor")
    )
    drafter = DFlash(
        config=config,
        kernels=target.kernels,
        dtype=target.dtype,
        embedding=target.embedding,
        fc=shrink(tensors.matrix("fc", hidden, len(config.taps) * hidden), tensors.dtype),
        hidden_norm=tensors.float32("hidden_norm.weight", hidden),
        context_kv=join(*(matrix for _, kv in built for matrix in kv)),
        key_norms=mx.stack([layer.heads.key_norm for layer in layers]),
        layers=layers,
        final_norm=tensors.float32("norm.weight", hidden),
        full_head=Head(target.head, mx.arange(vocabulary)),
        trimmed_head=trim_head(target.head),
        hidden_projection=tensors.matrix("candidate_selector.hidden_projection", config.rank, hidden),
        codebooks=Codebooks(predecessor, successor),
    )
    tensors.finish()
    target.taps = config.taps
    return tensors.stage(drafter)


def shrink(matrix: Matrix, dtype: mx.Dtype) -> Matrix:
    """4 bits make a drafter much faster, and cannot change a reply. float32 asks for no rounding at all."""
    return matrix if dtype == mx.float32 else quantize_for_drafting(matrix)


def trim_head(head: Matrix) -> Head:
    vocabulary = head.out_features
    if vocabulary <= COMMON_TOKENS + SPECIAL_TOKENS:
        return Head(head, mx.arange(vocabulary))
    tokens = mx.concatenate([mx.arange(COMMON_TOKENS), mx.arange(vocabulary - SPECIAL_TOKENS, vocabulary)])
    return Head(head.take(tokens), tokens)


def build_layer(
    config: DrafterConfig, tensors: Tensors, name: str, hidden: int
) -> tuple[DraftLayer, list[Matrix]]:
    """The layer, and its key and value projections on their own."""
    shape, dtype = config.attention, tensors.dtype
    width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = {"q": (width, hidden), "k": (kv_width, hidden), "v": (kv_width, hidden), "o": (hidden, width)}
    q, k, v, o = (
        shrink(tensors.matrix(f"{name}.self_attn.{p}_proj", *size), dtype) for p, size in sizes.items()
    )
    mlp = build_mlp(tensors, f"{name}.mlp", config.mlp_width, hidden)

    def conv(module: str) -> Conv:
        projection = tensors.matrix(
            f"{name}.{module}.kernel_projection", 4 * hidden // config.conv_group, hidden
        )
        return Conv(projection.dense(dtype), tensors.float32(f"{name}.{module}.base_kernel", 2, 2, hidden))

    layer = DraftLayer(
        input_norm=tensors.float32(f"{name}.input_layernorm.weight", hidden),
        attention_conv=conv("attention_conv"),
        qkv=join(q, k, v),
        heads=HeadWeights(
            query_norm=tensors.float32(f"{name}.self_attn.q_norm.weight", shape.head_dim),
            key_norm=tensors.float32(f"{name}.self_attn.k_norm.weight", shape.head_dim),
            periods=shape.periods(),
            query_heads=shape.heads,
            kv_heads=shape.kv_heads,
            gated=False,
            eps=config.eps,
        ),
        out_proj=o,
        post_norm=tensors.float32(f"{name}.post_attention_layernorm.weight", hidden),
        mlp_conv=conv("mlp_conv"),
        mlp=Mlp(shrink(mlp.gate_up, dtype), shrink(mlp.down, dtype)),
    )
    return layer, [k, v]
