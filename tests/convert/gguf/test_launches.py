"""NVFP4's second scale costs the Metal graph nothing."""

from functools import partial

import mlx.core as mx
import pytest

from benchmarks.launch_count import count_launches, hollow
from benchmarks.mlx_lm_graph import seeming_metal
from clover_serve.kernels import metal
from tests.kernels import cases_moe


@pytest.mark.skipif(mx.metal.is_available(), reason="the counter models Metal on machines without it")
@pytest.mark.parametrize(("rows", "last"), [(5, "expert_down"), (200, "scaled_collect")])
def test_nvfp4_experts_take_as_many_launches_as_affine_ones(rows, last):
    counts = []
    for name in ("bf16-4bit", "bf16-nvfp4"):
        arguments = hollow(cases_moe.experts(name, rows))
        with seeming_metal():
            counts.append(count_launches(partial(metal.backend().operations["experts"], *arguments)))
    affine, nvfp4 = counts
    assert (nvfp4.total(), nvfp4[last]) == (affine.total(), 1)
