import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.engine.memory import GB, plan_memory
from clover_serve.errors import CloverError
from clover_serve.kernels import Kernels
from clover_serve.weights.synthetic import synthetic_checkpoint

CLOVER = synthetic_checkpoint(Kernels(), shallow=False)  # never read


def plan(limit, context=None, expert_cache=None):
    return plan_memory(CLOVER, int(limit), context, True, expert_cache)


def test_a_large_mac_gets_the_whole_context_and_takes_a_4k_prompt_in_one_chunk():
    large = plan(48 * GB)
    assert (large.context, large.footprint.token) == (131072, 20480)
    assert large.chunking.end(0, 4133) == 4133


def test_a_32_gb_mac_gets_the_context_that_fits():
    limit = 32 * 2**30 * 2 / 3
    assert 64_000 < plan(limit).context < 131072
    with pytest.raises(CloverError, match=r"Use --context \d+ or less"):
        plan(limit, 131072)


@pytest.mark.parametrize(("memory", "least_cache"), [(16, 3.5 * GB), (24, 8.5 * GB)])
def test_a_small_mac_gets_an_expert_cache_and_an_agents_context(memory, least_cache):
    small = plan(memory * 2**30 * 2 / 3)
    assert small.experts.slots * small.experts.sizes.slot > least_cache
    assert small.context >= 65536
    assert small.chunking.rows >= 2048


def test_a_context_that_was_asked_for_comes_out_of_the_automatic_cache():
    short, long = plan(11.4 * GB, 8192), plan(11.4 * GB, 131072)
    assert (short.context, long.context) == (8192, 131072)
    assert short.experts.slots > long.experts.slots


def test_an_expert_cache_is_as_large_as_was_asked_and_none_if_that_is_all_of_them():
    asked = plan(48 * GB, expert_cache=4 * GB).experts
    assert 4 * GB - asked.sizes.slot < asked.slots * asked.sizes.slot <= 4 * GB
    assert plan(48 * GB).experts is plan(48 * GB, expert_cache=19 * GB).experts is None
    assert plan(32 * 2**30 * 2 / 3, 131072, 14 * GB).context == 131072


@pytest.mark.parametrize(
    ("limit", "context", "expert_cache", "advice"),
    [
        (11.4 * GB, None, 9 * GB, r"Give less than 7\.\d GB"),
        (11.4 * GB, None, 40 * GB, r"Give less than 7\.\d GB"),
        (11.4 * GB, 131072, 7 * GB, "or a smaller --expert-cache"),
        (5 * GB, 131072, None, r"Use --context \d+ or less, or --kv-bits 8\.$"),
        (3 * GB, None, None, r"needs 4\.\d GB of memory even with its experts on disk, .* 3\.0 GB"),
        (3 * GB, None, GB, "even with its experts on disk"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_way_out(limit, context, expert_cache, advice):
    with pytest.raises(CloverError, match=advice):
        plan(limit, context, expert_cache)


@given(st.integers(5 * GB, 22 * GB) | st.integers(22 * GB, 500 * GB), st.integers(0, 131071))
def test_the_plan_adds_up_and_chunks_shrink_with_the_context(limit, start):
    made = plan(limit)
    assert made.weights + made.scratch + made.sequences == limit
    assert made.footprint.alone(made.context) <= made.most_cached <= made.sequences
    end = made.chunking.end(start, 131072)
    assert start < end
    assert (end - start) * end <= made.chunking.area
