"""Finds and builds Qwen's MTP head: among the model's tensors, in a file beside them, or in a pack of its own."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from clover_serve.model.attention import Attention
from clover_serve.model.draft.common import KVCacheGroup
from clover_serve.model.draft.mtp import Mtp
from clover_serve.model.layers import Moe
from clover_serve.model.target import Target
from .draft_quantization import shrink, shrink_mlp, trim_head, whole_head
from .exports import from_export
from .files import open_file
from .index import side_file
from .matrices import join
from .target import PREFIX, LayerBuilder
from .tensors import Tensors

MODEL_TYPE = "qwen3_5_mtp"
"""Of a pack that holds the head alone."""

SIDE_FILES = ("mtp.safetensors", "optiq/mtp.safetensors")
FIRST_NORM = "pre_fc_norm_embedding.weight"

Stored = dict[str, mx.array]


def find_head(folder: Path, stored: Stored) -> Stored:
    """The head among a model's tensors, or in a file that its index does not list. Empty if it has none."""
    head = {name: array for name, array in stored.items() if PREFIX.sub("", name).startswith("mtp.")}
    if head:
        return head
    named = side_file(folder, "mtp")
    places = [path for path in (named, *(folder / name for name in SIDE_FILES)) if path and path.exists()]
    path = places[0] if places else named  # one that the config names and the folder lacks is a fault
    return open_file(path) if path else {}


def head_tensors(folder: Path, head: Stored, dtype: mx.Dtype) -> Tensors:
    arrays = {PREFIX.sub("", name).removeprefix("mtp."): array for name, array in head.items()}
    return Tensors(folder, from_export(arrays), dtype)


def norms_hold_their_one(head: Stored, trunk: Stored) -> bool:
    """MLX's converters add the 1 to the norms. They also turn the trunk's convolutions, or strip the head's prefix.

    Some packs then copy the head in as it was. The real head's first norm is negative until the 1 is added.
    """
    turned = any(name.endswith("conv1d.weight") and array.shape[-1:] == (1,) for name, array in trunk.items())
    if not turned and any("mtp." in name for name in head):
        return False
    return all(
        array.astype(mx.float32).mean() > 0 for name, array in head.items() if name.endswith(FIRST_NORM)
    )


def build_mtp(tensors: Tensors, target: Target, with_one: bool) -> Mtp:
    """The head, with its weights still unread. It borrows the target's shapes, embedding and head."""
    config, dtype = replace(target.config, full_attention=(True,), preview=None), target.dtype
    builder = LayerBuilder(config, tensors, history_decay=False)
    builder.converted = with_one
    layer = builder.layer(0)
    attention, mlp = layer.mixer, layer.mlp
    assert isinstance(attention, Attention)
    if isinstance(mlp, Moe):  # the router stays as it is stored
        apart = shrink_mlp(mlp.apart, dtype) if mlp.apart else None
        mlp = replace(mlp, gate_up=shrink(mlp.gate_up, dtype), down=shrink(mlp.down, dtype), apart=apart)
    else:
        mlp = shrink_mlp(mlp, dtype)
    head = Mtp(
        kernels=target.kernels,
        dtype=dtype,
        eps=config.eps,
        group=KVCacheGroup("mtp", 1, config.attention, None, dtype),
        embedding=target.embedding,
        embedding_norm=builder.norm("pre_fc_norm_embedding", config.hidden),
        hidden_norm=builder.norm("pre_fc_norm_hidden", config.hidden),
        fc=shrink(tensors.matrix("fc", config.hidden, 2 * config.hidden), dtype),
        input_norm=layer.input_norm,
        attention=replace(
            attention,
            in_proj=join(*(shrink(matrix, dtype) for matrix in attention.in_proj)),
            out_proj=shrink(attention.out_proj, dtype),
        ),
        post_norm=layer.post_norm,
        mlp=mlp,
        final_norm=builder.norm("norm", config.hidden),
        full_head=whole_head(target.head),
        trimmed_head=trim_head(target.head),
    )
    tensors.finish()
    return tensors.stage(head)
