import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.engine.memory import GB, plan_memory
from clover_serve.errors import CloverError
from clover_serve.kernels import Kernels
from clover_serve.weights.synthetic import synthetic_checkpoint

CLOVER = synthetic_checkpoint(Kernels(), shallow=False)  # never read


def plan(limit, context=None):
    return plan_memory(CLOVER, int(limit), context, on_gpu=True)


def test_a_large_mac_gets_the_whole_context_and_takes_a_4k_prompt_in_one_chunk():
    large = plan(48 * GB)
    assert (large.context, large.footprint.token) == (131072, 20480)
    assert large.chunking.end(0, 4133) == 4133


def test_a_32_gb_mac_gets_the_context_that_fits():
    limit = 32 * 2**30 * 2 / 3
    assert 64_000 < plan(limit).context < 131072
    with pytest.raises(CloverError, match=r"Use --context \d+ or less"):
        plan(limit, 131072)


def test_a_24_gb_mac_is_told_what_is_needed():
    with pytest.raises(CloverError, match=r"needs 21\.5 GB .* 17\.2 GB"):
        plan(16 * 2**30)


@given(st.integers(22 * GB, 500 * GB), st.integers(0, 131071))
def test_the_plan_adds_up_and_chunks_shrink_with_the_context(limit, start):
    made = plan(limit)
    assert made.weights + made.scratch + made.sequences == limit
    assert made.footprint.alone(made.context) <= made.most_cached <= made.sequences
    end = made.chunking.end(start, 131072)
    assert start < end
    assert (end - start) * end <= made.chunking.area
