"""The batching policy: which of the waiting segments share the next pass. It handles counts only."""

from clover_serve.decoding.sequence import ChunkLimits
from clover_serve.kernels.operands import MAX_STEP_ROWS
from clover_serve.model.segment import Network, Segment
from .job import Job
from .memory import MemoryPlan


def next_batch(jobs: list[Job], target: Network, plan: MemoryPlan) -> dict[Job, Segment]:
    """Drafters go first, so that everyone meets at the target. Whoever has waited longest is never left out."""
    ready = sorted((job for job in jobs if not job.blocked_on), key=lambda job: job.last_pass)
    waiting = {job: job.waiting_for for job in ready if job.waiting_for}
    network = next((each.network for each in waiting.values() if each.network is not target), target)
    waiting = {job: segment for job, segment in waiting.items() if segment.network is network}

    batch, rows = {}, 0
    for job, segment in waiting.items():
        if not is_prompt(segment) and (not rows or rows + segment.tokens.size <= plan.logit_rows):
            batch[job] = segment
            rows += segment.tokens.size

    limit, rows, area = prompt_limit(rows, plan), 0, 0
    for job, segment in waiting.items():
        size = segment.tokens.size
        more = size * (segment.start + size)
        if is_prompt(segment) and (not rows or (rows + size <= limit.rows and area + more <= limit.area)):
            batch[job] = segment
            rows, area = rows + size, area + more
    return batch


def is_prompt(segment: Segment) -> bool:
    """Shorter chunks, such as a diffusion block or a cached prompt's last tokens, cost no more than a verify."""
    return segment.kind == "chunk" and segment.tokens.size > MAX_STEP_ROWS


def prompt_limit(decoding_rows: int, plan: MemoryPlan) -> ChunkLimits:
    """Prompts get what decoding leaves of a short pass, but never nothing; or a long pass, if nobody decodes."""
    if not decoding_rows:
        return plan.chunking
    rows = max(plan.shared_rows - decoding_rows, plan.shared_rows // 2)
    return ChunkLimits(rows, plan.shared_area)
