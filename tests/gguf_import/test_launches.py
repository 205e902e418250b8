"""NVFP4's second scale costs the Metal graph nothing."""

from functools import partial

import mlx.core as mx
import pytest

from benchmarks.launch_count import count_launches, hollow
from benchmarks.mlx_lm_graph import seeming_metal
from clover_serve.kernels import metal
from tests.kernels import cases_moe


@pytest.mark.skipif(mx.metal.is_available(), reason="the counter models Metal on machines without it")
@pytest.mark.parametrize(("rows", "launches"), [(5, 2), (200, 6)])
def test_nvfp4_experts_take_as_many_launches_as_affine_ones(rows, launches):
    for name in ("bf16-4bit", "bf16-nvfp4"):
        arguments = hollow(cases_moe.experts(name, rows))
        with seeming_metal():
            counted = count_launches(partial(metal.backend().operations["experts"], *arguments))
        assert counted.total() == launches, counted
