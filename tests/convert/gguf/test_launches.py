"""NVFP4's second scale and an unquantized router cost the Metal graph nothing."""

from functools import partial

import mlx.core as mx
import pytest

from benchmarks.launch_count import count_launches, hollow
from benchmarks.mlx_lm_graph import seeming_metal
from clover_serve.kernels import Kernels, metal
from tests.kernels import cases_dense, cases_moe

pytestmark = pytest.mark.skipif(
    mx.metal.is_available(), reason="the counter models Metal where there is none"
)


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_an_unquantized_router_takes_one_launch(rows):
    arguments = hollow(cases_dense.router(rows))
    with seeming_metal():
        assert count_launches(partial(Kernels(metal.backend()).router_linear, *arguments)).total() == 1


@pytest.mark.parametrize(("rows", "last"), [(5, "expert_down"), (200, "scaled_collect")])
def test_nvfp4_experts_take_as_many_launches_as_affine_ones(rows, last):
    counts = []
    for name in ("bf16-4bit", "bf16-nvfp4"):
        arguments = hollow(cases_moe.experts(name, rows))
        with seeming_metal():
            counts.append(count_launches(partial(metal.backend().operations["experts"], *arguments)))
    affine, nvfp4 = counts
    assert (nvfp4.total(), nvfp4[last]) == (affine.total(), 1)
