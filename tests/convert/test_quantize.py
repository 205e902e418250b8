"""The searched quantizer, checked by MLX's own reading of what it writes."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from clover_serve.convert import quantize as module
from clover_serve.convert.quantize import BITS, quantize

TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


def restored(weight, scales, biases, bits, group_size=64, stored="BF16"):
    scales, biases = (mx.array(part).astype(TYPES[stored]).astype(mx.float32) for part in (scales, biases))
    return np.array(mx.dequantize(mx.array(weight), scales, biases, group_size, bits))


def weights(*shape):
    values = np.random.default_rng(0).standard_t(8, shape) * 0.02
    return np.array(mx.array(values.astype(np.float32)).astype(mx.bfloat16).astype(mx.float32))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("group_size", "stored"), [(64, "BF16"), (32, "F16"), (128, "F32")])
def test_mlx_reads_back_the_error_that_was_reported_and_it_beats_mlx(bits, group_size, stored):
    values = weights(2, 32, 384)
    ours = quantize(values, bits, group_size, stored)
    error = np.square(
        restored(ours.weight, ours.scales, ours.biases, bits, group_size, stored) - values
    ).sum()
    assert error == pytest.approx(ours.squared_error, rel=1e-3)
    assert np.square(values).sum() == pytest.approx(ours.squared_norm, rel=1e-4)
    theirs = mx.quantize(mx.array(values).astype(TYPES[stored]), group_size, bits)
    baseline = np.square(restored(*theirs, bits, group_size, stored) - values).sum()
    assert np.sqrt(error / baseline) < (0.95 if (bits, group_size) == (4, 64) else 1)


def test_the_result_does_not_depend_on_the_blocks(monkeypatch):
    values = weights(33, 128)
    whole = quantize(values, 3)
    monkeypatch.setattr(module, "BLOCK", 512)
    parts = quantize(values, 3)
    assert np.array_equal(whole.weight, parts.weight)
    assert np.array_equal(whole.scales, parts.scales)


@given(arrays(np.float32, (2, 64), elements=st.floats(-1e4, 1e4, width=32)), st.sampled_from(BITS))
def test_no_group_is_worse_than_half_a_step(values, bits):
    ours = quantize(values, bits)
    error = np.sqrt(np.square(restored(ours.weight, ours.scales, ours.biases, bits) - values).mean(axis=1))
    rounding = np.abs(values).max(axis=1) / 128 + 1e-18
    assert (error <= np.ptp(values, axis=1) / (2**bits - 1) / 2 + rounding).all()


@pytest.mark.parametrize("value", [0.0, -0.25, 3.0])
def test_a_constant_group_is_exact(value):
    assert quantize(np.full((1, 64), value, np.float32), 4).squared_error == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_a_value_that_cannot_be_held_is_refused(value):
    values = weights(2, 64)
    values[1, 5] = value
    with pytest.raises(ValueError, match="NaN, infinite or too large"):
        quantize(values, 4)
