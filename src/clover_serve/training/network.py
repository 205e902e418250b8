"""DFlash2's forward pass, with gradients, for many blocks at once. `model/draft/dflash.py` is the one that serves."""

import mlx.core as mx

from clover_serve.kernels.reference.dense import rms_norm, silu
from clover_serve.model.draft.dflash_config import DFlash2Config
from .batches import Batch
from .student import Student, WeightDeltas


class DrafterForward:
    """One forward pass of the student. Its rows are [samples, blocks * block size, features]."""

    def __init__(self, student: Student, deltas: WeightDeltas, batch: Batch) -> None:
        self.student, self.deltas, self.batch = student, deltas, batch
        self.config = config = student.config
        samples, context, _ = batch.aux_hidden.shape
        rows = (batch.anchors[..., None] + mx.arange(config.block_size)).reshape(samples, -1)
        keys = mx.concatenate([mx.broadcast_to(mx.arange(context), (samples, context)), rows], axis=1)
        self.visible = visibility(config, rows, keys)
        angles = keys[:, None, :, None] / config.attention.periods()
        self.cos, self.sin = mx.cos(angles), mx.sin(angles)

    def hidden(self) -> mx.array:
        """What the head reads for each draft: [samples, blocks, block size - 1, hidden]."""
        student, blocks = self.student, self.batch.blocks
        context = self.norm("hidden_norm", self.linear("fc", self.batch.aux_hidden))
        mask = int(student.used.searchsorted(self.config.mask_id))
        fed = mx.where(mx.arange(blocks.shape[2]) == 0, blocks, mask).flatten(1)
        x = student.embedding[fed].astype(mx.float32)
        for index in range(self.config.layers):
            name = f"layers.{index}"
            u = self.norm(f"{name}.input_layernorm", x)
            before, after = self.filters(f"{name}.attention_conv", u)
            x = x + two_taps(self.attention(f"{name}.self_attn", two_taps(u, before), context), after)
            u = self.norm(f"{name}.post_attention_layernorm", x)
            before, after = self.filters(f"{name}.mlp_conv", u)
            x = x + two_taps(self.mlp(f"{name}.mlp", two_taps(u, before)), after)
        return self.norm("norm", x.reshape(*blocks.shape, -1)[:, :, 1:])

    def linear(self, module: str, x: mx.array) -> mx.array:
        return self.student.linear(self.deltas, module, x)

    def norm(self, module: str, x: mx.array) -> mx.array:
        return rms_norm(x, self.student.tensor(self.deltas, f"{module}.weight"), self.config.eps)

    def mlp(self, name: str, z: mx.array) -> mx.array:
        gate, up = self.linear(f"{name}.gate_proj", z), self.linear(f"{name}.up_proj", z)
        return self.linear(f"{name}.down_proj", silu(gate) * up)

    def filters(self, name: str, u: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        """Both taps of the sublayer's input side and of its output side, each [blocks, block size, hidden]."""
        base = self.student.tensor(self.deltas, f"{name}.base_kernel").reshape(4, -1)
        adjust = self.linear(f"{name}.kernel_projection", u).reshape(
            -1, self.config.block_size, 4, self.groups
        )
        taps = [base[k] + mx.repeat(adjust[:, :, k], self.config.conv_group, axis=-1) for k in range(4)]
        return taps[:2], taps[2:]

    @property
    def groups(self) -> int:
        return self.student.hidden // self.config.conv_group

    def attention(self, name: str, z: mx.array, context: mx.array) -> mx.array:
        dim, both = self.config.attention.head_dim, mx.concatenate([context, z], axis=1)
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).reshape(*x.shape[:2], -1, dim)
            for part, x in (("q", z), ("k", both), ("v", both))
        )
        q, k = self.rotate(self.norm(f"{name}.q_norm", q)), self.rotate(self.norm(f"{name}.k_norm", k))
        q, k, v = (x.astype(self.student.dtype) for x in (q, k, v.swapaxes(1, 2)))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=dim**-0.5, mask=self.visible)
        return self.linear(f"{name}.o_proj", mixed.swapaxes(1, 2).flatten(2))

    def rotate(self, x: mx.array) -> mx.array:
        """From [samples, rows, heads, dim] to heads first. The rows are the last of the keys, or all of them."""
        cos, sin = self.cos[:, :, -x.shape[1] :], self.sin[:, :, -x.shape[1] :]
        low, high, rest = mx.split(x.swapaxes(1, 2), [cos.shape[3], 2 * cos.shape[3]], axis=-1)
        return mx.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def two_taps(z: mx.array, taps: list[mx.array]) -> mx.array:
    blocks = z.reshape(taps[0].shape)
    previous = mx.pad(blocks[:, :-1], [(0, 0), (1, 0), (0, 0)])
    return (taps[0] * blocks + taps[1] * previous).reshape(z.shape)


def visibility(config: DFlash2Config, rows: mx.array, keys: mx.array) -> mx.array:
    """[samples, 1, rows, keys], from their positions. A row sees the context before its anchor, and its block."""
    index = mx.arange(rows.shape[1])
    block, context = index // config.block_size, keys.shape[1] - rows.shape[1]
    anchors = rows - index % config.block_size
    earlier = mx.arange(keys.shape[1]) < mx.minimum(anchors, context)[..., None]
    own = block[:, None] == mx.pad(block, [(context, 0)], constant_values=-1)
    distance = rows[..., None] - keys[:, None]
    visible = (earlier | own) & (mx.abs(distance) < config.window)
    return (visible & (distance >= 0) if config.causal else visible)[:, None]
