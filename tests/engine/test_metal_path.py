"""What a Mac runs: the Metal kernels under whole decodes, and the real graph's budgets at true shape."""

import shutil

import mlx.core as mx
import pytest

from benchmarks import metal_graph
from clover_serve.decoding.sequence import Sequence
from clover_serve.decoding.speculative.policy import COPY_WIDTHS
from clover_serve.kernels import metal, reference
from tests.support.emulator import kernel_factory
from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    DFLASH2,
    PACK,
    QWEN,
    clover_prompt,
    expected,
    generate,
    load_decoders,
    qwen_sequence,
)

PACK_CASES = expected(CLOVER_MINI / "expected-pack.json")
counted = pytest.mark.skipif(
    mx.metal.is_available(), reason="the counter models Metal on machines without it"
)


def on_metal(model, **options):
    """No operation may fall back, but for plain products and logsumexp, which are MLX's own on Metal too."""
    decoders = load_decoders(model, metal.backend(kernel_factory()), **options)
    kernels = decoders.target.kernels
    kernels.pipelined = True
    assert set(reference.__all__) - kernels.tuned.keys() == {"linear", "precise_linear", "logsumexp"}
    for name, tuned in kernels.tuned.items():
        kernels.tuned[name] = lambda *args, name=name, tuned=tuned: served(name, tuned(*args))
    return decoders


def served(name, result):
    assert result is not None, f"{name} declined"
    return result


def test_clover_decodes_through_the_metal_kernels():
    spec = next(case for case in PACK_CASES["self_speculative"] if case["rule"] == "threshold")
    diffusion = min(PACK_CASES["diffusion"], key=lambda case: case["passes_per_block"][0])
    for case, settings in [
        (PACK_CASES["greedy"][0], {"decode": "auto"}),
        (spec, {"decode": "spec", "accept": "threshold", "draft_width": spec["width"]}),
        (
            diffusion,
            {
                "decode": "diffusion",
                "block_size": diffusion["block_size"],
                "threshold": diffusion["threshold"],
            },
        ),
    ]:
        decay = case.get("history_decay", False)
        decoders = on_metal(PACK, controls=PACK_CASES["controls"][case["controls"]], history_decay=decay)
        reply = generate(decoders, PACK_CASES["prompts"][case["prompt"]]["ids"], max_tokens=16, **settings)
        assert reply.tokens == case["tokens"][:16]


def test_dflash_decodes_through_the_metal_kernels():
    case, decoders = qwen_sequence("long"), on_metal(QWEN, drafter=DFLASH2)
    reply = generate(
        decoders, case["prompt_ids"], decode="dflash", draft_width=8, temperature=0, max_tokens=24
    )
    assert reply.tokens == case["greedy_ids"][:24]
    assert (reply.cycles, reply.accepted) == (5, 0 + 0 + 6 + 7 + 5)


def test_sampling_through_the_metal_kernels_gives_the_reply_of_the_others():
    settings = {
        "temperature": 1.2,
        "top_p": 0.9,
        "seed": 4,
        "max_tokens": 10,
        "decode": "spec",
        "draft_width": 8,
    }
    replies = [
        generate(m, clover_prompt("think_bees"), **settings) for m in (on_metal(PACK), load_decoders(PACK))
    ]
    assert replies[0].tokens == replies[1].tokens


@pytest.mark.skipif(not shutil.which("g++"), reason="on a CPU, mx.compile needs g++")
def test_compiled_pipelined_cycles_give_the_expected_reply():
    case, decoders = qwen_sequence("long"), load_decoders(QWEN, "reference", drafter=DFLASH2, context=128)
    kernels = decoders.target.kernels
    kernels.compiling = kernels.pipelined = True
    reply = generate(
        decoders, case["prompt_ids"], decode="dflash", draft_width=8, temperature=0, max_tokens=24
    )
    assert reply.tokens == case["greedy_ids"][:24]
    assert (reply.cycles, reply.accepted, kernels.traces) == (5, 18, 6)


@counted
@pytest.mark.parametrize("rows", [*range(1, 9), *COPY_WIDTHS])
def test_a_verify_takes_at_most_450_launches(rows):
    launches = metal_graph.verify_launches(rows, chosen=rows not in COPY_WIDTHS)
    assert launches["delta_step"] == 30
    assert launches.total() <= 450


@counted
def test_a_drafter_pass_takes_at_most_85_launches():
    launches = metal_graph.drafter_launches()
    assert launches["select_chain"] == launches["split_context"] == 1
    assert launches.total() <= 85


@counted
@pytest.mark.parametrize("rows", [2, 8, 32])
def test_a_preview_takes_at_most_600_launches(rows):
    launches = metal_graph.preview_launches(rows)
    assert launches["delta_preview"] == 30
    assert launches.total() <= 600


@counted
@pytest.mark.parametrize("mode", ["causal", "auto", "dflash", "spec"])
def test_a_cycle_waits_for_the_device_once(mode):
    _, syncs = metal_graph.run_cycles(mode, cycles=12)
    assert syncs == 1


@counted
@pytest.mark.parametrize("mode", ["auto", "dflash"])
def test_an_adaptive_verify_is_built_before_the_last_cycle_is_read(mode, monkeypatch):
    unread, verify = [], Sequence.verify
    monkeypatch.setattr(
        Sequence, "verify", lambda seq, chain: unread.append(seq.reply.max_unread) or verify(seq, chain)
    )
    metal_graph.run_cycles(mode, cycles=6)
    assert len(unread) == 7
    assert min(unread[1:]) > 1


@counted
def test_an_auto_cycle_takes_at_most_230_python_calls():
    """Tests do not time, so this stands for the host's time."""
    assert 0 < metal_graph.cycle_python_calls("auto", 8) <= 230


@counted
def test_a_verify_with_fused_attention_takes_at_most_400_python_calls_and_one_wait():
    assert 0 < metal_graph.python_calls(6, 1, fused=True) <= 400
    with metal_graph.fused_attention(metal_graph.true_shape()):
        assert metal_graph.run_cycles("auto", cycles=4)[1] == 1


@counted
@pytest.mark.parametrize(("context", "streams"), [(1024, 4), (32768, 1)])
def test_the_device_has_a_draft_to_work_on_while_the_host_wakes(context, streams):
    events = metal_graph.timeline(context, streams, cycles=3)
    instant = [event._replace(host=0.0) for event in events]
    assert {event.work for event in events} >= {"draft", "verify", "acceptance", "wait"}
    assert (
        metal_graph.idle_ms(instant)
        == 0
        < metal_graph.idle_ms([event._replace(host=0.1) for event in events])
    )


@counted
def test_the_first_start_has_no_more_to_compile_than_is_known():
    traces, variants = metal_graph.first_start()
    assert 0 < traces <= 201
    assert 0 < variants <= 59


@counted
def test_nothing_is_traced_or_compiled_after_warm_up():
    traces, variants = metal_graph.new_after_warm_up()
    assert (traces, variants) == (0, set())
