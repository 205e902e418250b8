"""Divides the machine's memory between weights, sequences and scratch, before anything is read."""

from dataclasses import dataclass

from ..decoding.sequence import Chunking
from ..errors import CloverError
from ..model.state import cache_capacity
from ..weights.checkpoint import Checkpoint

GB = 10**9
LEAST_SCRATCH, MOST_SCRATCH = GB, 6 * GB
SCRATCH_PER_ROW = 400_000
"""For a chunk's intermediates in the layers between two evaluations, at Clover's widths."""

SCRATCH_PER_LOGIT = 12
"""A row's logits, and their float32 copies in the sampler."""

SMALLEST_CONTEXT = 2048
GPU_CHUNK_ROWS, CPU_CHUNK_ROWS = 4224, 1024
GPU_SHARED_ROWS, CPU_SHARED_ROWS = 512, 64
CACHED_CONTEXTS = 4
"""The prefix cache stops at this many whole contexts, however large the machine: others need memory too."""


@dataclass(frozen=True)
class Footprint:
    """What a sequence takes, in bytes."""

    token: int  # its keys and values, with those of a drafter that sees the whole context
    point: int  # a restore point: the recurrent state and the drafter's window
    fixed: int  # while it runs: those, the recurrent state again for after a pass, and its token counts

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Footprint":
        """Measured on a state that is never evaluated, and so takes no memory."""
        target, spans = checkpoint.target, checkpoint.spans
        state = target.new_state(SMALLEST_CONTEXT)
        recurrent = sum(array.nbytes for layer in state.recurrent for array in layer)
        point = recurrent + sum(span.noted_bytes for span in spans)
        token = sum(cache.nbytes // cache.shape[3] for cache in state.caches)
        token += sum(span.row_bytes for span in spans if span.reach is None)
        return cls(token, point, point + recurrent + 8 * target.config.vocabulary)

    def alone(self, context: int) -> int:
        """A sequence that fills the context, and one restore point in it."""
        return self.fixed + self.point + cache_capacity(context, context, context) * self.token


@dataclass(frozen=True)
class MemoryPlan:
    weights: int
    scratch: int
    sequences: int  # what running requests and the prefix cache may hold together
    footprint: Footprint
    context: int
    chunking: Chunking  # the most prompt that a pass may take
    shared_rows: int  # the rows of a pass in which someone decodes, beyond which no prompt joins it
    logit_rows: int  # the most rows with logits in one pass

    @property
    def most_cached(self) -> int:
        return min(
            self.sequences, CACHED_CONTEXTS * self.footprint.alone(self.context) + 32 * self.footprint.point
        )


def plan_memory(checkpoint: Checkpoint, limit: int, context: int | None, on_gpu: bool) -> MemoryPlan:
    """Raises CloverError if the model, or the context that was asked for, does not fit."""
    config, weights, footprint = checkpoint.target.config, checkpoint.nbytes, Footprint.of(checkpoint)
    least_context = min(context or SMALLEST_CONTEXT, SMALLEST_CONTEXT, config.context)
    least_scratch = min(LEAST_SCRATCH, max(weights // 16, 64 * SCRATCH_PER_ROW))
    spare = limit - weights - least_scratch
    if spare < footprint.alone(least_context):
        needed = limit - spare + footprint.alone(least_context)
        raise CloverError(
            f"This model needs {needed / GB:.1f} GB of memory, and this machine can give it {limit / GB:.1f} GB. "
            "Use a smaller pack or a machine with more memory; `--model demo` runs anywhere."
        )

    fits = max((spare - footprint.alone(0)) // max(footprint.token, 1) // 1024 * 1024, least_context)
    if context is None:
        context = min(config.context, fits)
    elif not 2 <= context <= config.context:
        raise CloverError(f"--context must be from 2 to this model's {config.context}, not {context}.")
    elif context > fits:
        raise CloverError(
            f"A context of {context} tokens does not fit in memory. Use --context {fits} or less, or --kv-bits 8."
        )

    scratch = min(least_scratch + (spare - footprint.alone(context)) // 2, MOST_SCRATCH)
    rows = min(GPU_CHUNK_ROWS if on_gpu else CPU_CHUNK_ROWS, scratch // 2 // SCRATCH_PER_ROW)
    # Stock attention holds a chunk's scores twice. The cpu kernels hold none, but the limit also bounds a pass's time.
    area = scratch // 2 // (2 * config.attention.heads * checkpoint.target.dtype.size)
    return MemoryPlan(
        weights=weights,
        scratch=scratch,
        sequences=limit - weights - scratch,
        footprint=footprint,
        context=context,
        chunking=Chunking(rows, area),
        shared_rows=min(rows, GPU_SHARED_ROWS if on_gpu else CPU_SHARED_ROWS),
        logit_rows=scratch // 2 // (SCRATCH_PER_LOGIT * config.vocabulary),
    )
