"""The memory plan: how memory is divided between weights, sequences and scratch, before anything is read."""

import sys
from dataclasses import dataclass

from clover_serve.model.kv_cache import cache_capacity
from clover_serve.model.scratch import score_bytes
from clover_serve.model.segment import PrefillLimits
from clover_serve.offload.on_demand import ExpertSizes, mixtures
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint

GB = 10**9
LEAST_SCRATCH, MOST_SCRATCH = 9 * GB // 10, 6 * GB
SCRATCH_PER_TOKEN = 400_000
"""At Clover's widths, a prefill's intermediates in one layer, and what it keeps from layer to layer, with room over."""

SCRATCH_PER_LOGIT = 12
"""A row's logits, and their float32 copies in the sampler."""

SMALLEST_CONTEXT = 2048
GPU_PREFILL_TOKENS, CPU_PREFILL_TOKENS = 4224, 1024
GPU_MIXED_TOKENS, CPU_MIXED_TOKENS = 512, 64
CACHED_CONTEXTS = 4
"""The prefix cache stops at this many whole contexts, however large the machine: others need memory too."""

AGENT_CONTEXT = 65536
"""A coding agent needs this much, so it comes before resident experts, the vision tower and MLX's threshold."""

BREATHING_ROOM = 2 * GB
"""Kept from an expert cache, for scratch and the prefix cache: every pass of a prompt reads most experts."""


class TooLargeError(CloverError):
    """The model does not fit in the memory that it may have."""


@dataclass(frozen=True)
class Footprint:
    """What a sequence takes, in bytes."""

    token: int  # its keys and values, with those of a drafter that sees the whole context
    point: int  # a restore point: the recurrent state and the drafter's window
    fixed: int  # while it runs: those, the recurrent state again for after a pass, and its token counts
    recurrent: int = 0  # that second state
    draft_token: int = 0  # the drafter's part of `token`, which is never shared

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Footprint":
        """Measured on a state that is never evaluated, and so takes no memory."""
        target, groups = checkpoint.target, checkpoint.groups
        state = target.new_state(SMALLEST_CONTEXT)
        recurrent = sum(array.nbytes for layer in state.recurrent for array in layer)
        point = recurrent + sum(group.saved_bytes for group in groups)
        draft_token = sum(group.row_bytes for group in groups if group.sliding_window is None)
        fixed = point + recurrent + 12 * target.config.vocabulary
        return cls(state.kv.token_bytes + draft_token, point, fixed, recurrent, draft_token)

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
    prefill: PrefillLimits  # the most prompt that a pass may take
    mixed: PrefillLimits  # the same for a pass in which someone decodes, whose tokens count too
    logit_tokens: int  # the most rows with logits in one pass
    experts: ExpertPlan | None = None  # None: all are resident
    tower: int = 0  # the part of `sequences` that is kept for the vision tower, beside a whole context

    @property
    def total(self) -> int:
        return self.weights + self.scratch + self.sequences

    @property
    def most_pending(self) -> int:
        """A pass's intermediates between two evaluations. The rest of the scratch holds what outlasts them."""
        return self.scratch // 2

    def states(self, requests: int) -> int:
        """What that many running requests take of `sequences`, beside keys and values.

        A pass's new recurrent states are among what outlasts it, so scratch holds those of the first few.
        """
        return requests * self.footprint.fixed - min(
            requests * self.footprint.recurrent, state_scratch(self.scratch)
        )

    @property
    def most_cached(self) -> int:
        return min(
            self.sequences, CACHED_CONTEXTS * self.footprint.alone(self.context) + 32 * self.footprint.point
        )


def smallest_scratch(checkpoint: Checkpoint) -> int:
    return min(LEAST_SCRATCH, max(checkpoint.nbytes // 16, 64 * SCRATCH_PER_TOKEN))


def state_scratch(scratch: int) -> int:
    return min(scratch, LEAST_SCRATCH) // 3


def mac_working_set(gib: int) -> int:
    """What Metal recommends on a Mac with that much memory."""
    return gib * 2**30 * 2 // 3 if gib <= 32 else gib * 2**30 * 3 // 4


def plan_memory(
    checkpoint: Checkpoint,
    limit: int,
    context: int | None,
    on_gpu: bool,
    expert_cache: int | None = None,
    tower: int = 0,
    threshold: int = sys.maxsize,
) -> MemoryPlan:
    """A plan within `limit`. Where it can, it also keeps `tower` bytes free, and stays below MLX's `threshold`.

    More memory never gives less context. Raises CloverError if the model, or what was asked for, does not fit.
    """
    config, footprint = checkpoint.target.config, Footprint.of(checkpoint)
    sizes = ExpertSizes.of(checkpoint.target)
    if context is not None and not 2 <= context <= config.longest_context:
        raise CloverError(
            f"--context must be from 2 to this model's {config.longest_context}, not {context}."
        )
    shortest = min(context or SMALLEST_CONTEXT, SMALLEST_CONTEXT, config.context)
    weights, least_scratch, preferred = checkpoint.nbytes, smallest_scratch(checkpoint), min(limit, threshold)

    def prefill_scratch(room: int) -> int:
        """A default context leaves this much, so that a small model still prefills in long passes."""
        return max(least_scratch, min(LEAST_SCRATCH, room // 3))

    def longest(room: int) -> int:
        return min(max(footprint.longest(room - prefill_scratch(room)), shortest), config.context)

    def spare(tokens: int) -> int:
        return limit - weights - least_scratch - footprint.alone(tokens)

    experts = None
    if sizes and expert_cache is not None:
        experts = asked_cache(sizes, expert_cache, spare(shortest))
    elif sizes and sizes.saved(sizes.top_k) > 0:
        enough = max(min(context or config.context, resident_context(checkpoint, sizes, footprint)), shortest)
        if spare(enough) < 0 or (context is None and longest(limit - weights) < enough):
            least = weights - sizes.saved(sizes.top_k)  # with the smallest cache that is of any use
            context = context or min(enough, longest(limit - least))
            room = max(preferred - least - least_scratch - tower - footprint.alone(context), 0)
            slots = sizes.top_k + (room - min(BREATHING_ROOM, room // 3)) // sizes.slot
            experts = ExpertPlan(sizes, min(slots, sizes.experts))
    if experts:
        weights -= experts.sizes.saved(experts.slots)
    if spare(shortest) < 0:
        raise TooLargeError(
            f"This model needs {amount(limit - spare(shortest))} of memory"
            f"{' even with its experts on disk' if experts else ''}, "
            f"and may have {amount(limit)}. Raise --memory-limit if you set it, or use a smaller pack or a machine "
            "with more memory."
        )
    context = context or max(
        min(longest(limit - weights), AGENT_CONTEXT), longest(preferred - weights - tower)
    )
    if spare(context) < 0:
        fits = max(footprint.longest(limit - weights - least_scratch), shortest)
        cache = ", or a smaller --expert-cache" if expert_cache else ", or --expert-cache GB"
        raise CloverError(
            f"A context of {context} tokens does not fit in memory. Use --context {fits} or less, or --kv-bits 8"
            f"{cache if sizes and (expert_cache or not experts) else ''}."
        )

    tower = tower if spare(context) >= tower else 0
    total = preferred if spare(context) - tower >= limit - preferred else limit
    room = total - weights - footprint.alone(context) - tower  # for scratch, other requests and the cache
    base = min(prefill_scratch(total - weights), room)
    scratch = min(base + max(room - base - 2 * footprint.fixed, 0) // 2, MOST_SCRATCH)
    tokens = min(GPU_PREFILL_TOKENS if on_gpu else CPU_PREFILL_TOKENS, scratch // 2 // SCRATCH_PER_TOKEN)
    # One tile of attention. To keep a pass short, a prefill is no larger on a CPU, or while others decode.
    area = scratch // 2 // score_bytes(config.attention.heads, checkpoint.target.dtype)
    return MemoryPlan(
        weights=weights,
        scratch=scratch,
        sequences=total - weights - scratch,
        footprint=footprint,
        context=context,
        prefill=PrefillLimits(tokens, tokens * context if on_gpu else area),
        mixed=PrefillLimits(min(tokens, GPU_MIXED_TOKENS if on_gpu else CPU_MIXED_TOKENS), area),
        logit_tokens=(scratch // 2 - state_scratch(scratch)) // (SCRATCH_PER_LOGIT * config.vocabulary),
        experts=experts,
        tower=tower,
    )


def resident_context(checkpoint: Checkpoint, sizes: ExpertSizes, footprint: Footprint) -> int:
    """The context below which experts go to disk, and so the default while they are there.

    Experts of under 4 bits were squeezed in order to stay in memory, so they stay for half of an agent's context.
    """
    squeezed = any(0 < moe.gate_up.bits < 4 for moe in mixtures(checkpoint.target).values())
    return min(AGENT_CONTEXT // (2 if squeezed else 1), footprint.longest(sizes.saved(sizes.top_k) // 4))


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
