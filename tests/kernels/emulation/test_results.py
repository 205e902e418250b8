"""The emulator computes what Metal's functions are documented to compute."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.mlx_lm_graph import gated_delta_on_metal
from tests.support.emulator import compiler, kernel_factory, metal_kernel
from tests.support.emulator.support import needs_emulator, run

pytestmark = needs_emulator


def normal(*shape, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed))


def table(expressions, x=None, setup="", **launch):
    """A row for each expression, with its value in each thread."""
    body = setup + "".join(f"out[{row} * 64 + i] = float({e});\n" for row, e in enumerate(expressions))
    return dict(zip(expressions, np.array(run(body, x, shape=(len(expressions), 64), **launch)), strict=True))


def assert_table(expected, *args, tolerance=0, **kwargs):
    for expression, row in table(expected, *args, **kwargs).items():
        wanted = np.resize(np.ravel(expected[expression]), 64)
        np.testing.assert_allclose(row, wanted, rtol=tolerance, err_msg=expression)


@pytest.mark.parametrize("variant", ["kernel", "kernel_unpacked", "kernel_xtree"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-6), (mx.bfloat16, 2**-8)], ids=str)
def test_mlx_lms_deltanet_kernel_matches_its_plain_twin(variant, dtype, tolerance):
    module = gated_delta_on_metal(metal_kernel)
    rows, key_heads, value_heads, dim = 4, 16, 32, 128
    q, k = (normal(1, rows, key_heads, dim, seed=seed) / dim**0.5 for seed in (1, 2))
    q, k, v = (a.astype(dtype) for a in (q, k, normal(1, rows, value_heads, dim, seed=3)))
    decay, beta = (mx.sigmoid(normal(1, rows, value_heads, seed=seed)) for seed in (4, 5))
    state = normal(1, value_heads, dim, dim, seed=6)

    out, after = getattr(module, f"gated_delta_{variant}")(q, k, v, decay, beta, state)

    wide = (a.astype(mx.float32) for a in (q, k, v))
    plain_out, plain_after = module.gated_delta_ops(*wide, decay, beta, state)
    assert out.dtype == dtype
    assert mx.abs(out - plain_out).max() <= tolerance * mx.abs(plain_out).max()
    assert mx.abs(after - plain_after).max() <= 1e-6 * mx.abs(plain_after).max()


def test_simd_functions_work_within_each_simdgroup():
    x = np.random.default_rng(0).permutation(64).astype(np.float32).reshape(2, 32)
    lane = np.arange(32)
    expected = {
        "simd_sum(x[i])": x.sum(1).repeat(32),
        "simd_sum(float2(1, x[i])).y": x.sum(1).repeat(32),
        "simd_max(x[i])": x.max(1).repeat(32),
        "simd_min(int(x[i]))": x.min(1).repeat(32),
        "simd_prefix_inclusive_sum(x[i])": x.cumsum(1),
        "simd_prefix_exclusive_sum(x[i])": x.cumsum(1) - x,
        "simd_shuffle(x[i], 31 - i % 32)": x[:, ::-1],
        "simd_shuffle_xor(x[i], 5)": x[:, lane ^ 5],
        "simd_shuffle_down(x[i], 3)": x[:, np.where(lane < 29, lane + 3, lane)],
        "simd_shuffle_up(x[i], 3)": x[:, np.where(lane >= 3, lane - 3, lane)],
        "simd_broadcast(x[i], 9)": x[:, 9].repeat(32),
        "simd_any(i == 40)": np.repeat([0, 1], 32),
        "simd_all(i != 40)": np.repeat([1, 0], 32),
        "(simd_vote::vote_t)simd_ballot(i == 3 || i == 33)": np.repeat([8, 2], 32),
    }
    assert_table(expected, mx.array(x.ravel()))


def test_maths_and_vectors_follow_metal():
    x = np.arange(1, 65, dtype=np.float32) / 8
    expected = {
        "metal::precise::exp(x[i])": np.exp(x),
        "fast::log(x[i])": np.log(x),
        "rsqrt(v).w": (4 * x) ** -0.5,
        "dot(v, float4(v.zw, v.xy))": 22 * x * x,
        "clamp(v, 1.0f, 2.0f)[1]": np.clip(2 * x, 1, 2),
        "select(v, -v, v > 3).x": np.where(x > 3, -x, x),
        "as_type<uint>(x[i]) >> 23": x.view(np.uint32) >> 23,
        "as_type<uchar4>(0x04030201u)[i % 4]": [1, 2, 3, 4],
        "extract_bits(0xabcu, 4, 4) + popcount(7u) + ctz(8u)": 17,
        "TABLE[i % 3]": [5, 6, 7],
        "sizeof(0.5) + sizeof(float3) + sizeof(packed_float3)": 32,
        "Limits<float>::min": -np.inf,
    }
    setup = "float4 v = x[i] * float4(1, 2, 3, 4);"
    assert_table(expected, mx.array(x), setup, header="constant int TABLE[3] = {5, 6, 7};\n", tolerance=1e-6)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_narrow_floats_round_as_mlx_does(dtype):
    x = normal(64).astype(dtype)
    wide = x.astype(mx.float32)
    expected = {
        "T(x[i] * 1.37f)": (wide * 1.37).astype(dtype),
        "x[i] * x[63 - i]": x * x[::-1],
        "x[i] * 1.37f": wide * 1.37,
        "float4(((const device vec<T, 4>*)x)[i / 4])[i % 4]": x,
    }
    assert_table({key: np.array(value.astype(mx.float32)) for key, value in expected.items()}, x)


def test_simdgroup_matrices_load_multiply_and_store():
    body = """
        threadgroup float turned[64];
        simdgroup_matrix<T, 8, 8> a, b;
        simdgroup_float8x8 sum = make_filled_simdgroup_matrix<float, 8, 8>(1.0f);
        simdgroup_load(a, x, 16);
        simdgroup_load(b, x, 16, ulong2(8, 0), true);
        simdgroup_multiply_accumulate(sum, a, b, sum);
        simdgroup_store(sum, turned, 8, ulong2(0, 0), true);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_load(sum, turned);
        simdgroup_multiply(sum, sum, simdgroup_float8x8(2));
        simdgroup_store(sum, out);
    """
    x = np.random.default_rng(0).integers(-9, 9, (8, 16))
    out = run(body, mx.array(x).astype(mx.bfloat16), threads=32, shape=(8, 8))
    np.testing.assert_array_equal(out, 2 * (x[:, :8] @ x[:, 8:].T + 1).T)


def test_threads_share_atomics_and_threadgroup_memory_across_barriers():
    body = """
        threadgroup atomic_uint total;
        threadgroup float4 shared[64];
        if (i % 64 == 0) atomic_store_explicit(&total, 0, memory_order_relaxed);
        shared[i % 64] = float4(i);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_add_explicit(&total, i, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        out[i] = atomic_load_explicit(&total, memory_order_relaxed) + shared[63 - i % 64].z;
    """
    ids = np.arange(192).reshape(3, 64)
    np.testing.assert_array_equal(run(body, groups=3), (ids.sum(1, keepdims=True) + ids[:, ::-1]).ravel())


def test_the_order_of_simdgroups_varies():
    body = "if (i % 32 == 0) out[threadgroup_position_in_grid.x] = simdgroup_index_in_threadgroup;"
    assert set(run(body, threads=128, groups=8, shape=(8,)).tolist()) == {0, 1, 2, 3}


def test_a_grid_that_is_no_multiple_of_its_threadgroup_ends_in_partial_groups():
    body = """
        uint3 at = thread_position_in_grid;
        out[(at.z * 3 + at.y) * 5 + at.x] = 100 * threadgroup_position_in_grid.x + simd_sum(1);
    """
    [out] = metal_kernel("edges", [], ["out"], body)(
        inputs=[], grid=(5, 3, 2), threadgroup=(4, 2, 1), output_shapes=[(2, 3, 5)], output_dtypes=[mx.int32]
    )
    assert out.tolist() == [[[8, 8, 8, 8, 102], [8, 8, 8, 8, 102], [4, 4, 4, 4, 101]]] * 2


def test_inputs_keep_their_strides_only_if_the_kernel_asks():
    x = mx.arange(24.0).reshape(4, 6).T
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_shapes": [(3,)], "init_value": 7}
    for contiguous, expected in ((True, [6, 4, 7]), (False, [1, 1, 7])):
        body = "out[0] = x[1]; out[1] = x_strides[0];"
        kernel = metal_kernel("strides", ["x"], ["out"], body, ensure_row_contiguous=contiguous)
        assert kernel(inputs=[x], output_dtypes=[mx.float32], **launch)[0].tolist() == expected


def test_a_kernel_is_compiled_once_for_all_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE", tmp_path)
    run("out[i] = 41;")
    compiler.compile_kernel.cache_clear()
    monkeypatch.setattr(compiler, "_build", None)
    assert run("out[i] = 41;").tolist() == [41] * 64


def test_the_factory_is_the_emulator_where_there_is_no_metal():
    assert kernel_factory() is metal_kernel
