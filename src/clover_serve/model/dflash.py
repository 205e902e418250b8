"""DFlash2: a small transformer that drafts a whole block at once from the target's taps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from ..kernels import Kernels
from ..kernels.operands import Codebooks, HeadWeights, Matrix, Projection
from .dflash_config import DrafterConfig
from .layers import Mlp, project
from .segment import Segment, Trace, join_rows, split_rows
from .state import CACHE_ROW_MULTIPLE, int32, whole_tiles


@dataclass(frozen=True)
class Conv:
    projection: mx.array  # dense [side * tap * groups, hidden]
    base: mx.array  # [side, tap, hidden]


@dataclass(frozen=True)
class DraftLayer:
    input_norm: mx.array
    attention_conv: Conv
    qkv: Projection
    heads: HeadWeights
    out_proj: Matrix
    post_norm: mx.array
    mlp_conv: Conv
    mlp: Mlp


@dataclass(frozen=True)
class Head:
    """Some or all rows of the target's head."""

    matrix: Matrix
    tokens: mx.array  # int32: the token of each row


class Window(NamedTuple):
    """The keys and values that the drafter has made of a sequence's latest taps."""

    cache: mx.array  # [layers, 2, KV heads, capacity, head dim]
    first: mx.array  # int32 [1]: the position of the cache's first row


class DraftState(NamedTuple):
    """What a segment of the drafter follows."""

    window: Window
    position: mx.array  # int32 [1]: the anchor's. The window holds the positions before it
    head: Head


@dataclass(eq=False)
class DFlash:
    config: DrafterConfig
    kernels: Kernels
    dtype: mx.Dtype
    embedding: Matrix
    fc: Matrix
    hidden_norm: mx.array
    context_kv: Projection  # every layer's [k | v]
    key_norms: mx.array  # [layers, head dim]
    layers: list[DraftLayer]
    final_norm: mx.array
    full_head: Head
    trimmed_head: Head
    hidden_projection: Matrix
    codebooks: Codebooks

    def new_window(self, first: int) -> Window:
        shape, capacity = self.config.attention, whole_tiles(self.config.window + CACHE_ROW_MULTIPLE)
        cache = mx.zeros((len(self.layers), 2, shape.kv_heads, capacity, shape.head_dim), self.dtype)
        return Window(cache, int32(first))

    def absorb(self, window: Window, taps: mx.array, position: mx.array) -> Window:
        """Add the taps of the rows from `position` on. Those of rejected rows are never read, and get overwritten."""
        kernels, eps = self.kernels, self.config.eps
        _, context = kernels.add_norm(kernels.linear(taps, self.fc), None, self.hidden_norm, eps)
        projected = project(kernels, context, self.context_kv)
        fresh = kernels.split_context(projected, position, self.key_norms, self.layers[0].heads.periods, eps)
        return Window(mx.slice_update(window.cache, fresh, position - window.first, axes=(3,)), window.first)

    def run(self, segments: Sequence[Segment]) -> list[Trace]:
        """Each segment is a block that starts with its anchor. A trace covers the rows after the anchor."""
        states: list[DraftState] = [segment.state for segment in segments]
        blocks = [(s.tokens, state.window, state.position) for s, state in zip(segments, states, strict=True)]
        alone = len(segments) == 1
        hidden = (self.kernels.compiled(self.forward) if alone else self.forward)(blocks)
        return [
            Trace(self.kernels.linear(h, state.head.matrix), h, alone=alone)
            for h, state in zip(hidden, states, strict=True)
        ]

    def forward(self, blocks: list[tuple[mx.array, Window, mx.array]]) -> list[mx.array]:
        kernels, config = self.kernels, self.config
        rows = [tokens.shape[0] for tokens, _, _ in blocks]
        places = [(window.cache, position, position - window.first) for _, window, position in blocks]

        def attend(index: int, u: mx.array) -> mx.array:
            layer, mixed = self.layers[index], []
            projected = split_rows(project(kernels, u, layer.qkv), rows)
            for qkv, (cache, position, length) in zip(projected, places, strict=True):
                q, fresh = kernels.split_heads(qkv, position, layer.heads)
                mixed.append(
                    kernels.attend(q, fresh, cache, length, None, index, config.causal, config.window)
                )
            return kernels.linear(join_rows(mixed), layer.out_proj)

        def filter_in(
            streams: list[tuple[mx.array, mx.array]], conv: Conv
        ) -> tuple[mx.array, list[mx.array]]:
            filtered = [kernels.conv_in(u, conv.projection, conv.base) for _, u in streams]
            return join_rows([u for u, _ in filtered]), [adjust for _, adjust in filtered]

        def filter_out(
            update: mx.array, adjusts: list[mx.array], conv: Conv, norm: mx.array
        ) -> list[tuple[mx.array, mx.array]]:
            return [
                kernels.conv_out_norm(x, z, adjust, conv.base, norm, config.eps)
                for (x, _), z, adjust in zip(streams, split_rows(update, rows), adjusts, strict=True)
            ]

        # Per block: the residual stream, and the same normed for the next sublayer.
        embedded = [kernels.embed(tokens, self.embedding, self.dtype) for tokens, _, _ in blocks]
        streams = [kernels.add_norm(x, None, self.layers[0].input_norm, config.eps) for x in embedded]
        next_norms = [layer.input_norm for layer in self.layers[1:]] + [self.final_norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            u, adjusts = filter_in(streams, layer.attention_conv)
            streams = filter_out(attend(index, u), adjusts, layer.attention_conv, layer.post_norm)
            u, adjusts = filter_in(streams, layer.mlp_conv)
            streams = filter_out(layer.mlp(kernels, u), adjusts, layer.mlp_conv, next_norm)
        return [normed[1:] for _, normed in streams]
