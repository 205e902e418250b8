"""The reference's sampling against its definitions in numpy. The other back ends are held to it."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from clover_serve.kernels import reference
from clover_serve.kernels.operands import SamplingArrays
from clover_serve.kernels.reference.sampling import gumbel, lowest_allowed

DRAWS = 20_000
LOGITS = np.array([1.0, 2.5, -np.inf, 0.0, 2.0, 1.0, -1.0, 1.5, 0.5, -0.5])


def filtered_softmax(logits, temperature, top_k, top_p, min_p):
    """Each token is judged by those that are strictly likelier, so nothing here is sorted."""
    likelier = logits[None, :] > logits[:, None]
    relative = np.exp((logits - logits.max()) / temperature)
    kept = likelier.sum(axis=1) < (top_k or np.inf)
    if top_p < 1:
        kept &= likelier @ relative <= top_p * relative[kept].sum()
    kept &= relative >= min_p
    return relative * kept / relative[kept].sum()


def settings(filters, seed=(1, 2)) -> SamplingArrays:
    return SamplingArrays(
        mx.array(filters, dtype=mx.float32), mx.array([0.0, 0.0, 1.0]), mx.array(seed, dtype=mx.uint32)
    )


def draws(filters, seed=(1, 2), first=0, count=DRAWS) -> np.ndarray:
    logits = mx.array(np.tile(LOGITS, (count, 1)))
    return np.array(reference.draw(logits, first + mx.arange(count), settings(filters, seed)))


def fits(observed: np.ndarray, shares: np.ndarray) -> bool:
    """Pearson's test at about the 0.1% level, by Wilson and Hilferty's approximation."""
    expected = observed.sum() * shares[shares > 0]
    statistic = ((observed[shares > 0] - expected) ** 2 / expected).sum()
    variance = 2 / (9 * (expected.size - 1))
    return statistic < (expected.size - 1) * (1 - variance + 3.09 * variance**0.5) ** 3


@given(
    halves=st.lists(st.integers(-8, 8) | st.just(-np.inf), min_size=1, max_size=24),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.integers(0, 26),
    top_p=st.sampled_from([0, 0.13, 0.57, 0.93, 1]),
    min_p=st.sampled_from([0, 0.05, 0.4, 1]),
)
def test_the_filters_keep_what_their_definitions_say(halves, temperature, top_k, top_p, min_p):
    logits, filters = np.array(halves) / 2, (temperature, top_k, top_p, min_p)
    assume(np.isfinite(logits).any())
    floor = lowest_allowed(mx.array(logits[None]), settings(filters).filters).item()
    kept = (logits >= floor) & np.isfinite(logits)
    assert kept.tolist() == (filtered_softmax(logits, *filters) > 0).tolist()


@pytest.mark.parametrize(
    "filters", [(1.0, 0, 1, 0), (0.6, 20, 0.95, 0), (2.0, 4, 1, 0), (1.5, 0, 0.6, 0), (3.0, 7, 0.8, 0.5)]
)
def test_draws_follow_the_filtered_softmax(filters):
    observed, shares = np.bincount(draws(filters), minlength=LOGITS.size), filtered_softmax(LOGITS, *filters)
    assert not observed[shares == 0].any()
    assert fits(observed, shares)
    assert not fits(observed, filtered_softmax(LOGITS, 1.2 * filters[0], *filters[1:]))


@pytest.mark.parametrize("other", [{"first": 1}, {"seed": (2, 2)}, {"seed": (1, 3)}])
def test_neighbouring_positions_and_seeds_draw_independently(other):
    filters = (2.0, 3, 1, 0)
    # Only even positions, so that no draw is in two pairs.
    pairs = (draws(filters) * LOGITS.size + draws(filters, **other))[::2]
    shares = filtered_softmax(LOGITS, *filters)
    assert fits(np.bincount(pairs, minlength=LOGITS.size**2), np.outer(shares, shares).ravel())


def test_a_draw_depends_on_its_position_and_not_on_its_row():
    filters = (1.0, 0, 1, 0)
    assert draws(filters, first=40, count=60).tolist() == draws(filters, count=100)[40:].tolist()


def test_the_noise_across_a_vocabulary_is_standard_gumbel():
    noise = np.array(gumbel(settings((1, 0, 1, 0)).seed, mx.array([5]), mx.arange(248_320)), dtype=np.float64)
    assert np.isfinite(noise).all()
    assert fits(np.histogram(np.exp(-np.exp(-noise)), bins=50, range=(0, 1))[0], np.full(50, 1 / 50))


def test_greedy_ties_go_to_the_lower_id():
    assert reference.draw(mx.array([[0.0, 3.0, 1.0, 3.0]]), mx.array([0]), None).tolist() == [1]


def test_a_row_is_penalized_for_the_reply_and_the_drafts_before_it():
    adjusted = reference.penalize(
        mx.array([[4.0, -1.0, 4.0, 4.0]] * 3),
        mx.array([2, 1, 0, 0]),
        mx.array([3, 2, 2]),  # the anchor, 3, is the reply's to count
        mx.array([1.0, 0.5, 2.0]),
        mx.array([3]),
        mx.array([[0.0], [1.0], [-mx.inf]]),
    )
    assert adjusted.tolist() == [[1, -5, 4, 4], [1, -5, 1.25, 5], [1, -5, 1, -np.inf]]
