"""DFlash and the MTP head in the engine: whatever happens to a request, they draft as they would alone and cold."""

import itertools
import shutil

import pytest

from benchmarks import metal_graph
from clover_serve.decoding.speculative import cache as drafter_cache
from clover_serve.decoding.speculative.policy import WidthPolicy
from clover_serve.engine import startup
from clover_serve.engine.memory import Footprint
from tests.engine.test_metal_path import counted, on_metal
from tests.support.engine_rig import MODELS, Rig, ask, small, text
from tests.support.stack import (
    DFLASH,
    FIRST_CYCLES,
    QWEN,
    WIDTHS,
    assert_close,
    assert_first_cycles,
    generate,
    load_decoders,
    open_checkpoint,
    qwen_sequence,
)

both = pytest.mark.parametrize("kind", ["dflash", "mtp"])
LONG = qwen_sequence("long")
PROMPT, GREEDY = tuple(LONG["prompt_ids"]), LONG["greedy_ids"]


def drafted(kind, prompt, tokens):
    return ask(prompt, tokens, temperature=0, decode=kind, draft_width=WIDTHS[kind])


def proposals(rig, request):
    """The chains that were verified, and the call."""
    call, chains = rig.send(request), []
    while not call.job.finished:
        rig.step()
        segment = call.job.segment
        if segment and segment.network is rig.decoders.target and segment.kind == "decode":
            chains.append(segment.tokens.tolist())
    return chains, call


@both
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4, "top_k": 20, "seed": 3},
        {"temperature": 0, "presence_penalty": 0.4, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
        {"temperature": 0.3, "seed": 5, "grammar": "start: /[^e]*/"},
    ],
    ids=["sampled", "penalized", "grammar"],
)
def test_one_seed_gives_the_causal_reply(kind, settings):
    decoders = small(kind)
    decoders.target.kernels.pipelined = True
    plain, *others = (
        generate(decoders, PROMPT, max_tokens=16, decode=mode, **settings)
        for mode in ("causal", kind, "auto")
    )
    assert [reply.tokens for reply in others] == [plain.tokens] * 2
    assert others[0].drafted > 0


@both
def test_streams_share_passes_and_draft_as_they_would_alone(kind):
    requests = [drafted(kind, PROMPT, 14), drafted(kind, qwen_sequence("short")["prompt_ids"], 14)]
    together = Rig(kind, pipelined=True)
    together.run(*requests, ask([7], decode=kind))
    for request, call in zip(requests, together.calls, strict=False):
        alone = Rig(kind).run(request).timings
        assert (call.timings.cycles, call.timings.draft_n_accepted) == (alone.cycles, alone.draft_n_accepted)
        assert alone.draft_n_accepted > 0


@both
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_restored_request_drafts_as_a_cold_one_whatever_token_comes_next(kind, on_disk, tmp_path):
    """The first reply ends among accepted drafts, and the second prompt does not go on with its last token."""
    rig = Rig(kind, disk=tmp_path if on_disk else None, pipelined=True)
    rig.run(drafted(kind, PROMPT, 6))
    rig.close()
    request = drafted(kind, (*PROMPT, *GREEDY[:5], 77, 78), 4)
    warm, call = proposals(Rig(kind, disk=tmp_path) if on_disk else rig, request)
    cold, _ = proposals(Rig(kind), request)
    assert call.timings.cache_n == len(PROMPT) + 5
    assert warm[:2] == cold[:2] != []


@both
def test_a_preempted_request_goes_on_with_the_same_drafts(kind):
    request, rig = drafted(kind, PROMPT, 14), Rig(kind, pipelined=True)
    call = rig.send(request)
    while len(call.tokens) < 3:
        rig.step()
    rig.scheduler._preempt(call.job)
    rig.drain()
    assert call.tokens == GREEDY[:14]
    assert call.timings.draft_n_accepted == sum(FIRST_CYCLES[kind])


@both
def test_drafting_resumes_from_a_point_that_has_no_drafter_state(kind):
    rig = Rig(kind)
    rig.run(ask(PROMPT, decode="causal"))
    assert rig.run(drafted(kind, PROMPT, 5)).timings.cache_n == len(PROMPT) - 1


@both
def test_the_cache_grows_with_the_targets_and_its_saved_state_stays_bounded(kind, monkeypatch):
    monkeypatch.setattr(drafter_cache, "SAVED_TOKENS", 40)
    rig = Rig(kind)
    call = rig.run(ask(text(250), 12, decode=kind))
    assert rig.run(ask([*text(250), *call.tokens, 5], decode=kind)).timings.cache_n == 261
    rows = {
        a.shape[3]
        for point in rig.cache.entries[0].points.values()
        for a in point.state.drafter_state.values()
        if a.ndim == 5
    }
    assert rows == {"dflash": {23, 40}, "mtp": {40}}[kind]


def test_the_plan_counts_the_caches_that_grow():
    """In float32, a token takes 2 x 2 heads x 64 numbers in the target and the head, and half that in DFlash."""
    tokens = {
        kind: Footprint.of(open_checkpoint(QWEN, drafter=MODELS[kind][1])).token for kind in ("qwen", *WIDTHS)
    }
    assert tokens == {"qwen": 1024, "dflash": 1024 + 512, "mtp": 1024 + 1024}


@both
def test_they_draft_beside_a_packed_cache_in_16_bits_and_pass_the_start_up_check(kind):
    decoders = load_decoders(QWEN, drafter=MODELS[kind][1], dtype="auto")
    decoders.target.kv_bits = 8
    assert "select_chain" in {call.name for call in startup.check_kernels(decoders)}
    assert not decoders.target.kernels.disabled
    plain, fast = (
        generate(decoders, PROMPT, max_tokens=16, temperature=0, decode=m) for m in ("causal", kind)
    )
    assert fast.tokens == plain.tokens
    assert fast.accepted > 0


@both
def test_they_decode_through_the_metal_kernels(kind):
    assert_first_cycles(on_metal(QWEN, drafter=MODELS[kind][1]), kind)


@pytest.mark.skipif(not shutil.which("g++"), reason="on a CPU, mx.compile needs g++")
def test_compiled_pipelined_cycles_give_the_heads_expected_drafts():
    decoders = load_decoders(QWEN, "reference", context=128)
    decoders.target.kernels.compiling = decoders.target.kernels.pipelined = True
    assert_first_cycles(decoders, "mtp")


@counted
@pytest.mark.parametrize(("kind", "most"), [("dflash", 85), ("mtp", 220)])
def test_at_true_shape_a_cycle_has_few_launches_one_wait_and_no_new_trace(kind, most):
    assert metal_graph.drafter_launches(kind).total() <= most
    assert metal_graph.run_cycles("auto", cycles=6, family=kind)[1] == 1
    assert metal_graph.new_after_warm_up(kind) == (0, set())


def test_auto_takes_the_best_drafter_and_the_head_is_loaded_beside_it_only_if_asked_for():
    assert load_decoders(QWEN).available == ("auto", "causal", "mtp")
    assert load_decoders(QWEN, drafter=DFLASH).available == ("auto", "causal", "dflash")
    decoders, segments = load_decoders(QWEN, drafter=DFLASH, decode="mtp"), []
    generate(decoders, PROMPT, segments, max_tokens=3)
    assert {segment.network for segment in segments} == {decoders.target, decoders.dflash}
    for kind in WIDTHS:
        assert_first_cycles(decoders, kind)


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("model", ["qwen", "dflash", "mtp"])
def test_a_skipped_drafter_catches_up_with_every_row(monkeypatch, model, pipelined):
    def last_drafter_state(**settings):
        rig = Rig(model, pipelined=pipelined)
        rig.run(ask(text(20), 90, temperature=30, **settings))
        return max(rig.cache.entries[0].points.items())[1].state.drafter_state

    rests = itertools.cycle([True] * 40 + [False] + [True] * 5 + [False])
    monkeypatch.setattr(WidthPolicy, "skips_draft", lambda _: next(rests))
    rested, steady = last_drafter_state(decode="auto"), last_drafter_state(decode="auto", draft_width=2)
    assert rested.keys() == steady.keys() != set()
    for key, rows in rested.items():
        assert_close(rows, steady[key])
