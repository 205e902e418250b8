"""The model that is served: Qwen3.6's backbone, with Clover's preview pass for open blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from .attention import Attention
from .batch import AfterLayer, Forward, ForwardBatch, SegmentInputs
from .compiling import compiled_forward
from .config import TargetConfig
from .kv_cache import CACHE_ROW_MULTIPLE, KVBuffer, cache_capacity
from .layers import DeltaNet, Layer, project
from .scratch import ScratchBudget
from .segment import ForwardOutput, Segment, join_rows, split_rows, take_rows
from .state import SequenceState, int32

COMPILED_CACHE_ROWS = 4096
"""Where passes are compiled, caches start this large, so that a short exchange meets only warmed-up traces."""


@dataclass(eq=False)
class Target:
    """The target network: its weights, and its forward pass."""

    config: TargetConfig
    kernels: Kernels
    dtype: mx.Dtype
    embedding: Matrix
    layers: list[Layer]
    final_norm: mx.array
    head: Matrix
    aux_layers: tuple[int, ...] = ()
    kv_bits: int | None = None
    most_pending: int = 500_000_000  # bytes of intermediates between two evaluations. The memory plan sets it

    @property
    def smallest_cache(self) -> int:
        return COMPILED_CACHE_ROWS if self.kernels.compiling else CACHE_ROW_MULTIPLE

    def new_state(self, context: int, rows: int = 0) -> SequenceState:
        capacity = cache_capacity(rows, self.smallest_cache, context)
        mixers = [layer.mixer for layer in self.layers]
        recurrent = [mixer.empty_state(self.dtype) for mixer in mixers if isinstance(mixer, DeltaNet)]
        caches = [
            mixer.empty_cache(capacity, self.dtype, self.kv_bits)
            for mixer in mixers
            if isinstance(mixer, Attention)
        ]
        kv = KVBuffer(
            caches, capacity, sum(cache.row_bytes for cache in caches), self.smallest_cache, context
        )
        return SequenceState(recurrent, kv, kept=int32(0), length=int32(0))

    def run(self, segments: Sequence[Segment]) -> list[ForwardOutput]:
        alone = len(segments) == 1
        forward = compiled_forward(self, segments)
        budget = None if forward else ScratchBudget(self.most_pending)
        inputs = [SegmentInputs.of(segment, self.config, budget) for segment in segments]
        hidden, aux_hidden, batch = (forward or self.forward)(ForwardBatch.of(inputs, self.kernels.pipelined))

        finals = batch.split(hidden)
        wanted = [take_rows(final, s.logit_rows) for final, s in zip(finals, segments, strict=True)]
        all_logits = split_rows(self.read_out(join_rows(wanted)), [h.shape[0] for h in wanted])
        all_aux = [None] * len(finals) if aux_hidden is None else batch.split(aux_hidden)
        for segment, updated in zip(segments, batch.segments, strict=True):
            segment.state.kv.layers = updated.caches
        return [
            ForwardOutput(logits, h, aux, s.recurrent, alone, s.at_cuts, final)
            for logits, h, aux, s, final in zip(
                all_logits, wanted, all_aux, batch.segments, finals, strict=True
            )
        ]

    def forward(
        self, batch: ForwardBatch, piecewise: bool = False, after_layer: AfterLayer | None = None
    ) -> Forward:
        """If `piecewise`, what lies between two mixers is compiled. Its traces depend on the number of rows alone."""
        kernels, segments = self.kernels, batch.segments
        stream_type = mx.float32 if kernels.precise else self.dtype
        x = kernels.embed(join_rows([s.tokens for s in segments]), self.embedding, stream_type)
        if any(s.embeddings for s in segments):
            x = batch.map(lambda own, s: s.embeddings.merged_into(own) if s.embeddings else own, x)
        x, h = kernels.add_norm(x, None, self.layers[0].input_norm, self.config.eps)
        h = project(kernels, h.astype(self.dtype), self.layers[0].mixer.in_proj)
        budget, rows_only, outputs = segments[0].budget, ForwardBatch([], batch.live), {}
        if budget:
            budget.charge(h.nbytes, h)
        for index, (layer, piece) in enumerate(zip(self.layers, self.pieces, strict=True)):
            scratch = self.layer_scratch(h) if budget else 0
            if piecewise:
                x, h = kernels.compiled(piece)(x, layer.mixer(kernels, h, batch), rows_only)
            elif self.trims(index, batch):
                x, h = self.last_row(x, h, segments[0])
            else:
                x, h = piece(x, layer.mixer(kernels, h, batch), batch)
            if index in self.aux_layers:
                outputs[index] = x.astype(self.dtype)
            if budget:
                states = [list(layers) for s in segments for layers in (s.recurrent, *s.at_cuts)]
                budget.charge(scratch + h.nbytes, (x, h, states))
            if after_layer:
                after_layer(index, h)
        aux_hidden = [outputs[index] for index in self.aux_layers]
        return h, mx.concatenate(aux_hidden, axis=-1) if aux_hidden else None, batch

    @cached_property
    def pieces(self) -> list[Callable[..., tuple[mx.array, mx.array]]]:
        return [partial(self.between_mixers, index) for index in range(len(self.layers))]

    def between_mixers(
        self, index: int, x: mx.array, mixed: mx.array, batch: ForwardBatch
    ) -> tuple[mx.array, mx.array]:
        """The residual stream, and the next mixer's projection of it. After the last layer, the final norm's rows."""
        kernels, eps, layer = self.kernels, self.config.eps, self.layers[index]
        x, h = kernels.add_norm(x, kernels.linear(mixed, layer.mixer.out_proj), layer.post_norm, eps)
        if index + 1 == len(self.layers):
            return kernels.add_norm(x, layer.mlp(kernels, h, batch), self.final_norm, eps)
        following = self.layers[index + 1]
        x, h = kernels.add_norm(x, layer.mlp(kernels, h, batch), following.input_norm, eps)
        return x, project(kernels, h, following.mixer.in_proj)

    def trims(self, index: int, batch: ForwardBatch) -> bool:
        """Whether this is the last layer, and later tokens need nothing of it but the rows' keys and values."""
        last = index + 1 == len(self.layers) and isinstance(self.layers[index].mixer, Attention)
        return last and index not in self.aux_layers and [s.last_row_only for s in batch.segments] == [True]

    def last_row(self, x: mx.array, projected: mx.array, chunk: SegmentInputs) -> tuple[mx.array, mx.array]:
        attention = self.layers[-1].mixer
        assert isinstance(attention, Attention)
        mixed = attention.mix(self.kernels, projected, chunk, first=chunk.rows - 1)
        alone = ForwardBatch([chunk._replace(tokens=chunk.tokens[-1:])])
        return self.pieces[-1](x[-1:], mixed, alone)

    def layer_scratch(self, projected: mx.array) -> int:
        """The bytes that a layer makes from its projection on, but for attention's scores."""
        config, (rows, width) = self.config, projected.shape
        slots = config.moe.top_k + 1 if config.moe else 1
        mlp = slots * (2 * config.hidden + 3 * config.mlp_width)
        return int(rows * (2 * width + 8 * config.hidden + mlp) * self.dtype.size)

    def read_out(self, hidden: mx.array) -> mx.array:
        if hidden.shape[0] == 0:
            return mx.zeros((0, self.config.vocabulary), self.dtype)
        return self.kernels.linear(hidden, self.head)
