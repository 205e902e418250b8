"""The acceptance rules alone, with no model."""

import math
from types import SimpleNamespace

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.decoding.sampling.filters import top_n_sigma
from clover_serve.decoding.sampling.sampler import Chain, Sampler, leading


@given(st.lists(st.booleans(), max_size=7), st.data())
def test_a_verify_keeps_no_draft_after_a_rejected_or_a_dead_one(accepted, data):
    live = data.draw(st.integers(1, len(accepted) + 1))
    chain = Chain(mx.zeros(len(accepted) + 1, mx.int32), mx.array([live]))
    count = leading(
        mx.array(accepted, mx.bool_)[:, None], chain, SimpleNamespace(phase_ends=mx.array([-1, -1]))
    )
    assert count.item() == min([*accepted, False].index(False) + 1, live)


@pytest.mark.parametrize(("n", "kept"), [(0.5, 1), (1, 2), (2, 3), (3, 4)])
def test_top_n_sigma_measures_the_spread_of_the_possible_tokens(n, kept):
    """The four finite logits have a standard deviation of 1.118."""
    keeps = top_n_sigma(mx.array([[3.0, 2, 1, 0, -mx.inf]]), mx.array([n]))
    assert keeps.tolist() == [[True] * kept + [False] * (5 - kept)]


@pytest.mark.parametrize(("p", "kept"), [(0.31, False), (0.33, True)])
def test_the_threshold_rules_bar_is_six_tenths_of_exp_minus_entropy(p, kept):
    """Between two tokens, the bar is crossed at a probability of about 0.32."""
    assert (p >= 0.6 * p**p * (1 - p) ** (1 - p)) == kept
    logits = mx.array([[math.log(p), math.log(1 - p)]])
    assert Sampler(None, None).plausible(logits, mx.array([0])).item() == kept
