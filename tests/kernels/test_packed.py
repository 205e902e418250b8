"""The packed rows of `--kv-bits`, and how the start-up check judges them."""

from unittest import mock

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.kernels import packed, reference
from clover_serve.kernels.check import disagreement
from clover_serve.kernels.packed import GROUP, pack, packed_bits, packed_width, unpacked
from clover_serve.util.errors import CloverError
from tests.kernels import cases_attention
from tests.kernels.case import normal

both_widths = pytest.mark.parametrize("bits", [8, 4])
ROWS = normal(1, 1, 2, 2, 50, 256)


@given(
    bits=st.sampled_from([8, 4]),
    dim=st.sampled_from([64, 128, 256, 512]),
    size=st.sampled_from([0, 1e-20, 1e-3, 1, 1e6, 1e20]),
    offset=st.sampled_from([0, 10, -10]),
    seed=st.integers(0, 1000),
)
def test_a_number_moves_by_at_most_half_a_step_of_its_own_group(bits, dim, size, offset, seed):
    x = (normal(seed, 1, 2, 1, 3, dim) + offset) * size
    rows = pack(x, bits)
    assert (packed_bits(rows), rows.shape[-1]) == (bits, packed_width(dim, bits))
    groups, error = (a.reshape(-1, GROUP) for a in (x, mx.abs(unpacked(rows, mx.float32) - x)))
    span = mx.maximum(groups.max(axis=1), 0) - mx.minimum(groups.min(axis=1), 0)
    assert (error.max(axis=1) <= 0.51 * span / (2**bits - 1)).all()


@both_widths
def test_rows_of_zeros_read_as_zeros(bits):
    assert not unpacked(mx.zeros_like(pack(ROWS, bits)), mx.float32).any()


@pytest.mark.parametrize("dim", [32, 80, 192])
def test_a_head_that_cannot_be_packed_is_refused_in_one_line(dim):
    with pytest.raises(CloverError, match=rf"\A--kv-bits .* is {dim}\. Leave the flag out\.\Z"):
        packed_width(dim, 8)


def test_large_channels_of_a_key_do_not_coarsen_the_others():
    queries = normal(2, 2, 50, 256)
    fresh = ROWS * mx.where(mx.arange(256) % 64 == 5, 20, 1)

    def error(q, rows):
        scores = q @ unpacked(rows, mx.float32)[0, 0].swapaxes(1, 2)
        return mx.linalg.norm(scores - queries @ fresh[0, 0].swapaxes(1, 2))

    assert error(*reference.pack_heads(queries, fresh, 4)) < 0.7 * error(queries, pack(fresh, 4))


def test_the_reference_unpacks_only_the_fresh_rows_of_a_step():
    case = cases_attention.packed_case(cases_attention.attend, "small-target", 3, 100, "f32", 4)
    with mock.patch.object(mx, "dequantize", wraps=mx.dequantize) as dequantize:
        reference.attend(*case.build())
    assert [call.args[0].shape[3] for call in dequantize.call_args_list] == [3]


@both_widths
def test_the_check_lets_codes_and_grids_round_the_other_way(bits):
    """Numbers that bfloat16 can hold are on the edge between two grids, and often between two codes."""
    x = ROWS.astype(mx.bfloat16).astype(mx.float32)
    nudged, expected = pack(x * (1 + 2e-7 * normal(2, *x.shape)), bits), pack(x, bits)
    assert not mx.array_equal(nudged[..., -4:], expected[..., -4:])
    assert disagreement(nudged, expected, mx.float32) is None


@both_widths
def test_the_check_catches_wrong_packing(bits):
    expected = pack(ROWS, bits)
    with mock.patch.object(packed.mx, "round", mx.floor):
        rounded_down = pack(ROWS, bits)
    one_wrong_code = mx.array(expected)
    one_wrong_code[0, 1, 1, 7, 3] ^= 4
    faults = {"codes differ": rounded_down, "a step": one_wrong_code, "scales": pack(ROWS * 1.1, bits)}
    for reason, actual in faults.items():
        assert reason in disagreement(actual, expected, mx.bfloat16)
