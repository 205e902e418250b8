"""The choice of the next batch, on segments that no model will run."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.engine.batching import next_batch
from clover_serve.model.segment import PrefillLimits, Segment

TARGET, DRAFTER = object(), object()
PLAN = SimpleNamespace(
    prefill=PrefillLimits(400, 400_000), mixed=PrefillLimits(200, 100_000), logit_tokens=40
)


@dataclass(eq=False)
class WaitingJob:
    segment: Segment
    last_pass: int
    blocked_on: bool
    entry = SimpleNamespace(kv=SimpleNamespace(prefix=None, start=0))


def waiting(network, kind, rows):
    segments = st.builds(
        lambda count, start: Segment(network, None, kind, np.zeros(count), start), rows, st.integers(0, 1500)
    )
    return st.builds(WaitingJob, segments, st.integers(-9, 0), st.sampled_from([False] * 7 + [True]))


verifies, drafts = waiting(TARGET, "decode", st.integers(1, 32)), waiting(DRAFTER, "block", st.just(8))
prompts = waiting(TARGET, "prefill", st.integers(33, 220))
at_target = st.lists(verifies | prompts | waiting(TARGET, "prefill", st.integers(1, 32)), max_size=8)
anywhere = st.lists(verifies | prompts | drafts, max_size=8)


def rows(segments):
    return sum(segment.tokens.size for segment in segments)


def area(segments):
    return sum(segment.tokens.size * (segment.start + segment.tokens.size) for segment in segments)


@given(anywhere)
def test_a_batch_is_of_one_network_and_drafters_go_first(jobs):
    ready, batch = [job for job in jobs if not job.blocked_on], next_batch(jobs, TARGET, PLAN)
    drafting = any(job.segment.network is DRAFTER for job in ready)
    assert bool(batch) == bool(ready)
    for job in batch:
        assert job in ready
        assert job.segment.network is (DRAFTER if drafting else TARGET)


@settings(max_examples=150)
@given(at_target)
def test_a_batch_keeps_to_its_limits_and_leaves_out_only_what_would_break_them(jobs):
    batch = next_batch(jobs, TARGET, PLAN)
    short = [job.segment for job in batch if job.segment.tokens.size <= 32]
    long = [job.segment for job in batch if job.segment.tokens.size > 32]
    most_rows, most_area = (max(200 - rows(short), 100), 100_000) if short else (400, 400_000)

    def fit(chunks):
        return len(chunks) <= 1 or (rows(chunks) <= most_rows and area(chunks) <= most_area)

    assert rows(short) <= 40 and fit(long)
    for left in (job.segment for job in jobs if job not in batch and not job.blocked_on):
        assert rows([*short, left]) > 40 if left.tokens.size <= 32 else not fit([*long, left])


@given(at_target)
def test_nobody_waits_more_passes_than_there_are_requests(jobs):
    ready = [job for job in jobs if not job.blocked_on]
    for number in range(1, len(ready) + 1):
        for job in next_batch(jobs, TARGET, PLAN):
            job.last_pass = number
    assert all(job.last_pass > 0 for job in ready)
