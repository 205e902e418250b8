"""Each thing that Metal refuses, or that a GPU gets quietly wrong, raises here."""

import mlx.core as mx
import pytest

from tests.support.emulator import CompileError, KernelFault, metal_kernel
from tests.support.emulator.support import needs_emulator, run

pytestmark = needs_emulator

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SHARED = "threadgroup float shared[64];"

FAULTS = {
    "read past the end": ("out[i] = x[i + 1];", "out-of-bounds read of 4 bytes at byte 256 of `x`"),
    "read before the start": ("out[i] = x[int(i) - 1];", "out-of-bounds read .* at byte -4 of `x`"),
    "wrapped index": ("out[i] = x[i - 1];", "out-of-bounds read .* of `x`"),
    "vector read over the end": (
        "out[i] = (*(const device packed_float4*)(x + 62)).x + "
        "float4(*(const device packed_float4*)(x + 62)).y;",
        "read of 16 bytes",
    ),
    "write past the end": ("out[i + 1] = 0;", "out-of-bounds write .* of `out`"),
    "write to an input": ("((device float*)x)[i] = 0; out[i] = 0;", "write to the input `x`"),
    "misaligned vector": ("float4 v = *(const device float4*)(x + 2); out[i] = v.x;", "multiple of 16"),
    "threadgroup overrun": (
        f"{SHARED} threadgroup float next[64]; threadgroup float* p = shared; p[i + 1] = 0; next[i] = 0;",
        "out-of-bounds write .* of `shared`",
    ),
    "constant overrun": ("out[i] = x_shape[i];", "out-of-bounds read .* of `x_shape`"),
    "own array overrun": ("float own[4] = {}; out[i] = own[i];", "out-of-bounds index"),
    "vector index overrun": ("float4 own = 0; out[i] = own[i];", "out-of-bounds index"),
    "division by zero": ("out[i] = 1 / i;", "division by zero"),
    "wide shift": ("out[i] = 1u << i;", "shift"),
    "unwritten output": ("if (i != 5) out[i] = 0;", r"1 of 64 elements unwritten, the first at \[5\]"),
    "simdgroup leaves before a barrier": (f"out[i] = 0; if (i >= 32) return; {BARRIER}", "divergent barrier"),
    "lane leaves before a barrier": (f"out[i] = 0; if (i == 7) return; {BARRIER}", "divergent barrier"),
    "two barriers": (f"out[i] = 0; if (i < 32) {BARRIER} else {BARRIER}", "divergent barrier"),
    "sum in a branch": ("out[i] = i % 2 ? simd_sum(x[i]) : 0;", "divergent simd"),
    "uneven shuffle": ("out[i] = simd_shuffle_down(x[i], i % 2);", "same in every lane"),
    "no barrier after a write": (f"{SHARED} shared[i] = x[i]; out[i] = shared[63 - i];", "race"),
    "no barrier within a simdgroup": (
        f"{SHARED} shared[i] = simd_sum(x[i]); out[i] = shared[i ^ 1];",
        "race",
    ),
    "no barrier before reuse": (
        f"{SHARED} shared[i] = x[i]; {BARRIER} out[i] = shared[i | 1]; shared[i] = 0;",
        "race .* another thread read it",
    ),
    "barrier without its flag": (
        f"{SHARED} shared[i] = x[i]; threadgroup_barrier(mem_flags::mem_none); out[i] = shared[63 - i];",
        "race .* another thread wrote it",
    ),
}

REFUSED_BODIES = {
    "float to bfloat": ("bfloat b = x[i];", "conversion from .*float.* to 'bfloat'"),
    "infinity to bfloat": ("bfloat b = -INFINITY;", "conversion from 'float' to 'bfloat'"),
    "ternary to bfloat": ("bfloat a(1), b = i ? a : 0.0f;", "conversion from 'float' to 'bfloat'"),
    "store to bfloat": ("((device bfloat*)out)[i] = 1.0f;", "no viable overloaded '='"),
    "vector to vector": ("half4 h = 1; float4 f = h;", "no viable conversion"),
    "mixed max": ("out[i] = max(i, 1);", "ambiguous"),
    "bare pointer": ("float own[2]; float* p = own;", "needs an address space"),
    "bare reference": ("T own; const T& r = own;", "needs an address space"),
    "assignment across spaces": ("threadgroup float* p = out;", "cannot initialize|changes address space"),
    "cast across spaces": ("out[i] = *(const constant float*)x;", "cannot change a pointer's address space"),
    "double": ("double d = 0;", "no double"),
    "lambda": ("auto f = [&](int a) { return a; };", "no lambdas"),
    "std": ("out[i] = std::exp(1.0f);", "no std"),
    "reserved word": ("int kernel = 3;", "reserved"),
    "type as a name": ("int half = 3;", "half"),
    "later C++": ("int two[2] = {}; for (int n = 0; int a : two) n += a;", r"before C\+\+20"),
    "matrix layout": ("simdgroup_float8x8 m; m.thread_elements()[0] = 0;", "undocumented"),
    "too much threadgroup memory": (
        "threadgroup float a[8192]; threadgroup float b[4]; a[i] = 0; b[0] = 0;",
        "32784 bytes of threadgroup memory",
    ),
}

REFUSED_HEADERS = {
    "name from MLX": ("inline int elem_to_loc(int a) { return a; }", "already defines elem_to_loc"),
    "constant from MLX": ("constant int RMS_N_READS = 2;", "already defines RMS_N_READS"),
    "plain global": ("constexpr int WIDTH = 2;", "constant address space"),
    "threadgroup variable": ("void f() {\n threadgroup float a[2]; }", "in the kernel's body"),
    "recursion": ("int f(int a) { return a ? f(a - 1) : 0; }", "no recursion"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_undefined_behaviour_is_a_fault(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)


@pytest.mark.parametrize(("body", "message"), REFUSED_BODIES.values(), ids=REFUSED_BODIES)
def test_a_body_that_metal_refuses_does_not_compile(body, message):
    with pytest.raises(CompileError, match=message):
        run(body)


@pytest.mark.parametrize(("header", "message"), REFUSED_HEADERS.values(), ids=REFUSED_HEADERS)
def test_a_header_that_metal_refuses_does_not_compile(header, message):
    with pytest.raises(CompileError, match=message):
        run("out[i] = 0;", header=f"{header}\n")


def test_a_small_input_arrives_in_the_constant_address_space():
    body = "const device float* p = x; out[i] = p[0];"
    assert run(body, mx.ones(8)).tolist() == [1] * 64
    with pytest.raises(CompileError, match="address_space"):
        run(body, mx.ones(7))


def test_memory_that_nobody_wrote_is_poison():
    for body in (f"{SHARED} out[i] = shared[i % 64];", "out[i] += 1;", "float own; out[i] = own;"):
        assert mx.isnan(run(body, groups=2)).all()


def test_a_kernel_runs_again_after_a_fault():
    body = "out[i] = simd_sum(x[i]);"
    with pytest.raises(KernelFault):
        run(body, mx.ones(63))
    assert run(body, mx.ones(64)).tolist() == [32] * 64


def test_a_threadgroup_has_at_most_1024_threads():
    assert run("out[i] = i;", threads=1024).tolist() == list(range(1024))
    with pytest.raises(ValueError, match="1 to 1024 threads"):
        run("out[i] = i;", threads=1056)


def test_a_kernel_takes_at_most_31_buffers():
    kernel = metal_kernel("wide", [f"x{i}" for i in range(31)], ["out"], "out[0] = 0;")
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_shapes": [(1,)]}
    with pytest.raises(CompileError, match="32 buffers"):
        kernel(inputs=[mx.ones(1) for _ in range(31)], output_dtypes=[mx.float32], **launch)
