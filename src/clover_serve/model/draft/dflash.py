"""DFlash: a small transformer that drafts a whole block at once from the target's aux hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import HeadWeights, Matrix, Projection
from clover_serve.model.layers import Mlp, project
from clover_serve.model.segment import ForwardOutput, Segment, join_rows, split_rows
from .common import Head, KVCacheGroup, Window, read_out
from .dflash_config import DFlashConfig

COMPILED_STREAMS = 8
"""A pass for more is not compiled."""

Residual = tuple[mx.array, mx.array]
"""One block's residual stream, and the same normed for the next sublayer."""


@dataclass(frozen=True)
class DraftLayer:
    """A decoder layer of DFlash."""

    group: int  # in DFlash.groups
    slot: int  # in that group's cache
    causal: bool
    input_norm: mx.array
    qkv: Projection
    heads: HeadWeights
    out_proj: Matrix
    post_norm: mx.array
    mlp: Mlp


@dataclass(frozen=True)
class ContextKeys:
    """The weights that make the keys and values of all of a group's layers at once."""

    kv: Projection  # every layer's [k | v]
    key_norms: mx.array  # [layers, head dim]


class DraftState(NamedTuple):
    """A sequence's state in DFlash."""

    windows: list[Window]  # per group
    position: mx.array  # int32 [1]: the anchor's. The windows hold the positions before it
    head: Head


@dataclass(eq=False)
class DFlash:
    """The DFlash network."""

    config: DFlashConfig
    kernels: Kernels
    dtype: mx.Dtype
    embedding: Matrix
    fc: Matrix
    hidden_norm: mx.array
    groups: list[KVCacheGroup]  # the sliding layers and the full ones, if it has any of either
    context_keys: list[ContextKeys]  # per group
    layers: list[DraftLayer]
    final_norm: mx.array
    full_head: Head
    trimmed_head: Head

    def context(self, aux_hidden: mx.array) -> mx.array:
        """What every layer makes its keys and values of. A row depends on its own aux hidden states alone."""
        return self.kernels.add_norm(
            self.kernels.linear(aux_hidden, self.fc), None, self.hidden_norm, self.config.eps
        )[1]

    def remember(self, group: int, window: Window, context: mx.array, position: mx.array) -> Window:
        keys, periods = self.context_keys[group], self.layers[0].heads.periods
        projected = project(self.kernels, context, keys.kv)
        fresh = self.kernels.split_context(projected, position, keys.key_norms, periods, self.config.eps)
        return window.written(fresh, position)

    def absorb(self, windows: list[Window], aux_hidden: mx.array, position: mx.array) -> list[Window]:
        """Add the aux hidden states of the rows from `position` on."""
        context = self.context(aux_hidden)
        return [self.remember(group, window, context, position) for group, window in enumerate(windows)]

    def run(self, segments: Sequence[Segment]) -> list[ForwardOutput]:
        """Each segment is a block that starts with its anchor. An output covers the rows after the anchor."""
        states: list[DraftState] = [segment.state for segment in segments]
        blocks = [
            (s.tokens, state.windows, state.position) for s, state in zip(segments, states, strict=True)
        ]
        # Blocks of one shape need a trace for each number of streams. Any other mix would need one of its own.
        shapes = {
            (tokens.size, *[window.cache.array.shape for window in windows]) for tokens, windows, _ in blocks
        }
        repeats = len(shapes) == 1 and len(blocks) <= COMPILED_STREAMS
        hidden = (self.kernels.compiled(self.forward) if repeats else self.forward)(blocks)
        logits = read_out(self.kernels, hidden, [state.head for state in states])
        return [ForwardOutput(*rows, alone=len(segments) == 1) for rows in zip(logits, hidden, strict=True)]

    def forward(self, blocks: list[tuple[mx.array, list[Window], mx.array]]) -> list[mx.array]:
        kernels = self.kernels
        rows = [tokens.shape[0] for tokens, _, _ in blocks]
        places = [
            (position, [(window.cache.array, position - window.first) for window in windows])
            for _, windows, position in blocks
        ]

        def attend(layer: DraftLayer, u: mx.array) -> mx.array:
            sliding_window, mixed = self.groups[layer.group].sliding_window, []
            projected = split_rows(project(kernels, u, layer.qkv), rows)
            for qkv, (position, caches) in zip(projected, places, strict=True):
                q, fresh = kernels.split_heads(qkv, position, layer.heads)
                cache, length = caches[layer.group]
                mixed.append(
                    kernels.attend(q, fresh, cache, length, None, layer.slot, layer.causal, sliding_window)
                )
            return kernels.linear(join_rows(mixed), layer.out_proj)

        embedded = [kernels.embed(tokens, self.embedding, self.dtype) for tokens, _, _ in blocks]
        streams = [kernels.add_norm(x, None, self.layers[0].input_norm, self.config.eps) for x in embedded]
        next_norms = [layer.input_norm for layer in self.layers[1:]] + [self.final_norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            streams = self.sublayer(2 * index, partial(attend, layer), streams, layer.post_norm)
            streams = self.sublayer(2 * index + 1, partial(layer.mlp, kernels), streams, next_norm)
        return [normed[1:] for _, normed in streams]

    def sublayer(
        self,
        index: int,
        function: Callable[[mx.array], mx.array],
        streams: list[Residual],
        next_norm: mx.array,
    ) -> list[Residual]:
        """Add an attention's or an MLP's output to the streams. `index` counts both kinds."""
        inputs = [u for _, u in streams]
        updates = split_rows(function(join_rows(inputs)), [u.shape[0] for u in inputs])
        return [
            self.kernels.add_norm(x, update, next_norm, self.config.eps)
            for (x, _), update in zip(streams, updates, strict=True)
        ]
