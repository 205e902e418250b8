"""The model that is served: Qwen3.6's backbone, with Clover's preview pass for open blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix, Recurrent
from .attention import Attention
from .batch import Forward, ForwardBatch, SegmentInputs
from .compiling import compiled_forward
from .config import TargetConfig
from .kv_cache import CAPACITY_MULTIPLE, KVBuffer, cache_capacity
from .layers import DeltaNet, Layer, project
from .scratch import ScratchBudget
from .segment import ForwardOutput, Segment, join_rows, split_rows, take_rows
from .state import SequenceState, int32

COMPILED_CACHE_TOKENS = 4096
"""Where passes are compiled, caches start this large, so that a short exchange meets only warmed-up traces."""

Layers = tuple[mx.array, mx.array, list[mx.array], list[list[Recurrent]]]
"""The residual stream; the next mixer's projection of it, or the final norm's rows; aux hidden states; new states."""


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
        return COMPILED_CACHE_TOKENS if self.kernels.compiling else CAPACITY_MULTIPLE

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
        hidden, aux_hidden, batch = (forward or self.forward)(ForwardBatch.of(inputs, self.kernels))

        finals = batch.split(hidden)
        wanted = [take_rows(final, s.logit_rows) for final, s in zip(finals, segments, strict=True)]
        all_logits = split_rows(self.read_out(join_rows(wanted)), [h.shape[0] for h in wanted])
        by_layer = dict(zip(sorted(set(self.aux_layers)), aux_hidden, strict=True))
        read = [by_layer[index] for index in self.aux_layers]
        all_aux = (
            batch.split(mx.concatenate(read, axis=-1).astype(self.dtype)) if read else [None] * len(finals)
        )
        for segment, updated in zip(segments, batch.segments, strict=True):
            segment.state.kv.layers = updated.caches
        return [
            ForwardOutput(logits, h, aux, s.recurrent, alone, s.at_cuts, final)
            for logits, h, aux, s, final in zip(
                all_logits, wanted, all_aux, batch.segments, finals, strict=True
            )
        ]

    def forward(self, batch: ForwardBatch) -> Forward:
        _, h, aux_hidden, _ = self.run_layers(range(len(self.layers)), False, *self.embed(batch), batch)
        return h, aux_hidden, batch

    def embed(self, batch: ForwardBatch) -> tuple[mx.array, mx.array]:
        """The residual stream, and the first mixer's projection of it."""
        kernels, segments, first = self.kernels, batch.segments, self.layers[0]
        stream_type = mx.float32 if kernels.precise else self.dtype
        x = kernels.embed(join_rows([s.tokens for s in segments]), self.embedding, stream_type)
        if any(s.embeddings for s in segments):
            x = batch.map(lambda own, s: s.embeddings.merged_into(own) if s.embeddings else own, x)
        x, h = kernels.add_norm(x, None, first.input_norm, self.config.eps)
        return x, project(kernels, h.astype(self.dtype), first.mixer.in_proj)

    def run_layers(
        self, indices: range, mixed: bool, x: mx.array, h: mx.array, batch: ForwardBatch
    ) -> Layers:
        """`x` is the residual stream, and `h` the input of the first layer's mixer, or if `mixed` its output."""
        kernels, eps, aux_hidden = self.kernels, self.config.eps, []
        budget = batch.segments[0].budget if batch.segments else None
        for index in indices:
            layer, following, rows = self.layers[index], self.layers[index + 1 : index + 2], batch
            scratch = self.layer_scratch(h) if budget else 0
            if self.trims(index, batch):
                assert isinstance(layer.mixer, Attention)
                [prefill] = batch.segments
                x, h = x[-1:], layer.mixer.mix(kernels, h, prefill, first=prefill.rows - 1)
                rows = ForwardBatch([prefill._replace(tokens=prefill.tokens[-1:])])
            elif index > indices.start or not mixed:
                h = layer.mixer(kernels, h, batch)
            x, h = kernels.add_norm(x, kernels.linear(h, layer.mixer.out_proj), layer.post_norm, eps)
            next_norm = following[0].input_norm if following else self.final_norm
            x, h = kernels.add_norm(x, layer.mlp(kernels, h, rows), next_norm, eps)
            if following:
                h = project(kernels, h, following[0].mixer.in_proj)
            if index in self.aux_layers:
                aux_hidden.append(x)
            if budget:
                states = [list(layers) for s in batch.segments for layers in (s.recurrent, *s.at_cuts)]
                budget.charge(scratch + h.nbytes, (x, h, states))
        return x, h, aux_hidden, [segment.recurrent for segment in batch.segments]

    @cached_property
    def pieces(self) -> dict[tuple[int, int], Callable[..., Layers]]:
        """By first and end layer: `run_layers` from a mixer's output on, as functions that last, to be compiled."""
        spans = combinations(range(len(self.layers) + 1), 2)
        return {span: partial(self.run_layers, range(*span), True) for span in spans}

    def trims(self, index: int, batch: ForwardBatch) -> bool:
        """Whether this is the last layer, and later tokens need nothing of it but the rows' keys and values."""
        last = index + 1 == len(self.layers) and isinstance(self.layers[index].mixer, Attention)
        return last and index not in self.aux_layers and [s.last_row_only for s in batch.segments] == [True]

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
