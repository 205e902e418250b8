"""A prefix that several requests share is held once and read once, and their replies are those that they get alone."""

from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.engine import scheduler
from clover_serve.engine.cache import manager
from clover_serve.kernels import cpu
from tests.engine.test_metal_path import on_metal
from tests.kernels import cases_attention
from tests.support.engine_rig import Rig, ask, text
from tests.support.stack import CLOVER, DFLASH2, QWEN, generate, load_decoders

SYSTEM = text(300)


@pytest.fixture(autouse=True)
def short_prefixes(monkeypatch):
    monkeypatch.setattr(manager, "LEAST_SHARED", 256)
    monkeypatch.setattr(manager, "PREFIX_MULTIPLE", 256)


def agent(seed, system=SYSTEM, length=9, tokens=6, **settings):
    prompt = system + text(length, seed)
    return ask(prompt, tokens, restore_positions=(len(system), len(prompt) - 2), **settings)


def prefixes(rig):
    return {entry.prefix for entry in rig.cache.entries}


@pytest.mark.parametrize(
    ("model", "mode", "pipelined"),
    [
        ("clover", "spec", True),
        ("clover", "diffusion", False),
        ("qwen", "auto", True),
        ("mtp", "auto", False),
    ],
)
def test_agents_share_their_system_prompt_in_every_mode(model, mode, pipelined):
    rig = Rig(model, pipelined=pipelined)
    rig.run(
        *(
            agent(seed, length=length, decode=mode, block_size=4)
            for seed, length in enumerate((9, 20, 150), 1)
        )
    )
    assert [call.timings.cache_n for call in rig.calls] == [0, 300, 300]
    assert [prefix.capacity for prefix in prefixes(rig)] == [256]
    rig.run(*(ask((*call.request.prompt, *call.tokens, 1), decode=mode, block_size=4) for call in rig.calls))
    assert all(call.timings.prompt_n <= 4 for call in rig.calls)


@pytest.mark.parametrize(
    ("backend", "bits"), [("reference", None), ("reference", 8), ("cpu", 4), ("metal", None)]
)
def test_choices_read_their_prompt_once_on_every_back_end(backend, bits):
    def model(name):
        options = {"drafter": DFLASH2, "context": 1024}
        decoders = (
            on_metal(QWEN, **options) if name == "metal" else load_decoders(QWEN, name, chunk=128, **options)
        )
        decoders.target.kv_bits = bits
        return decoders

    rig = Rig("qwen", decoders=model(backend))
    tuned = rig.decoders.target.kernels.tuned
    tuned |= {"attend_shared": mock.Mock(wraps=tuned["attend_shared"])} if tuned else {}
    calls = [rig.send(ask(SYSTEM[:260], 3, seed=seed, temperature=9, decode="causal")) for seed in range(3)]
    rig.drain()
    assert [prefix.capacity for prefix in prefixes(rig)] == [256]
    if tuned:
        assert max(len(call.args[5]) for call in tuned["attend_shared"].call_args_list) == 3
    alone = model("cpu" if backend == "metal" else backend)
    for call in calls:
        assert call.tokens == generate(alone, call.request.prompt, sampling=call.request.sampling).tokens


def test_the_cpu_kernel_gives_exactly_what_one_cache_would():
    operations, shape = cpu.backend().operations, cases_attention.TARGET
    queries, _, fresh, prefix, _, [tail], length, gates, _ = args = cases_attention.attend_shared(
        shape, (3,), (512, 70), mx.bfloat16
    )
    whole = mx.concatenate([prefix[:, :, :, :512], tail], axis=3)
    alone = operations["attend"](queries, fresh, whole, length + 512, gates, 0, True, None)
    assert mx.array_equal(operations["attend_shared"](*args), alone)


def test_six_agents_hold_little_more_than_one_but_for_their_states():
    def rows_held(agents):
        rig = Rig(decoders=load_decoders(CLOVER, context=4096))
        calls = [
            rig.send(agent(seed, text(3584), tokens=50, decode="causal")) for seed in range(1, agents + 1)
        ]
        while not all(call.tokens for call in calls):
            rig.step()
        assert len(rig.scheduler.running) == agents
        buffers = {
            kv for job in rig.scheduler.running for kv in (job.seq.state.kv, job.seq.state.kv.prefix) if kv
        }
        return sum(layer.nbytes for kv in buffers for layer in kv.layers)

    assert rows_held(6) < 1.5 * rows_held(1)


def test_prompts_with_no_marked_prefix_compute_it_once_too():
    rig = Rig()
    rig.run(*(ask(SYSTEM + text(100, seed)) for seed in (1, 2, 3)))
    assert [call.timings.cache_n for call in rig.calls] == [0, 300, 300]


@pytest.mark.parametrize(
    "evicted", [False, True], ids=["beside an idle sibling", "as the prefix's last user"]
)
def test_a_request_that_is_alone_again_gets_one_buffer(evicted):
    rig = Rig(decoders=load_decoders(CLOVER, context=1024))
    long, _ = (rig.send(agent(seed, tokens=tokens, decode="causal")) for seed, tokens in ((1, 40), (2, 2)))
    while not rig.cache.entries[1:] or rig.cache.entries[1].running:
        rig.step()
    assert long.job.entry.kv.prefix
    if evicted:
        rig.cache.shrink(0)
    rig.step(scheduler.ALONE_PASSES + 1)
    assert long.job.entry.kv.prefix is None
    rig.run(long.request)  # a newcomer shares the prefix again
    assert long.tokens == rig.calls[0].tokens
    assert evicted or [prefix.capacity for prefix in prefixes(rig)] == [256]


def test_growing_evicts_other_points_before_the_system_prompts():
    rig = Rig()
    call = rig.send(agent(1, text(100), length=80, tokens=90, decode="causal"))
    rig.step(3)
    footprint = rig.plan.footprint
    rig.budget(rig.scheduler.stats.live_bytes + 256 * footprint.token + footprint.point)
    while len(call.tokens) < 85:
        rig.step()
    assert (call.job.entry.kv.capacity, list(call.job.entry.points)) == (512, [100])
