"""The model that is served: Qwen3.6's backbone, with Clover's preview pass for open blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.buckets import PIECEWISE, Bucket
from clover_serve.kernels.operands import Matrix
from .attention import Attention
from .batch import ForwardBatch, SegmentInputs, live_ends
from .config import TargetConfig
from .kv_cache import CACHE_ROW_MULTIPLE, cache_capacity
from .layers import DeltaNet, Layer, project
from .scratch import ScratchBudget
from .segment import ForwardOutput, Segment, join_rows, split_rows, take_rows
from .state import SequenceState, int32

COMPILED_CACHE_ROWS = 4096
"""Where passes are compiled, caches start this large, so that a short exchange meets only warmed-up traces."""

COMPILED_SHARED_ROWS = 32
"""A shared pass of more rows is not compiled. Each count needs traces, and the device's time then hides the host's."""

Forward = tuple[mx.array, mx.array | None, ForwardBatch]
"""All rows after the final norm, their aux hidden states, and the batch with its layers' new states."""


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
        forward = self.compiled_forward(segments)
        budget = None if forward else ScratchBudget(self.most_pending)
        inputs = [SegmentInputs.of(segment, self.config, budget) for segment in segments]
        hidden, aux_hidden, batch = (forward or self.forward)(ForwardBatch.of(inputs, self.kernels.pipelined))

        finals = batch.split(hidden)
        wanted = [take_rows(final, s.logit_rows) for final, s in zip(finals, segments, strict=True)]
        all_logits = split_rows(self.read_out(join_rows(wanted)), [h.shape[0] for h in wanted])
        all_aux = [None] * len(finals) if aux_hidden is None else batch.split(aux_hidden)
        for segment, updated in zip(segments, batch.segments, strict=True):
            segment.state.caches = updated.caches
        return [
            ForwardOutput(logits, h, aux, s.recurrent, alone, s.at_cuts, final)
            for logits, h, aux, s, final in zip(
                all_logits, wanted, all_aux, batch.segments, finals, strict=True
            )
        ]

    def compiled_forward(self, segments: Sequence[Segment]) -> Callable[[ForwardBatch], Forward] | None:
        """For the passes that decoding repeats. Other shapes vary too much to be worth a trace."""
        if len(segments) == 1:
            [segment] = segments
            attention = Bucket.of("attend", segment.tokens.size, segment.state.capacity)
            if segment.kind == "step" and self.kernels.chosen(attention) == PIECEWISE:
                return self.forward_piecewise
            return None if segment.kind == "chunk" else self.kernels.compiled(self.forward)
        verifies = {segment.kind for segment in segments} == {"step"}
        short = sum([segment.tokens.size for segment in segments]) <= COMPILED_SHARED_ROWS
        return self.forward_shared if self.kernels.compiling and verifies and short else None

    def forward(self, batch: ForwardBatch) -> Forward:
        kernels, segments = self.kernels, batch.segments
        stream_type = mx.float32 if kernels.precise else self.dtype
        x = kernels.embed(join_rows([s.tokens for s in segments]), self.embedding, stream_type)
        if any(s.embeddings for s in segments):
            x = batch.map(lambda own, s: s.embeddings.merged_into(own) if s.embeddings else own, x)
        x, h = kernels.add_norm(x, None, self.layers[0].input_norm, self.config.eps)
        h, budget, outputs = h.astype(self.dtype), segments[0].budget, {}
        for index, layer in enumerate(self.layers):
            projected = project(kernels, h, layer.mixer.in_proj)
            if budget:
                budget.charge(projected.nbytes, projected)
            if self.trims(index, batch):
                x, h = self.last_row(x, projected, segments[0])
            else:
                x, h = self.finish_layer(index, x, layer.mixer(kernels, projected, batch), batch)
            if index in self.aux_layers:
                outputs[index] = x.astype(self.dtype)
            if budget:
                states = [list(layers) for s in segments for layers in (s.recurrent, *s.at_cuts)]
                budget.charge(self.layer_scratch(projected), (x, h, states))
        return h, self.aux_hidden(outputs), batch

    def trims(self, index: int, batch: ForwardBatch) -> bool:
        """Whether this is the last layer, and later tokens need nothing of it but the rows' keys and values."""
        last = index + 1 == len(self.layers) and isinstance(self.layers[index].mixer, Attention)
        return last and index not in self.aux_layers and [s.last_row_only for s in batch.segments] == [True]

    def last_row(self, x: mx.array, projected: mx.array, chunk: SegmentInputs) -> tuple[mx.array, mx.array]:
        attention = self.layers[-1].mixer
        assert isinstance(attention, Attention)
        mixed = attention.mix(self.kernels, projected, chunk, first=chunk.rows - 1)
        alone = ForwardBatch([chunk._replace(tokens=chunk.tokens[-1:])])
        return self.finish_layer(len(self.layers) - 1, x[-1:], mixed, alone)

    def forward_piecewise(self, batch: ForwardBatch) -> Forward:
        """One verify, with MLX's fused attention. That takes no length, so the host must slice the keys for it.

        The host therefore waits for the last cycle before it builds this one, and starts the device half way.
        """
        [step] = batch.segments
        mx.async_eval(step.tokens)
        step = step._replace(host_length=int(step.length))
        return self.forward_shared(ForwardBatch([step], live_ends([step])), start_after=len(self.layers) // 2)

    def forward_shared(self, batch: ForwardBatch, start_after: int | None = None) -> Forward:
        """The same for several verifies, compiled piecewise.

        A trace of the whole would hold for one mix of widths and cache sizes. So the mixers run as they are, and
        what lies between two of them is a piece, whose traces depend on the number of rows alone.
        """
        kernels, outputs = self.kernels, {}
        x = kernels.embed(join_rows([s.tokens for s in batch.segments]), self.embedding, self.dtype)
        x, h = kernels.add_norm(x, None, self.layers[0].input_norm, self.config.eps)
        h = project(kernels, h, self.layers[0].mixer.in_proj)
        for index, (layer, piece) in enumerate(zip(self.layers, self.shared_pieces, strict=True)):
            x, h = kernels.compiled(piece)(x, layer.mixer(kernels, h, batch), batch.live)
            outputs[index] = x
            if index == start_after:
                mx.eval(
                    batch.segments[0].tokens
                )  # a preview that still read the caches would have them copied
                mx.async_eval(h)
        return h, self.aux_hidden(outputs), batch

    @cached_property
    def shared_pieces(self) -> list[Callable[..., tuple[mx.array, mx.array]]]:
        return [partial(self.between_mixers, index) for index in range(len(self.layers))]

    def between_mixers(
        self, index: int, x: mx.array, mixed: mx.array, live: mx.array | None
    ) -> tuple[mx.array, mx.array]:
        """The residual stream, and the next mixer's projection of it. After the last layer, the final norm's rows."""
        x, h = self.finish_layer(index, x, mixed, ForwardBatch([], live))
        last = index + 1 == len(self.layers)
        return x, h if last else project(self.kernels, h, self.layers[index + 1].mixer.in_proj)

    def finish_layer(
        self, index: int, x: mx.array, mixed: mx.array, batch: ForwardBatch
    ) -> tuple[mx.array, mx.array]:
        """A layer from its mixer's output on. Returns the residual stream, and the same normed for what follows."""
        kernels, eps, layer = self.kernels, self.config.eps, self.layers[index]
        next_norm = self.layers[index + 1].input_norm if index + 1 < len(self.layers) else self.final_norm
        x, h = kernels.add_norm(x, kernels.linear(mixed, layer.mixer.out_proj), layer.post_norm, eps)
        return kernels.add_norm(x, layer.mlp(kernels, h, batch), next_norm, eps)

    def aux_hidden(self, outputs: dict[int, mx.array]) -> mx.array | None:
        """What the drafter reads of the layers' outputs."""
        return (
            mx.concatenate([outputs[index] for index in self.aux_layers], axis=-1)
            if self.aux_layers
            else None
        )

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
