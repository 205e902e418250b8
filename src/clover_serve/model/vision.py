"""Qwen3.6's vision tower: an image's pixels to the rows that stand for it in the prompt."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.core import Image
from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.util.json_fields import JsonFields
from .positions import RopeAngles
from .state import int32

EPS = 1e-6
THETA = 10_000
CHANNELS, FRAMES = 3, 2
GPU_PIECE, CPU_PIECE = 512, 128
"""The patches that are computed between two yields."""

FUSED_HEAD_DIMS = (64, 80, 128)
"""The widths that MLX's fused attention takes on Metal. The tower's 72 is padded with zeros."""

Encoding = Generator[None, None, mx.array]
"""Work that yields often, with the device idle, and ends in an image's rows: [tokens, the target's width]."""


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower's shapes."""

    depth: int
    hidden: int
    mlp_width: int
    heads: int
    patch: int  # its side, in pixels
    merge: int  # a token's side, in patches
    table_side: int
    out: int

    @classmethod
    def read(cls, fields: JsonFields) -> "VisionConfig":
        fields.one_of("hidden_act", "gelu_pytorch_tanh")
        fields.one_of("deepstack_visual_indexes", [])
        fields.one_of("in_channels", CHANNELS)
        fields.one_of("temporal_patch_size", FRAMES)
        hidden, heads = fields.integer("hidden_size"), fields.integer("num_heads")
        fields.require(hidden % (4 * heads) == 0, "hidden_size", "a multiple of 4 times num_heads")
        return cls(
            depth=fields.integer("depth"),
            hidden=hidden,
            mlp_width=fields.integer("intermediate_size"),
            heads=heads,
            patch=fields.integer("patch_size"),
            merge=fields.integer("spatial_merge_size"),
            table_side=math.isqrt(fields.integer("num_position_embeddings")),
            out=fields.integer("out_hidden_size"),
        )


@dataclass(frozen=True)
class Linear:
    """A linear layer with a bias."""

    matrix: Matrix
    bias: mx.array

    def __call__(self, kernels: Kernels, x: mx.array) -> mx.array:
        return kernels.linear(x, self.matrix) + self.bias


@dataclass(frozen=True)
class LayerNorm:
    """A layer norm with a bias."""

    weight: mx.array
    bias: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self.weight, self.bias, EPS)


@dataclass(frozen=True)
class VisionBlock:
    """A transformer layer of the vision tower."""

    norm1: LayerNorm
    qkv: Linear
    proj: Linear
    norm2: LayerNorm
    fc1: Linear
    fc2: Linear


@dataclass(frozen=True)
class PatchMerger:
    """The MLP that merges neighbouring patches into one token."""

    norm: LayerNorm
    fc1: Linear
    fc2: Linear


@dataclass(frozen=True)
class VisionTower:
    """The vision encoder."""

    config: VisionConfig
    kernels: Kernels
    dtype: mx.Dtype
    on_gpu: bool
    patch_embed: Linear
    pos_embed: mx.array  # [table side, table side, hidden]
    blocks: list[VisionBlock]
    merger: PatchMerger

    @property
    def piece(self) -> int:
        per_token = self.config.merge**2
        return max((GPU_PIECE if self.on_gpu else CPU_PIECE) // per_token, 1) * per_token

    def scratch(self, tokens: int) -> int:
        """A bound on the bytes that encoding takes beside the weights."""
        config, patches = self.config, tokens * self.config.merge**2
        piece = min(self.piece, patches)
        # For every patch: the stream, its queries, and its keys and values both in pieces and joined.
        return 8 * patches * config.hidden * self.dtype.size + 4 * piece * (
            config.heads * patches + 8 * config.mlp_width
        )

    def encode(self, image: Image) -> Encoding:
        """A large image takes seconds, so each layer goes piece by piece, and others may run in between."""
        config, kernels = self.config, self.kernels
        patches, places = cut_patches(image, config)
        grid = np.array([image.rows, image.columns]) * config.merge
        stream, angles = [], []
        for start in range(0, len(patches), self.piece):
            own = slice(start, start + self.piece)
            stream.append(self.embed(patches[own], places[own] / np.maximum(grid - 1, 1)))
            angles.append(patch_angles(places[own], config.hidden // config.heads))
            mx.eval(stream[-1])
            yield

        for block in self.blocks:
            queries, pairs = [], []
            for x, turn in zip(stream, angles, strict=True):
                query, pair = self.split_heads(block.qkv(kernels, block.norm1(x)), turn)
                queries.append(query)
                pairs.append(pair)
                mx.eval(query, pair)
                yield
            keys_and_values = mx.concatenate(pairs, axis=2)
            del pairs
            for index, x in enumerate(stream):
                x = x + block.proj(kernels, self.attend(queries.pop(0), keys_and_values))
                stream[index] = x + block.fc2(kernels, self.activate(block.fc1(kernels, block.norm2(x))))
                mx.eval(stream[index])
                yield
            del keys_and_values

        for index, x in enumerate(stream):
            joined = self.merger.norm(x).reshape(-1, config.merge**2 * config.hidden)
            stream[index] = self.merger.fc2(kernels, exact_gelu(self.merger.fc1(kernels, joined)))
            mx.eval(stream[index])
            yield
        mx.eval(rows := mx.concatenate(stream))
        return rows

    def embed(self, patches: npt.NDArray[np.uint8], shares: npt.NDArray[np.float64]) -> mx.array:
        """`shares` is [patches, 2]: how far down and across the image each lies, from 0 to 1."""
        x = self.patch_embed(self.kernels, pixel_values(patches).astype(self.dtype)).astype(mx.float32)
        last = self.config.table_side - 1
        low, fraction = np.divmod(shares * last, 1)
        for corner in np.ndindex(2, 2):
            row, column = mx.array(np.minimum(low + corner, last).T.astype(np.int32))
            weight = np.where(corner, fraction, 1 - fraction).prod(axis=1, keepdims=True)
            x = x + self.pos_embed[row, column] * mx.array(weight.astype(np.float32))
        return x.astype(self.dtype)

    def activate(self, x: mx.array) -> mx.array:
        """MLX's CPU takes a sigmoid one number at a time, so there bfloat16 values are looked up."""
        if self.on_gpu or x.dtype != mx.bfloat16:
            return tanh_gelu(x)
        return mx.array(gelu_table().take(np.asarray(x.view(mx.uint16)))).view(mx.bfloat16)

    def split_heads(self, projected: mx.array, angles: RopeAngles) -> tuple[mx.array, mx.array]:
        """The queries [heads, patches, head dim], and the keys and values stacked on a new first axis."""
        q, k, v = projected.reshape(projected.shape[0], 3, self.config.heads, -1).transpose(1, 2, 0, 3)
        q, kv = angles.rotate(q), mx.stack([angles.rotate(k), v])
        dim = q.shape[-1]
        if self.on_gpu and (more := next((size - dim for size in FUSED_HEAD_DIMS if size >= dim), 0)):
            q, kv = (mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]) for x in (q, kv))
        return q, kv

    def attend(self, queries: mx.array, keys_and_values: mx.array) -> mx.array:
        """Every patch sees every other. Returns [patches, hidden]."""
        rows, dim = queries.shape[1], self.config.hidden // self.config.heads
        if self.on_gpu:
            keys, values = keys_and_values[:1], keys_and_values[1:]
            out = mx.fast.scaled_dot_product_attention(queries[None], keys, values, scale=dim**-0.5)
            return out[0, :, :, :dim].swapaxes(0, 1).reshape(rows, -1)
        # Without a mask the keys' order is of no account, so any of them may pass for the queries' own.
        cache, others = keys_and_values[None], keys_and_values.shape[2] - rows
        return self.kernels.attend(
            queries, cache[:, :, :, others:], cache, int32(others), None, 0, False, None
        )


def cut_patches(image: Image, config: VisionConfig) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.int_]]:
    """[patches, channels, pixels] with each token's patches together, and each one's row and column."""
    rows, columns, merge, side = image.rows, image.columns, config.merge, config.patch
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(rows, merge, side, columns, merge, side, CHANNELS)
    places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
    return (
        pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, CHANNELS, side * side),
        places.transpose(1, 3, 2, 4, 0).reshape(-1, 2),
    )


def pixel_values(patches: npt.NDArray[np.uint8]) -> mx.array:
    """From -1 to 1. The tower was made for video too, and a still image fills each of its frames."""
    frames = np.repeat(patches[:, :, None], FRAMES, axis=2).reshape(len(patches), -1)
    return mx.array(frames.astype(np.float32) / 127.5 - 1)


def patch_angles(places: npt.NDArray[np.int_], head_dim: int) -> RopeAngles:
    """Half of a head's pairs turn by the patch's row, and half by its column."""
    count = head_dim // 4
    return RopeAngles.by((places[:, :, None] * THETA ** (-np.arange(count) / count)).reshape(len(places), -1))


def tanh_gelu(x: mx.array) -> mx.array:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    wide, slope = x.astype(mx.float32), 2 * math.sqrt(2 / math.pi)
    return (wide * mx.sigmoid(wide * (slope + 0.044715 * slope * mx.square(wide)))).astype(x.dtype)


@cache
def gelu_table() -> npt.NDArray[np.uint16]:
    """The bits of `tanh_gelu` for every bfloat16."""
    return np.array(tanh_gelu(mx.arange(2**16).astype(mx.uint16).view(mx.bfloat16)).view(mx.uint16))


def exact_gelu(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)
    return (wide * (1 + mx.erf(wide / math.sqrt(2))) / 2).astype(x.dtype)
