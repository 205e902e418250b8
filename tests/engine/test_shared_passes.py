"""Several streams on the path that a Mac runs: the same replies as alone, within the real graph's budgets."""

import shutil
from unittest import mock

import pytest

from benchmarks import metal_graph
from clover_serve.engine.memory import plan_memory
from clover_serve.engine.startup import new_scheduler
from clover_serve.kernels import reference
from clover_serve.kernels.backend import Backend
from clover_serve.kernels.operands import MAX_STREAMS
from clover_serve.model.batch import SegmentInputs, live_ends, stream_groups
from clover_serve.model.state import int32
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from tests.engine.test_metal_path import counted, on_metal
from tests.support.engine_rig import Call, ask, solo, text
from tests.support.stack import DFLASH2, QWEN, load_decoders

BATCHED = ("attend_batch", "delta_batch")


def assert_replies_equal_those_alone(decoders, requests):
    checkpoint = Checkpoint(decoders.target, decoders.dflash, JsonFields({}, ""), {})
    scheduler = new_scheduler(decoders, plan_memory(checkpoint, 10**11, decoders.context, False))
    calls = [Call(decoders, request) for request in requests]
    for call in calls:
        scheduler.add(call.job)
    while scheduler.queued or scheduler.running:
        scheduler.step()
    assert [call.tokens for call in calls] == [solo("qwen", request) for request in requests]


def test_replies_in_company_through_the_metal_kernels_equal_replies_alone():
    """Six streams make two groups, and then one as they leave."""
    decoders = on_metal(QWEN, drafter=DFLASH2, context=1024)
    tuned = decoders.target.kernels.tuned
    tuned.update({name: mock.Mock(wraps=tuned[name]) for name in BATCHED})
    plain = [ask(text(length, length), 2, decode="causal") for length in (3, 4, 6)]
    drafted = [ask(text(5 + width), 4, draft_width=width) for width in (2, 3)]
    assert_replies_equal_those_alone(decoders, [*plain, *drafted, ask(text(9, 9), 4)])
    assert all(tuned[name].called for name in BATCHED)


def test_streams_that_draw_together_keep_their_own_seeds_and_settings():
    decoders = on_metal(QWEN, drafter=DFLASH2, context=1024)
    tuned = decoders.target.kernels.tuned
    tuned["draw_batch"] = draws = mock.Mock(wraps=tuned["draw_batch"])
    settings = [
        {"temperature": 1.3, "seed": 1, "draft_width": 3},
        {"temperature": 0.8, "seed": 2, "top_k": 3, "decode": "causal"},
        {"temperature": 0, "presence_penalty": 1.0, "draft_width": 2},
    ]
    assert_replies_equal_those_alone(decoders, [ask(text(4, i), 4, **own) for i, own in enumerate(settings)])
    assert 3 in {len(call.args[0]) for call in draws.call_args_list}


@pytest.mark.skipif(not shutil.which("g++"), reason="on a CPU, mx.compile needs g++")
def test_compiled_shared_passes_give_the_replies_made_alone():
    decoders = load_decoders(QWEN, "reference", drafter=DFLASH2, context=128)
    target = decoders.target
    target.kernels.compiling = target.kernels.pipelined = True
    compiled = target.kernels.compiled  # the pieces alone: g++ takes seconds for each of the others
    target.kernels.compiled = lambda each: compiled(each) if each in target.pieces.values() else each
    requests = [ask(text(length), 8, draft_width=3) for length in (5, 9)]
    assert_replies_equal_those_alone(decoders, requests)
    assert target.kernels.traces == len(target.layers)


@pytest.mark.parametrize(("name", "batched"), [("attend", "attend_batch"), ("delta_step", "delta_batch")])
def test_a_kernel_that_is_switched_off_does_not_serve_in_company_either(name, batched):
    operations = {each: mock.Mock(wraps=getattr(reference, each)) for each in (name, *BATCHED)}
    operations = {each: getattr(reference, each) for each in reference.__all__} | operations
    decoders = load_decoders(QWEN, Backend("watched", operations), context=128)
    decoders.target.kernels.disable(name, "switched off")
    assert_replies_equal_those_alone(decoders, [ask(text(length), 3, decode="causal") for length in (3, 4)])
    assert [each for each in BATCHED if not operations[each].called] == [batched]


def segment(kind, rows, live=None):
    blank = SegmentInputs(*[None] * len(SegmentInputs._fields))
    counts = dict.fromkeys(("length", "position", "kept"), int32(0))
    return blank._replace(kind=kind, tokens=int32(*range(rows)), live=live and int32(live), **counts)


def test_neighbouring_verifies_share_launches_and_other_segments_have_their_own():
    segments = [*[segment("decode", 2)] * 7, segment("block", 4), segment("block", 4), segment("decode", 1)]
    assert [(group.rows.start, group.offsets) for group in stream_groups(segments, MAX_STREAMS)] == [
        (0, (0, 2, 4, 6)),
        (6, (0, 2, 4, 6, 8)),
        (14, (0, 4)),
        (18, (0, 4)),
        (22, (0, 1)),
    ]


def test_a_stream_with_images_keeps_its_own_position_in_a_group():
    plain, behind = segment("decode", 2), segment("decode", 1)._replace(length=int32(90), position=int32(40))
    [group] = stream_groups([plain, behind], MAX_STREAMS)
    assert (group.lengths.tolist(), group.positions.tolist()) == ([0, 90], [0, 40])


def test_each_row_is_told_where_the_live_rows_of_its_segment_end():
    segments = [segment("decode", 3, live=1), segment("prefill", 2), segment("decode", 3, live=2)]
    assert live_ends(segments).tolist() == [1, 1, 1, 5, 5, 7, 7, 7]


@counted
@pytest.mark.parametrize(("streams", "most"), [(4, 700), (16, 1600)])
def test_a_shared_verify_stays_within_its_launches(streams, most):
    launches = metal_graph.verify_launches(3, streams, chosen=False)
    assert launches["route"] == 40
    assert launches["draw"] == -(-streams // MAX_STREAMS)
    assert launches.total() <= most


@counted
def test_a_pass_of_four_streams_is_built_in_a_thousand_python_calls():
    assert 0 < metal_graph.python_calls(3, 4) <= 1000


@counted
def test_a_shared_cycle_waits_for_the_device_once():
    assert metal_graph.run_shared_cycles(4, cycles=4)[1] == 1


def test_a_large_mac_prefills_in_full_chunks():
    assert [metal_graph.prefill_chunks(length) for length in (16286, 32768, 131072)] == [4, 8, 32]
