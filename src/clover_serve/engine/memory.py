"""The memory plan: how memory is divided between weights, sequences and scratch, before anything is read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from clover_serve.decoding.sequence import ChunkLimits
from clover_serve.model.kv_cache import cache_capacity
from clover_serve.model.scratch import score_bytes
from clover_serve.offload.on_demand import ExpertSizes
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint

GB = 10**9
LEAST_SCRATCH, MOST_SCRATCH = GB, 6 * GB
SCRATCH_PER_ROW = 400_000
"""At Clover's widths, a chunk's intermediates in one layer, and what it keeps from layer to layer, with room over."""

SCRATCH_PER_LOGIT = 12
"""A row's logits, and their float32 copies in the sampler."""

SMALLEST_CONTEXT = 2048
GPU_CHUNK_ROWS, CPU_CHUNK_ROWS = 4224, 1024
GPU_SHARED_ROWS, CPU_SHARED_ROWS = 512, 64
CACHED_CONTEXTS = 4
"""The prefix cache stops at this many whole contexts, however large the machine: others need memory too."""

AGENT_CONTEXT = 65536
"""A coding agent needs this much, so an expert cache of our choosing gets only what it leaves."""

LEAST_BESIDE_TOWER = 8192
"""Room for the vision tower is not worth a context shorter than this."""

BREATHING_ROOM = 2 * GB
"""Kept from that cache too, for scratch and the prefix cache: every chunk of a prompt reads most experts."""


@dataclass(frozen=True)
class Footprint:
    """What a sequence takes, in bytes."""

    token: int  # its keys and values, with those of a drafter that sees the whole context
    point: int  # a restore point: the recurrent state and the drafter's window
    fixed: int  # while it runs: those, the recurrent state again for after a pass, and its token counts

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Footprint":
        """Measured on a state that is never evaluated, and so takes no memory."""
        target, groups = checkpoint.target, checkpoint.groups
        state = target.new_state(SMALLEST_CONTEXT)
        recurrent = sum(array.nbytes for layer in state.recurrent for array in layer)
        point = recurrent + sum(group.saved_bytes for group in groups)
        token = sum(cache.row_bytes for cache in state.caches)
        token += sum(group.row_bytes for group in groups if group.sliding_window is None)
        return cls(token, point, point + recurrent + 8 * target.config.vocabulary)

    def alone(self, context: int) -> int:
        """A sequence that fills the context, and one restore point in it."""
        return self.fixed + self.point + cache_capacity(context, context, context) * self.token

    def longest(self, nbytes: int) -> int:
        """The context that `alone` has room for, in round numbers."""
        return (nbytes - self.alone(0)) // max(self.token, 1) // 1024 * 1024


@dataclass(frozen=True)
class ExpertPlan:
    """The size of the expert cache, where experts are read on demand."""

    sizes: ExpertSizes
    slots: int  # in each layer

    def __str__(self) -> str:
        size, share = amount(self.slots * self.sizes.slot), self.slots / self.sizes.experts
        return f"experts read from disk into a cache of {size}, which holds {share:.0%} of them"


@dataclass(frozen=True)
class MemoryPlan:
    """The budget in bytes, and the limits on a pass that follow from it."""

    weights: int  # with any expert cache
    scratch: int
    sequences: int  # what running requests and the prefix cache may hold together
    footprint: Footprint
    context: int
    chunking: ChunkLimits  # the most prompt that a pass may take
    shared_rows: int  # the rows of a pass in which someone decodes, beyond which no prompt joins it
    shared_area: int  # the rows times context of the prompts in such a pass
    logit_rows: int  # the most rows with logits in one pass
    experts: ExpertPlan | None = None  # None: all are resident
    tower: int = 0  # the part of `sequences` that is kept for the vision tower, beside a whole context

    @property
    def total(self) -> int:
        return self.weights + self.scratch + self.sequences

    @property
    def most_pending(self) -> int:
        """A pass's intermediates between two evaluations. The rest of the scratch holds what outlasts them."""
        return self.scratch // 2

    @property
    def most_cached(self) -> int:
        return min(
            self.sequences, CACHED_CONTEXTS * self.footprint.alone(self.context) + 32 * self.footprint.point
        )


def smallest_scratch(checkpoint: Checkpoint) -> int:
    return min(LEAST_SCRATCH, max(checkpoint.nbytes // 16, 64 * SCRATCH_PER_ROW))


def plan_memory(
    checkpoint: Checkpoint,
    limit: int,
    context: int | None,
    on_gpu: bool,
    expert_cache: int | None = None,
    tower: int = 0,
) -> MemoryPlan:
    """Raises CloverError if the model, or the context or expert cache that was asked for, does not fit."""
    config, weights, footprint = checkpoint.target.config, checkpoint.nbytes, Footprint.of(checkpoint)
    if context is not None and not 2 <= context <= config.longest_context:
        raise CloverError(
            f"--context must be from 2 to this model's {config.longest_context}, not {context}."
        )
    least_context = min(context or SMALLEST_CONTEXT, SMALLEST_CONTEXT, config.context)
    least_scratch = smallest_scratch(checkpoint)
    spare, least = limit - weights - least_scratch - tower, footprint.alone(least_context)

    experts, sizes = None, ExpertSizes.of(checkpoint.target)
    if sizes and expert_cache is not None:
        experts = asked_cache(sizes, expert_cache, spare - least)
    elif sizes and spare < least and sizes.saved(sizes.top_k) > 0:
        room = spare + sizes.saved(sizes.top_k)  # beside the smallest cache that is of any use
        roomy = max(footprint.longest(room // 4), min(AGENT_CONTEXT, footprint.longest(room)), least_context)
        context = context or min(roomy, config.context)
        room = max(room - footprint.alone(context), 0)
        slots = sizes.top_k + (room - min(BREATHING_ROOM, room // 3)) // sizes.slot
        experts = ExpertPlan(sizes, slots)
    if experts:
        saved = experts.sizes.saved(experts.slots)
        weights, spare = weights - saved, spare + saved
    if spare < least:
        raise CloverError(
            f"This model needs {amount(limit - spare + least)} of memory"
            f"{' even with its experts on disk' if experts else ''}, "
            f"and may have {amount(limit)}. Raise --memory-limit if you set it, or use a smaller pack or a machine "
            "with more memory. `--model demo` is a toy that fits anywhere."
        )

    fits = max(footprint.longest(spare), least_context)
    if context is None:
        context = min(config.context, fits)
    elif context > fits:
        cache = ", or a smaller --expert-cache" if expert_cache else ", or --expert-cache GB"
        raise CloverError(
            f"A context of {context} tokens does not fit in memory. Use --context {fits} or less, or --kv-bits 8"
            f"{cache if sizes and (expert_cache or not experts) else ''}."
        )

    scratch = min(least_scratch + (spare - footprint.alone(context)) // 2, MOST_SCRATCH)
    rows = min(GPU_CHUNK_ROWS if on_gpu else CPU_CHUNK_ROWS, scratch // 2 // SCRATCH_PER_ROW)
    # One tile of attention. To keep a pass short, a chunk is no larger on a CPU, or while others decode.
    area = scratch // 2 // score_bytes(config.attention.heads, checkpoint.target.dtype)
    return MemoryPlan(
        weights=weights,
        scratch=scratch,
        sequences=limit - weights - scratch,
        footprint=footprint,
        context=context,
        chunking=ChunkLimits(rows, rows * context if on_gpu else area),
        shared_rows=min(rows, GPU_SHARED_ROWS if on_gpu else CPU_SHARED_ROWS),
        shared_area=area,
        logit_rows=scratch // 2 // (SCRATCH_PER_LOGIT * config.vocabulary),
        experts=experts,
        tower=tower,
    )


def unless_worse(plan: MemoryPlan, other: Callable[[], MemoryPlan], least_context: int) -> MemoryPlan:
    """The other plan, if there is one, it has that much context, and it sends no resident expert to disk."""
    with suppress(CloverError):
        made = other()
        if made.context >= min(least_context, plan.context) and (plan.experts or not made.experts):
            return made
    return plan


def best_plan(
    checkpoint: Checkpoint,
    limit: int,
    threshold: int,
    context: int | None,
    on_gpu: bool,
    expert_cache: int | None = None,
    tower: int = 0,
) -> MemoryPlan:
    """A plan within `limit`. Where it can, it also keeps `tower` bytes free, and stays below MLX's `threshold`."""

    def within(nbytes: int, reserved: int) -> MemoryPlan:
        return plan_memory(checkpoint, nbytes, context, on_gpu, expert_cache, reserved)

    plan = within(limit, 0)
    if tower:
        plan = unless_worse(plan, lambda: within(limit, tower), LEAST_BESIDE_TOWER)
    if threshold < limit:
        plan = unless_worse(plan, lambda: within(threshold, plan.tower), AGENT_CONTEXT)
    return plan


def asked_cache(sizes: ExpertSizes, nbytes: int, spare: int) -> ExpertPlan | None:
    """None if it would hold every expert. `spare` is what the resident model leaves, or if negative, lacks."""
    slots = max(nbytes // sizes.slot, 1)
    if slots >= sizes.experts and spare >= 0:
        return None
    most = (spare + sizes.saved(0)) // sizes.slot
    if 1 <= most < slots:
        raise CloverError(
            f"That --expert-cache does not fit in memory. Give less than {amount(most * sizes.slot)}, "
            "or leave it out for a size that suits this machine."
        )
    return ExpertPlan(sizes, slots if most >= 1 else 1)
