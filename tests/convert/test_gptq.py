"""GPTQ on one matrix, judged by its outputs on inputs that it has not seen."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.convert import gptq
from clover_serve.convert.gptq import Gptq, Hessian
from clover_serve.convert.quantize import BITS, GROUP_SIZES, quantize

WIDTH = 384
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((96, WIDTH), np.float32)
MIXING = (RANDOM.standard_normal((WIDTH, WIDTH)) / np.arange(1, WIDTH + 1)[:, None] ** 0.7).astype(np.float32)


def inputs(count, seed=1):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32) @ MIXING


def hessian_of(rows, weights=None, prior=None):
    hessian = Hessian(rows.shape[1], prior)
    hessian.add(rows, weights)
    return hessian


def read_back(part, bits=4, group_size=64):
    return np.array(mx.dequantize(*map(mx.array, (part.weight, part.scales, part.biases)), group_size, bits))


def error_ratio(hessian, mixing=MIXING):
    """The outputs' squared error, over that of the search alone."""
    ours, searched = Gptq(hessian).quantize(WEIGHTS, 4, 64, "BF16"), quantize(WEIGHTS, 4)
    new, old = (np.square(mixing @ (read_back(part) - WEIGHTS).T).sum() for part in (ours, searched))
    return new / old


def test_it_is_the_papers_algorithm():
    hessian = hessian_of(inputs(2000))
    rounder = Gptq(hessian)
    part, order = rounder.quantize(WEIGHTS, 4, 64, "BF16"), rounder.order[::-1]
    upper = np.linalg.cholesky(np.linalg.inv(hessian.estimate[order][:, order].astype(float))).T
    left, wanted = WEIGHTS[:, order].astype(float), np.empty(WEIGHTS.shape)
    for j, column in enumerate(order):
        scale, bias = part.scales[:, column // 64], part.biases[:, column // 64]
        wanted[:, column] = np.clip(np.rint((left[:, j] - bias) / scale), 0, 15) * scale + bias
        left[:, j:] -= np.outer((left[:, j] - wanted[:, column]) / upper[j, j], upper[j, j:])
    same_rows = np.isclose(read_back(part), wanted, atol=1e-5).all(axis=1)
    assert same_rows.mean() > 0.95  # a near-tie may fall either way, and changes the rest of its row


def test_many_tokens_halve_the_error():
    assert error_ratio(hessian_of(inputs(4000))) < 0.5


@pytest.mark.parametrize("count", [0, 1, 8, 64])
def test_an_expert_with_few_tokens_leans_on_its_prior(count):
    whole = hessian_of(inputs(4000, seed=2))
    assert error_ratio(hessian_of(inputs(count), prior=whole)) < 1.05 * error_ratio(whole)
    assert error_ratio(hessian_of(inputs(count))) < 1.01


def test_the_prior_keeps_chance_patterns_in_few_tokens_from_doing_harm(monkeypatch):
    noise = np.random.default_rng(3).standard_normal((64, WIDTH), np.float32)
    assert error_ratio(hessian_of(noise), np.eye(WIDTH)) < 1.1
    monkeypatch.setattr(gptq, "PRIOR_TOKENS", 1e-9)
    assert error_ratio(hessian_of(noise), np.eye(WIDTH)) > 1.3


def test_tokens_of_little_weight_count_for_little():
    weights = np.array([1, 1, *[1e-3] * 98], np.float32)
    assert hessian_of(inputs(100), weights).tokens == pytest.approx(2, rel=1e-3)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from(BITS),
    st.sampled_from(GROUP_SIZES),
    st.sampled_from(["BF16", "F16"]),
    st.integers(0, 300),
    st.sampled_from([0, 1e-12, 1, 1e12]),
)
def test_mlx_reads_back_the_reported_error_whatever_the_inputs(bits, group_size, stored, count, size):
    values, rows = WEIGHTS[:6, :128].copy(), inputs(count)[:, :128] * np.float32(size)
    values[0], values[1, :64], rows[:, 5] = 0, 0.5, 0
    rows[:, 7] *= 1e4
    part = Gptq(hessian_of(rows)).quantize(values, bits, group_size, stored)
    found = read_back(part, bits, group_size)
    assert np.square(found - values).sum() == pytest.approx(part.squared_error, rel=1e-3)
    assert part.squared_error < 8 * quantize(values, bits, group_size, stored).squared_error
    assert not found[0].any()
