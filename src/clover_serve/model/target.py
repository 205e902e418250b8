"""The model that is served: Qwen3.6's backbone, with Clover's preview pass for open blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from .attention import Attention
from .batch import ForwardBatch, SegmentInputs
from .config import TargetConfig
from .kv_cache import CACHE_ROW_MULTIPLE, cache_capacity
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
        return SequenceState(recurrent, caches, kept=int32(0), length=int32(0), context=context)

    def run(self, segments: Sequence[Segment]) -> list[ForwardOutput]:
        alone = len(segments) == 1
        repeats = alone and segments[0].kind != "chunk"  # other shapes vary too much to be worth a trace
        budget = None if repeats else ScratchBudget(self.most_pending)
        batch = ForwardBatch([SegmentInputs.of(segment, self.config, budget) for segment in segments])
        hidden, aux_hidden, batch = (self.kernels.compiled(self.forward) if repeats else self.forward)(batch)

        finals = batch.split(hidden)
        wanted = [take_rows(final, s.logit_rows) for final, s in zip(finals, segments, strict=True)]
        all_logits = split_rows(self.read_out(join_rows(wanted)), [h.shape[0] for h in wanted])
        all_aux = [None] * len(finals) if aux_hidden is None else batch.split(aux_hidden)
        for segment, inputs in zip(segments, batch.segments, strict=True):
            segment.state.caches = inputs.caches
        return [
            ForwardOutput(logits, h, aux, s.recurrent, alone, s.at_cuts, final)
            for logits, h, aux, s, final in zip(
                all_logits, wanted, all_aux, batch.segments, finals, strict=True
            )
        ]

    def forward(self, batch: ForwardBatch) -> tuple[mx.array, mx.array | None, ForwardBatch]:
        """All rows after the final norm, their aux hidden states, and the batch with its layers' new states."""
        kernels, eps, segments = self.kernels, self.config.eps, batch.segments
        x = kernels.embed(join_rows([s.tokens for s in segments]), self.embedding, self.dtype)
        if any(s.embeddings for s in segments):
            x = batch.map(lambda own, s: s.embeddings.merged_into(own) if s.embeddings else own, x)
        x, h = kernels.add_norm(x, None, self.layers[0].input_norm, eps)
        next_norms = [layer.input_norm for layer in self.layers[1:]] + [self.final_norm]
        budget, aux = segments[0].budget, {}
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            projected = project(kernels, h, layer.mixer.in_proj)
            if budget:
                budget.charge(projected.nbytes, projected)
            mixed = layer.mixer(kernels, projected, batch)
            x, h = kernels.add_norm(x, kernels.linear(mixed, layer.mixer.out_proj), layer.post_norm, eps)
            x, h = kernels.add_norm(x, layer.mlp(kernels, h, batch), next_norm, eps)
            if index in self.aux_layers:
                aux[index] = x
            if budget:
                states = [list(layers) for s in segments for layers in (s.recurrent, *s.at_cuts)]
                budget.charge(self.layer_scratch(projected), (x, h, states))
        aux_hidden = (
            mx.concatenate([aux[index] for index in self.aux_layers], axis=-1) if self.aux_layers else None
        )
        return h, aux_hidden, batch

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
