"""Divides the machine's memory between weights, sequences and scratch, before anything is read."""

from dataclasses import dataclass

from ..decoding.sequence import Chunking
from ..errors import CloverError
from ..model.config import TargetConfig

GB = 10**9
LEAST_SCRATCH, MOST_SCRATCH = GB, 6 * GB
SCRATCH_PER_ROW = 400_000
"""For a chunk's intermediates in the layers between two evaluations, at Clover's widths."""

SMALLEST_CONTEXT = 2048
GPU_CHUNK_ROWS, CPU_CHUNK_ROWS = 4224, 1024


@dataclass(frozen=True)
class MemoryPlan:
    weights: int
    scratch: int
    sequences: int  # what live requests may hold together
    token_bytes: int
    fixed_bytes: int  # a sequence's recurrent state, before and after a pass, and its drafter's window
    context: int
    chunking: Chunking

    def sequence_bytes(self, tokens: int) -> int:
        """The most that a sequence of that many tokens takes, as its caches grow by doubling."""
        return self.fixed_bytes + min(2 * tokens, self.context) * self.token_bytes


def plan_memory(
    config: TargetConfig, weights: int, item_bytes: int, limit: int, context: int | None, on_gpu: bool
) -> MemoryPlan:
    """Raises CloverError if the model, or the context that was asked for, does not fit."""
    attention, delta = config.attention, config.delta
    token_bytes = sum(config.full_attention) * 2 * attention.kv_heads * attention.head_dim * item_bytes
    memory = config.full_attention.count(False) * delta.value_heads * delta.value_dim * delta.key_dim * 4
    fixed_bytes = 3 * memory
    least_context = min(context or SMALLEST_CONTEXT, SMALLEST_CONTEXT, config.context)
    least_scratch = min(LEAST_SCRATCH, max(weights // 16, 64 * SCRATCH_PER_ROW))
    spare = limit - weights - fixed_bytes - least_scratch
    if spare < least_context * token_bytes:
        needed = limit - spare + least_context * token_bytes
        raise CloverError(
            f"This model needs {needed / GB:.1f} GB of memory, and this machine can give it {limit / GB:.1f} GB. "
            "Use a smaller pack, or a machine with more memory."
        )

    fits = spare // max(token_bytes, 1)
    if context is None:
        context = config.context if fits >= config.context else max(fits // 1024 * 1024, least_context)
    elif not 2 <= context <= config.context:
        raise CloverError(f"--context must be from 2 to this model's {config.context}, not {context}.")
    elif context > fits:
        raise CloverError(
            f"A context of {context} tokens does not fit in memory. Use --context {fits} or less."
        )

    scratch = min(least_scratch + (spare - context * token_bytes) // 2, MOST_SCRATCH)
    rows = min(GPU_CHUNK_ROWS if on_gpu else CPU_CHUNK_ROWS, scratch // 2 // SCRATCH_PER_ROW)
    # Stock attention holds a chunk's scores twice. The cpu kernels hold none, but the limit also bounds a pass's time.
    area = scratch // 2 // (2 * attention.heads * item_bytes)
    return MemoryPlan(
        weights, scratch, limit - weights - scratch, token_bytes, fixed_bytes, context, Chunking(rows, area)
    )
