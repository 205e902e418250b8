"""A reply is the same cold, cached, repeated and in company; and the cache keeps what agents come back for."""

import logging
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.engine.cache import positions
from clover_serve.kernels.cpu.recycling import RECYCLERS
from tests.support.engine_rig import CONTEXT, Rig, ask, text
from tests.support.stack import exact_sizes, qwen_sequence, resampled

SYSTEM = text(300)


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(
    ("model", "mode"), [("clover", "causal"), ("clover", "spec"), ("clover", "diffusion"), ("qwen", "auto")]
)
def test_a_repeat_and_a_follow_up_are_cached_and_unchanged(model, mode, pipelined):
    rig, first = Rig(model, pipelined=pipelined), ask(text(50), 10, decode=mode, block_size=4)
    reply = rig.run(first).tokens
    assert (rig.calls[0].timings.cache_n, rig.run(first).timings.cache_n) == (0, 49)
    timings = rig.run(ask((*first.prompt, *reply, 1, 2, 3), decode=mode, block_size=4)).timings
    assert (timings.cache_n, timings.prompt_n) == ((58, 5) if mode == "diffusion" else (59, 4))


@pytest.mark.parametrize("pipelined", [False, True])
def test_the_saved_state_ends_where_the_reply_does_even_inside_an_accepted_block(pipelined):
    rig, case = Rig("qwen", pipelined=pipelined), qwen_sequence("long")
    settings = {"temperature": 0, "decode": "dflash", "draft_width": 8}
    call = rig.run(ask(case["prompt_ids"], 7, **settings))
    assert call.events[-1].drafted[-1]
    follow_up = rig.run(ask((*case["prompt_ids"], *call.tokens, 9), **settings))
    assert follow_up.timings.cache_n == len(case["prompt_ids"]) + 6


@pytest.mark.parametrize("earlier", ["dflash", "causal"])
def test_the_drafter_drafts_as_well_from_a_restored_point_as_cold(earlier):
    prompt = qwen_sequence("long")["prompt_ids"]
    request = ask(
        prompt, 40, temperature=0, decode="dflash", draft_width=8, restore_positions=(len(prompt) - 2,)
    )
    cold, rig = Rig("qwen").run(request).timings, Rig("qwen")
    rig.run(resampled(request, decode=earlier))
    warm = rig.run(request).timings
    assert warm.cache_n == len(prompt) - 2
    assert (warm.cycles, warm.draft_n_accepted) == (cold.cycles, cold.draft_n_accepted)


def test_restore_positions_cost_no_pass_and_each_is_a_place_to_resume():
    rig, prompt = Rig(), text(100)
    call = rig.send(ask(prompt, restore_positions=(30, 70, 98)))
    rig.step()
    assert len(call.tokens) == 1
    rig.drain()
    for position in (98, 70, 30):
        assert rig.run(ask(prompt[: position + 1] + text(9, position))).timings.cache_n == position


def test_a_system_prompt_whose_end_changes_resumes_from_some_way_before_it(monkeypatch):
    monkeypatch.setattr(positions, "BEFORE_SYSTEM_END", 50)
    rig = Rig()
    rig.run(ask(SYSTEM + text(20, 1), restore_positions=(300,)))
    assert rig.run(ask(SYSTEM[:280] + text(40, 2), restore_positions=(300,))).timings.cache_n == 250


def test_a_miss_is_logged_where_it_began_and_is_not_repeated(caplog):
    rig = Rig()
    rig.run(ask(SYSTEM))
    with caplog.at_level(logging.INFO):
        assert rig.run(ask(SYSTEM[:200] + text(100, 1))).timings.cache_n == 0
    assert "at token 200 of 300" in caplog.text
    assert rig.run(ask(SYSTEM[:200] + text(100, 2))).timings.cache_n == 200


def test_choices_of_one_prompt_share_its_prefill():
    rig = Rig()
    rig.run(*(ask(SYSTEM, seed=seed, temperature=30) for seed in range(4)))
    assert [call.timings.prompt_n for call in rig.calls] == [300, 1, 1, 1]
    assert len({tuple(call.tokens) for call in rig.calls}) > 1


def test_side_requests_do_not_evict_the_main_conversation():
    rig = Rig(sequences=1.5)
    reply = rig.run(ask(text(700), restore_positions=(698,))).tokens
    for seed in range(1, 12):
        rig.run(ask(text(30, seed), 2))
    assert rig.run(ask(text(30, 1), 2)).timings.cache_n == 0  # there was eviction
    assert rig.run(ask((*text(700), *reply, 1, 2))).timings.cache_n == 705


def test_a_follow_up_writes_on_in_its_conversations_buffer():
    rig = Rig(sequences=1)
    reply = rig.run(ask(text(900))).tokens
    address = np.asarray(rig.cache.entries[0].kv.layers[0].array).ctypes.data
    assert rig.run(ask((*text(900), *reply, 1, 2))).timings.cache_n == 905
    assert [np.asarray(entry.kv.layers[0].array).ctypes.data for entry in rig.cache.entries] == [address]


@pytest.mark.parametrize("points_to_spare", [3, 4])
def test_a_conversation_that_fills_the_budget_keeps_its_system_prompt_and_the_point_that_it_resumed_from(
    points_to_spare,
):
    footprint = Rig().plan.footprint
    rig = Rig(sequences=1 + points_to_spare * footprint.point / footprint.alone(CONTEXT))
    history = (*text(700), *rig.run(ask(text(700), restore_positions=(100, 698))).tokens)
    taken_back = rig.send(ask(history + text(300, 1), restore_positions=(100, 1004)))
    rig.step()
    taken_back.job.cancel()
    assert rig.run(ask(history + text(200, 2), restore_positions=(100, 904))).timings.cache_n == 705
    assert rig.run(ask(text(100) + text(30, 3), restore_positions=(100,))).timings.cache_n == 100


def test_a_conversation_that_has_to_go_leaves_its_system_prompt():
    rig = Rig()
    rig.run(ask(SYSTEM + text(400, 1), restore_positions=(300, 698)))
    assert rig.cache.shrink(512 * rig.plan.footprint.token + rig.plan.footprint.point)
    assert rig.run(ask(SYSTEM + text(30, 2))).timings.cache_n == 300


def test_a_cancelled_prefill_stops_within_a_chunk_and_its_work_is_kept():
    rig, request = Rig(), ask(text(600))
    call = rig.send(request)
    rig.step(2)
    call.job.cancel()
    rig.step()
    assert (rig.scheduler.running, call.events) == ([], [])
    assert rig.run(request).timings.cache_n == 256


@exact_sizes
def test_the_accounts_match_what_mlx_holds(request):
    # MLX would otherwise hand out larger buffers that earlier tests had freed.
    request.addfinalizer(partial(mx.set_cache_limit, mx.set_cache_limit(0)))
    mx.clear_cache()
    rig = Rig("qwen")
    rig.run(ask(SYSTEM), ask(SYSTEM[:150] + text(9, 1)), ask(text(400, 3), restore_positions=(100, 200)))

    def held():
        """Without the buffers that the cpu kernels keep for reuse, as MLX does its own."""
        mx.synchronize()
        for recycler in RECYCLERS.values():
            recycler._dropped.clear()
        return mx.get_active_memory()

    before, counted = held(), rig.cache.nbytes
    rig.cache.clear()
    assert before - held() == pytest.approx(counted, rel=0.05)
