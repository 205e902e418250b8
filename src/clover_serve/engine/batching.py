"""The batching policy: which of the waiting segments share the next pass. It handles counts only."""

from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.model.segment import Network, PrefillLimits, Segment
from .job import Job
from .memory import MemoryPlan


def next_batch(jobs: list[Job], target: Network, plan: MemoryPlan) -> list[Job]:
    """Drafters go first, so that everyone meets at the target. Whoever has waited longest is never left out."""
    ready = sorted((job for job in jobs if not job.blocked_on), key=lambda job: job.last_pass)
    waiting = {job: job.segment for job in ready if job.segment}
    network = next((each.network for each in waiting.values() if each.network is not target), target)
    waiting = {job: segment for job, segment in waiting.items() if segment.network is network}

    batch, tokens = [], 0
    for job, segment in waiting.items():
        if not is_long(segment) and (not tokens or tokens + segment.tokens.size <= plan.logit_tokens):
            batch.append(job)
            tokens += segment.tokens.size
    # Neighbours read a prefix together.
    batch.sort(key=lambda job: (id(job.entry.kv.prefix), job.entry.kv.start))

    limits, tokens, area = limits_beside(tokens, plan), 0, 0
    for job, segment in waiting.items():
        size = segment.tokens.size
        more = size * (segment.start + size)
        if is_long(segment) and (
            not tokens or (tokens + size <= limits.tokens and area + more <= limits.area)
        ):
            batch.append(job)
            tokens, area = tokens + size, area + more
    return batch


def is_long(segment: Segment) -> bool:
    """A short prefill, such as a diffusion block or a cached prompt's last tokens, costs no more than a verify."""
    return segment.tokens.size > MAX_DECODE_TOKENS


def limits_beside(decode_tokens: int, plan: MemoryPlan) -> PrefillLimits:
    """Prompts get what decoding leaves of a short pass, but never nothing; or a long pass, if nobody decodes."""
    if not decode_tokens:
        return plan.prefill
    tokens, area = plan.mixed
    return PrefillLimits(max(tokens - decode_tokens, tokens // 2), area)
