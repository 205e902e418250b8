import json
import subprocess
import sys
from dataclasses import dataclass

import mlx.core as mx
import pytest
from mlx import nn

from benchmarks.launch_count import count_launches, hollow
from benchmarks.mlx_lm_graph import CLOVER, mlx_lm_graph_seconds, mlx_lm_launches
from tests.support.paths import ROOT, shared

pytestmark = pytest.mark.skipif(
    mx.metal.is_available(), reason="the counter models Metal on machines without it"
)

KERNEL = mx.fast.metal_kernel("scale_rows", ["x"], ["out"], "out[0] = x[0] * N;")
WEIGHT = hollow(mx.quantize(mx.zeros((64, 64))))
START = hollow(mx.zeros(1, mx.int32))


def custom(x, n=2):
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "template": [("N", n)]}
    return KERNEL(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch)[0]


# Each takes an array of shape [8, 128].
CASES = {
    "views": (lambda x: mx.split(x.reshape(8, 2, 64).swapaxes(0, 1)[None, :, 1:], 2, -1), {}),
    "reshape that fits the strides": (lambda x: x[:, :64].reshape(8, 2, 32), {}),
    "reshape that does not": (lambda x: x[:, :64].reshape(-1), {"copy for Reshape": 1}),
    "layout kept by an elementwise op": (
        lambda x: (-x.T).reshape(-1),
        {"Negative": 1, "copy for Reshape": 1},
    ),
    "kernel on whole rows": (lambda x: custom(x[2:4]), {"scale_rows": 1}),
    "kernel on columns": (lambda x: custom(x[:, :4]), {"scale_rows": 1, "copy for CustomKernel": 1}),
    "product of columns": (
        lambda x: mx.quantized_matmul(x[:, :64], *WEIGHT),
        {"QuantizedMatmul": 1, "copy for QuantizedMatmul": 1},
    ),
    "contiguous already": (lambda x: mx.contiguous(x), {}),
    "contiguous by copy": (lambda x: mx.contiguous(x.T), {"copy for Contiguous": 1}),
    "concatenate": (lambda x: mx.concatenate([x, x[:1], x[:0], x[1:]]), {"Concatenate": 3}),
    "update in place": (lambda x: mx.slice_update(x, WEIGHT[1][:1], START, (0,)), {"DynamicSliceUpdate": 2}),
    "update of an array still in use": (
        lambda x: (x, mx.slice_update(x, WEIGHT[1][:1], START, (0,))),
        {"DynamicSliceUpdate": 2, "copy for DynamicSliceUpdate": 1},
    ),
    "pad": (lambda x: mx.pad(x, 1), {"Pad": 2}),
    "scatter": (lambda x: x.at[START].add(1.0), {"Scatter": 1}),
    "scan of columns": (lambda x: mx.cumsum(x[:, :4], 1), {"Scan": 1, "copy for Scan": 1}),
    "reduce": (lambda x: x.max(1), {"Reduce": 1}),
    "twins": (lambda x: (mx.arange(4), mx.arange(4)), {"Arange": 2}),
    "norm": (lambda x: mx.fast.rms_norm(x, None, 1e-6), {"RMSNorm": 1}),
    "norm with a narrower weight": (
        lambda x, w=hollow(mx.ones(128, mx.bfloat16)): mx.fast.rms_norm(x, w, 1e-6),  # noqa: B008
        {"RMSNorm": 1, "AsType": 1},
    ),
    "rope": (
        lambda x: mx.fast.rope(x[None], 64, traditional=False, base=1e4, scale=1, offset=3),
        {"RoPE": 1},
    ),
    "dequantize": (lambda x: mx.dequantize(*WEIGHT), {"Dequantize": 1}),
}


@pytest.mark.parametrize(("fn", "expected"), CASES.values(), ids=CASES)
def test_launches_follow_the_metal_back_end(fn, expected):
    assert dict(count_launches(fn, mx.zeros((8, 128)))) == expected


@pytest.mark.parametrize(("length", "sort", "total"), [(2048, 1, 1), (4097, 6, 2), (248320, 16, 2)])
def test_long_sorts_and_sums_take_several_passes(length, sort, total):
    assert count_launches(lambda x: (mx.sort(x), x.sum()), mx.zeros(length)) == {
        "Sort": sort,
        "Reduce": total,
    }


def test_attention_is_fused_only_for_the_shapes_that_metal_fuses():
    def launches(rows, context):
        return count_launches(
            lambda q, k, v: mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask="causal"),
            mx.zeros((1, 16, rows, 256)),
            *[mx.zeros((1, 2, context, 256))] * 2,
        )

    assert launches(4, 1000) == {"ScaledDotProductAttention": 1}
    assert launches(4, 1024) == {"ScaledDotProductAttention": 2}
    assert launches(5, 1000) == launches(8, 128) == {"ScaledDotProductAttention": 2}
    assert launches(5, 127)["Matmul"] == launches(9, 1000)["Matmul"] == launches(511, 1000)["Matmul"] == 2
    assert launches(512, 1000) == {"ScaledDotProductAttention": 1}


def test_the_recurrence_is_one_launch_for_any_number_of_rows():
    heads, gates = mx.zeros((1, 9, 32, 128)), mx.zeros((1, 9, 32))
    examples = (heads, heads, heads, gates, gates, mx.zeros((1, 32, 128, 128)))
    assert count_launches(lambda *a: mx.fast.gated_delta_update(*a), *examples) == {"GatedDeltaUpdate": 1}


def test_compiling_fuses_elementwise_chains_but_not_through_a_kernel():
    def fn(x):
        return mx.exp(custom(mx.sin(x) * x)) + 1

    assert count_launches(fn, mx.zeros(8)).total() == 5
    assert count_launches(fn, mx.zeros(8), compiled=True) == {"Compiled": 2, "scale_rows": 1}


def test_a_functions_own_compiled_parts_are_fused_and_still_work_afterwards():
    part = mx.compile(lambda x: nn.silu(mx.fast.rms_norm(x, None, 0.0)))
    x = mx.ones(8)
    assert count_launches(lambda x: -part(x), x) == {"RMSNorm": 1, "Compiled": 1, "Negative": 1}
    assert part(x).tolist() == pytest.approx([0.7310586] * 8)


def test_each_template_value_is_a_source_to_compile():
    launches = count_launches(lambda x: (custom(x, 2), custom(x, 2), custom(x, 3)), mx.zeros(8))
    assert launches == {"scale_rows": 3}
    assert len(launches.sources) == 2


def test_hollow_weights_take_no_memory_and_no_launches():
    @dataclass(frozen=True)
    class Layer:
        weights: list[mx.array]

    mx.reset_peak_memory()
    before = mx.get_active_memory()
    layer = hollow(Layer([mx.random.normal((16384, 16384)) for _ in range(2)]))
    launches = count_launches(lambda x: [x @ w for w in layer.weights], mx.zeros((1, 16384)))
    assert launches == {"Matmul": 2}
    assert mx.get_peak_memory() - before < 2**20


def test_mlx_lm_is_counted_with_its_metal_kernel_and_compiled_parts():
    launches = mlx_lm_launches(1)
    recurrent, attending = 30, 10
    layers = recurrent + attending
    assert sum(count for name, count in launches.items() if name.startswith("gated_delta")) == recurrent
    assert launches["ScaledDotProductAttention"] == attending
    assert launches["GatherQMM"] == 3 * layers
    assert launches["QuantizedMatmul"] == 5 * recurrent + 4 * attending + 5 * layers + 1
    assert launches["Compiled"] == 3 * recurrent + 2 * layers


def test_timing_mlx_lm_leaves_its_step_as_it_was():
    before = mlx_lm_launches(4)
    mlx_lm_graph_seconds(4, repeats=2)
    assert mlx_lm_launches(4) == before


def test_the_baseline_has_clovers_shape():
    real = json.loads(shared("real/clover/config.json").read_text())
    assert {key: real[key] for key in CLOVER} == CLOVER | {"model_type": "clover_moe"}


def test_a_script_that_ends_right_after_tracing_exits_cleanly():
    script = (
        "import mlx.core as mx; from benchmarks.launch_count import with_metal_kernels;"
        "part = mx.compile(lambda x: x * x + x); with_metal_kernels(lambda: part(mx.ones(3)))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
