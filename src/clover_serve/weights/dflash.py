"""Builds a DFlash or DFlash2 drafter."""

from pathlib import Path

import mlx.core as mx

from clover_serve.kernels.operands import Codebooks, HeadWeights, Matrix
from clover_serve.model.draft.common import KVCacheGroup
from clover_serve.model.draft.dflash import ContextKeys, DFlash, DraftLayer
from clover_serve.model.draft.dflash2 import Conv, DFlash2
from clover_serve.model.draft.dflash_config import DFlash2Config, DFlashConfig
from clover_serve.model.target import Target
from .draft_quantization import shrink, shrink_mlp, trim_head, whole_head
from .matrices import join
from .target import PREFIX, build_mlp
from .tensors import Tensors


def drafter_tensors(folder: Path, stored: dict[str, mx.array], dtype: mx.Dtype) -> Tensors:
    return Tensors(folder, {PREFIX.sub("", name): array for name, array in stored.items()}, dtype)


def build_dflash(config: DFlashConfig, tensors: Tensors, target: Target) -> DFlash:
    """The drafter, with its weights still unread. It borrows the target's embedding and head."""
    drafter = build_common(config, tensors, target)
    if isinstance(config, DFlash2Config):
        drafter = add_second_version(drafter, config, tensors)
    tensors.finish()
    target.aux_layers = config.aux_layers
    return tensors.stage(drafter)


def build_common(config: DFlashConfig, tensors: Tensors, target: Target) -> DFlash:
    hidden = target.config.hidden
    built = [tensors.stage(build_layer(config, tensors, index, hidden)) for index in range(config.layers)]
    groups, context_keys = [], []
    for index, slides in enumerate(span_kinds(config)):
        own = [(layer, kv) for layer, kv in built if layer.group == index]
        name, sliding_window = ("dflash", config.window) if slides else ("dflash_full", None)
        groups.append(KVCacheGroup(name, len(own), config.attention, sliding_window, target.dtype))
        context_keys.append(
            ContextKeys(
                kv=join(*(matrix for _, kv in own for matrix in kv)),
                key_norms=mx.stack([layer.heads.key_norm for layer, _ in own]),
            )
        )
    return DFlash(
        config=config,
        kernels=target.kernels,
        dtype=target.dtype,
        embedding=target.embedding,
        fc=shrink(tensors.matrix("fc", hidden, len(config.aux_layers) * hidden), tensors.dtype),
        hidden_norm=tensors.float32("hidden_norm.weight", hidden),
        groups=groups,
        context_keys=context_keys,
        layers=[layer for layer, _ in built],
        final_norm=tensors.float32("norm.weight", hidden),
        full_head=whole_head(target.head),
        trimmed_head=trim_head(target.head),
    )


def span_kinds(config: DFlashConfig) -> list[bool]:
    """For each group, whether its layers slide."""
    return list(dict.fromkeys(config.sliding))


def build_layer(
    config: DFlashConfig, tensors: Tensors, index: int, hidden: int
) -> tuple[DraftLayer, list[Matrix]]:
    """The layer, and its key and value projections on their own."""
    name, slides = f"layers.{index}", config.sliding[index]
    shape, dtype, yarn = config.attention, tensors.dtype, config.yarn
    width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = {"q": (width, hidden), "k": (kv_width, hidden), "v": (kv_width, hidden), "o": (hidden, width)}
    q, k, v, o = (
        shrink(tensors.matrix(f"{name}.self_attn.{p}_proj", *size), dtype) for p, size in sizes.items()
    )
    gain = yarn.gain if yarn else 1  # the whole head is rotated, so the norm before may apply it
    layer = DraftLayer(
        group=span_kinds(config).index(slides),
        slot=config.sliding[:index].count(slides),
        causal=config.causal if slides else config.full_causal,
        input_norm=tensors.float32(f"{name}.input_layernorm.weight", hidden),
        qkv=join(q, k, v),
        heads=HeadWeights(
            query_norm=gain * tensors.float32(f"{name}.self_attn.q_norm.weight", shape.head_dim),
            key_norm=gain * tensors.float32(f"{name}.self_attn.k_norm.weight", shape.head_dim),
            periods=yarn.periods(shape) if yarn else shape.periods(),
            query_heads=shape.heads,
            kv_heads=shape.kv_heads,
            gated=False,
            eps=config.eps,
        ),
        out_proj=o,
        post_norm=tensors.float32(f"{name}.post_attention_layernorm.weight", hidden),
        mlp=shrink_mlp(build_mlp(tensors, f"{name}.mlp", config.mlp_width, hidden), dtype),
    )
    return layer, [k, v]


def add_second_version(common: DFlash, config: DFlash2Config, tensors: Tensors) -> DFlash2:
    vocabulary, hidden = common.embedding.out_features, common.embedding.in_features

    def conv(name: str) -> Conv:
        projection = tensors.matrix(f"{name}.kernel_projection", 4 * hidden // config.conv_group, hidden)
        return Conv(projection.dense(tensors.dtype), tensors.float32(f"{name}.base_kernel", 2, 2, hidden))

    predecessor, successor = (
        tensors.take(f"candidate_selector.{side}_codebook", (vocabulary, config.rank))
        for side in ("predecessor", "successor")
    )
    return DFlash2(
        **vars(common),
        convs=[
            conv(f"layers.{i}.{part}_conv") for i in range(config.layers) for part in ("attention", "mlp")
        ],
        hidden_projection=tensors.matrix("candidate_selector.hidden_projection", config.rank, hidden),
        codebooks=Codebooks(predecessor, successor),
    )
