import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.engine.memory import GB, plan_memory
from clover_serve.errors import CloverError
from clover_serve.model.config import TargetConfig
from clover_serve.model.fields import Fields
from clover_serve.weights.synthetic import CLOVER

CONFIG = TargetConfig.read(Fields(CLOVER, "Clover"))
WEIGHTS = 20_200_000_000


def plan(limit, context=None):
    return plan_memory(CONFIG, WEIGHTS, 2, int(limit), context, on_gpu=True)


def test_a_large_mac_gets_the_whole_context_and_takes_a_4k_prompt_in_one_chunk():
    large = plan(48 * GB)
    assert (large.context, large.token_bytes) == (131072, 20480)
    assert large.chunking.end(0, 4133) == 4133


def test_a_32_gb_mac_gets_the_context_that_fits():
    limit = 32 * 2**30 * 2 / 3
    assert 64_000 < plan(limit).context < 131072
    with pytest.raises(CloverError, match=r"Use --context \d+ or less"):
        plan(limit, 131072)


def test_a_24_gb_mac_is_told_what_is_needed():
    with pytest.raises(CloverError, match=r"needs 21\.4 GB .* 17\.2 GB"):
        plan(16 * 2**30)


@given(st.integers(22 * GB, 500 * GB), st.integers(0, 131071))
def test_the_plan_adds_up_and_chunks_shrink_with_the_context(limit, start):
    made = plan(limit)
    assert made.weights + made.scratch + made.sequence_bytes(made.context) <= limit
    end = made.chunking.end(start, 131072)
    assert start < end
    assert (end - start) * end <= made.chunking.area
