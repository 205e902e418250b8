"""Builds the target from a Hub checkpoint, an MLX pack or an export for another server."""

import re
from pathlib import Path

import mlx.core as mx

from clover_serve.core import Precision
from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import DeltaWeights, HeadWeights, Matrix, PreviewWeights
from clover_serve.model.attention import Attention
from clover_serve.model.config import MoeShape, TargetConfig
from clover_serve.model.layers import DeltaNet, Layer, Mlp, Moe
from clover_serve.model.target import Target
from .exports import from_export
from .matrices import append_expert, fits_bank, format_of, join, join_gate_up, pad_rows, stack_experts
from .tensors import Tensors

PREFIX = re.compile(r"^(model\.|language_model\.)+")
UNUSED = ("visual.", "vision_tower.", "mtp.")
"""Parts of Qwen's checkpoints that text generation does not read."""

RIGHT_TAPS = 3


def target_tensors(folder: Path, stored: dict[str, mx.array], precision: Precision) -> Tensors:
    """The stored arrays under names without their layout's prefix. `auto` computes in the stored type."""
    arrays = {PREFIX.sub("", name): array for name, array in stored.items()}
    used = from_export({name: array for name, array in arrays.items() if not name.startswith(UNUSED)})
    tensors = Tensors(folder, used, stored_type(used) if precision == "auto" else getattr(mx, precision))
    if len(arrays) < len(stored):
        raise tensors.fault("a tensor is stored under two prefixes")
    return tensors


def stored_type(arrays: dict[str, mx.array]) -> mx.Dtype:
    """That of the affine scales, or without any, of the embedding."""
    types = [array.dtype for name, array in arrays.items() if name.endswith(".biases")]
    if not types and "embed_tokens.weight" in arrays:
        types = [arrays["embed_tokens.weight"].dtype]
    return next((dtype for dtype in (mx.float32, mx.float16) if dtype in types), mx.bfloat16)


def build_target(config: TargetConfig, tensors: Tensors, kernels: Kernels, history_decay: bool) -> Target:
    """The target, with its weights still unread."""
    builder = LayerBuilder(config, tensors, history_decay)
    table = (config.vocabulary, config.hidden)
    embedding = tensors.stage(tensors.matrix("embed_tokens", *table))
    layers = [tensors.stage(builder.layer(index)) for index in range(len(config.full_attention))]
    tied = config.tied_head and "lm_head.weight" not in tensors.arrays
    head = embedding if tied else tensors.matrix("lm_head", *table)
    final_norm, head = tensors.stage((builder.norm("norm", config.hidden), head))
    tensors.finish()
    return Target(config, kernels, tensors.dtype, embedding, layers, final_norm, head)


def build_mlp(tensors: Tensors, name: str, width: int, hidden: int, *bank: int) -> Mlp:
    gate, up = (tensors.matrix(f"{name}.{part}_proj", *bank, width, hidden) for part in ("gate", "up"))
    return Mlp(join_gate_up(gate, up), tensors.matrix(f"{name}.down_proj", *bank, hidden, width))


class LayerBuilder:
    """Builds the target's decoder layers from a checkpoint's tensors."""

    def __init__(self, config: TargetConfig, tensors: Tensors, history_decay: bool) -> None:
        self.config = config
        self.tensors = tensors
        self.history_decay = history_decay
        # Converters that turn the convolution to [channels, taps, 1] also add the norms' 1. The published
        # Clover pack does neither, and the norms' values are no guide.
        convolutions = [array for name, array in tensors.arrays.items() if name.endswith("conv1d.weight")]
        self.converted = any(array.shape[-1:] == (1,) for array in convolutions)

    def norm(self, name: str, size: int) -> mx.array:
        weight = self.tensors.float32(f"{name}.weight", size)
        return weight if self.converted else weight + 1

    def layer(self, index: int) -> Layer:
        config, name = self.config, f"layers.{index}"
        full = config.full_attention[index]
        slot = config.full_attention[:index].count(full)
        return Layer(
            input_norm=self.norm(f"{name}.input_layernorm", config.hidden),
            mixer=self.attention(f"{name}.self_attn", slot)
            if full
            else self.delta(f"{name}.linear_attn", slot),
            post_norm=self.norm(f"{name}.post_attention_layernorm", config.hidden),
            mlp=self.moe(f"{name}.mlp", config.moe)
            if config.moe
            else build_mlp(self.tensors, f"{name}.mlp", config.mlp_width, config.hidden),
        )

    def attention(self, name: str, slot: int) -> Attention:
        shape, hidden, matrix = self.config.attention, self.config.hidden, self.tensors.matrix
        width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"q": 2 * width, "k": kv_width, "v": kv_width}
        in_proj = join(*(matrix(f"{name}.{part}_proj", size, hidden) for part, size in sizes.items()))
        norms = [self.norm(f"{name}.{part}_norm", shape.head_dim) for part in "qk"]
        if yarn := self.config.yarn:
            # The gain scales the cosines and sines. The norm before them can apply it, to the rotated part.
            norms = [
                norm * mx.where(mx.arange(norm.size) < shape.rotated_dims, yarn.gain, 1) for norm in norms
            ]
        heads = HeadWeights(
            query_norm=norms[0],
            key_norm=norms[1],
            periods=self.config.periods(),
            query_heads=shape.heads,
            kv_heads=shape.kv_heads,
            gated=True,
            eps=self.config.eps,
        )
        return Attention(slot, in_proj, heads, matrix(f"{name}.o_proj", hidden, width))

    def delta(self, name: str, slot: int) -> DeltaNet:
        shape, hidden, tensors = self.config.delta, self.config.hidden, self.tensors
        heads, width = shape.value_heads, shape.value_heads * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + width
        sizes = {"qkv": channels, "b": heads, "a": heads, "z": width}
        in_proj = join(
            *(tensors.matrix(f"{name}.in_proj_{part}", size, hidden) for part, size in sizes.items())
        )
        conv_shape = (channels, shape.taps, 1) if self.converted else (channels, 1, shape.taps)
        weights = DeltaWeights(
            conv=taps_first(tensors.take(f"{name}.conv1d.weight", conv_shape)),
            decay_rate=mx.exp(tensors.float32(f"{name}.A_log", heads)),
            dt_bias=tensors.float32(f"{name}.dt_bias", heads),
            norm=tensors.float32(f"{name}.norm.weight", shape.value_dim),
            key_heads=shape.key_heads,
            key_dim=shape.key_dim,
            value_heads=heads,
            value_dim=shape.value_dim,
            eps=self.config.eps,
        )
        preview = self.preview(name, channels, heads) if self.config.preview else None
        return DeltaNet(slot, in_proj, weights, preview, tensors.matrix(f"{name}.out_proj", hidden, width))

    def preview(self, name: str, channels: int, heads: int) -> PreviewWeights:
        shapes = (channels, 1, RIGHT_TAPS), (channels, RIGHT_TAPS, 1)
        return PreviewWeights(
            conv_right=taps_first(self.tensors.take(f"{name}.conv_right_weight", *shapes)),
            logit_scale=self.tensors.float32(f"{name}.bd_softmax_logit_scale", heads),
            history_bias=self.tensors.float32(f"{name}.bd_softmax_history_bias", heads),
            history_c=self.tensors.float32(f"{name}.bd_softmax_history_c", heads),
            history_decay=self.history_decay,
        )

    def moe(self, name: str, shape: MoeShape) -> Moe:
        tensors, hidden = self.tensors, self.config.hidden
        bank, apart = self.bank(name, shape.experts), None
        gates = [tensors.matrix(f"{name}.gate", shape.experts, hidden)]
        if shape.shared_width:
            gates.append(tensors.matrix(f"{name}.shared_expert_gate", 1, hidden))
            shared = build_mlp(tensors, f"{name}.shared_expert", shape.shared_width, hidden)
            if fits_bank(bank.gate_up, shared.gate_up) and fits_bank(bank.down, shared.down):
                bank = Mlp(append_expert(bank.gate_up, shared.gate_up), append_expert(bank.down, shared.down))
            else:
                apart = shared
        *router, last = join(*gates)
        return Moe(
            router=(*router, pad_rows(last)),
            gate_up=bank.gate_up,
            down=bank.down,
            apart=apart,
            experts=shape.experts,
            top_k=shape.top_k,
            shared=shape.shared_width > 0,
            coreset_top_p=self.config.preview.coreset_top_p if self.config.preview else None,
        )

    def bank(self, name: str, experts: int) -> Mlp:
        tensors, width, hidden = self.tensors, self.config.mlp_width, self.config.hidden
        if f"{name}.experts.0.down_proj.weight" in tensors.arrays:
            each = [build_mlp(tensors, f"{name}.experts.{index}", width, hidden) for index in range(experts)]
            if len({(format_of(mlp.gate_up), format_of(mlp.down)) for mlp in each}) > 1:
                raise tensors.fault(f"the experts of {name} are not all in one format")
            return Mlp(
                stack_experts([mlp.gate_up for mlp in each]), stack_experts([mlp.down for mlp in each])
            )
        if not any(f"{name}.experts.{part}" in tensors.arrays for part in ("gate_up_proj", "down_proj")):
            return build_mlp(tensors, f"{name}.switch_mlp", width, hidden, experts)
        gate_up = tensors.take(f"{name}.experts.gate_up_proj", (experts, 2 * width, hidden))
        down = tensors.take(f"{name}.experts.down_proj", (experts, hidden, width))
        return Mlp(Matrix(tensors.narrowed(gate_up)), Matrix(tensors.narrowed(down)))


def taps_first(conv: mx.array) -> mx.array:
    return mx.contiguous(conv.reshape(conv.shape[0], -1).T.astype(mx.float32))
