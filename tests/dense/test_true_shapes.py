"""The dense models' true shapes on Metal: their kernels' results, and their budgets of launches."""

import mlx.core as mx
import pytest

from benchmarks import dense_emulated, metal_graph

counted = pytest.mark.skipif(
    mx.metal.is_available(), reason="the counter models Metal on machines without it"
)

BUDGETS = {"qwen3.8-27b": {1: 550, 8: 615, 16: 740}, "qwen3.5-9b": {1: 295, 8: 330, 16: 360}}


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "qwen3.8-27b"])
def test_a_layer_of_each_kind_agrees_with_reference(name):
    """These have the fewest and the most heads to a key head. The MLP is narrowed, as it takes most of the time."""
    passed, faults = dense_emulated.compare(name, verifies=(16, 3), intermediate_size=256)
    assert faults == []
    assert passed.keys() >= {"delta_chunk", "delta_step", "attend_chunk", "attend", "gated_linear"}


@counted
@pytest.mark.parametrize("name", BUDGETS)
@pytest.mark.parametrize("rows", [1, 8, 16])
def test_a_verify_keeps_to_its_budget_of_launches(name, rows):
    launches = metal_graph.verify_launches(rows, family=name)
    layers = len(metal_graph.true_shape(name).target.layers)
    assert launches["linear" if rows == 1 else "swiglu"] == layers
    assert launches.total() <= BUDGETS[name][rows]


@counted
@pytest.mark.parametrize("name", BUDGETS)
def test_a_draft_of_16_rows_takes_at_most_100_launches(name):
    assert 0 < metal_graph.drafter_launches(name, 16).total() <= 100


@counted
def test_a_cycle_waits_for_the_device_once_and_meets_nothing_new_after_warm_up():
    assert metal_graph.run_cycles("auto", 4, "qwen3.8-27b")[1] == 1
    assert metal_graph.new_after_warm_up("qwen3.8-27b") == (0, set())
