"""Replay on the `cpu` back end: the same bits as the function itself, and only for functions that it can repeat."""

import random
from unittest import mock

import mlx.core as mx
import pytest

from clover_serve.decoding.speculative.base import Drafter
from clover_serve.engine.startup.warmup import DummyDrafter, Warmup
from clover_serve.kernels import Kernels, cpu
from clover_serve.kernels.cpu import replay
from clover_serve.kernels.cpu.replay import arrays_of
from clover_serve.model.segment import run_alone
from clover_serve.model.state import int32
from tests.kernels.case import matrix, normal
from tests.kernels.test_cpu import compiler, identical  # noqa: F401 (a fixture)
from tests.support.stack import CLOVER, DFLASH2, PACK, QWEN, generate, load_decoders

WEIGHTS, NORM = matrix(0, 64, 64, dtype=mx.bfloat16), normal(1, 64)


@pytest.fixture
def kernels():
    kernels = Kernels(cpu.backend())
    kernels.replaying = True
    return kernels


def rows(seed, count=2):
    return normal(seed, count, 64, dtype=mx.bfloat16)


def same(a, b):
    return all(identical(*pair) for pair in zip(arrays_of(a), arrays_of(b), strict=True))


def runs_in(kernels, function, calls):
    """How often its Python ran. The results are compared at the end, so a later call may not overwrite one."""
    counted = mock.Mock(wraps=function)
    results = [kernels.replayed(counted)(*args) for args in calls]
    assert same(results, [function(*args) for args in calls])
    return counted.call_count


def layer(kernels, x, update):
    return kernels.add_norm(x, kernels.linear(kernels.linear(update, WEIGHTS), WEIGHTS), NORM, 1e-6)


def test_each_shape_runs_twice_and_is_then_replayed(kernels):
    calls = [(rows(seed, count), rows(seed + 9, count)) for seed in range(5) for count in (1, 3)]
    assert runs_in(kernels, lambda x, update: layer(kernels, x, update), calls) == 4


def test_arguments_that_were_one_array_or_have_gaps_are_still_told_apart(kernels):
    x, gaps = rows(0), normal(3, 2, 128, dtype=mx.bfloat16)[:, ::2]
    calls = [(x, x), (x, x), (rows(1), rows(2)), (gaps, x), (x, rows(4, 5)[2:4])]
    assert runs_in(kernels, lambda x, update: layer(kernels, x, update), calls) == 2


def test_an_argument_may_be_returned_as_it_is(kernels):
    calls = [(rows(seed), None) for seed in range(4)]
    assert runs_in(kernels, lambda x, none: [none, kernels.add_norm(x, none, NORM, 1e-6)], calls) == 2


@pytest.mark.parametrize("place", ["before", "between", "after", "disabled kernel"])
def test_a_function_that_leaves_any_work_to_mlx_is_never_replayed(kernels, place):
    def function(x):
        def at(name, array):
            return 2 * array if name == place else array

        h = kernels.linear(at("before", x), WEIGHTS)
        return at("after", kernels.linear(at("between", kernels.add_norm(h, x, NORM, 1e-6)[1]), WEIGHTS))

    if place == "disabled kernel":
        kernels.disable("add_norm", "switched off")
    assert runs_in(kernels, function, [(rows(seed),) for seed in range(5)]) == 5


def test_a_call_that_c_declines_goes_to_the_function(kernels):
    calls = [(int32(token),) for token in (1, 2, 3, -1, 4)]
    assert runs_in(kernels, lambda ids: kernels.embed(ids, WEIGHTS, mx.float32), calls) == 3


def test_intermediates_that_do_not_fit_in_the_arena_are_not_replayed(kernels, monkeypatch):
    monkeypatch.setattr(replay, "ARENA_BYTES", 300)
    assert runs_in(kernels, lambda x: layer(kernels, x, x), [(rows(seed),) for seed in range(4)]) == 4


@pytest.mark.parametrize(
    ("model", "drafter", "dtype"),
    [(QWEN, DFLASH2, "bfloat16"), (PACK, None, "bfloat16"), (CLOVER, None, "float32")],
)
def test_replayed_verifies_equal_plain_ones_alone_in_company_and_on_a_prefix(model, drafter, dtype):
    decoders, rng = load_decoders(model, drafter=drafter, dtype=dtype), random.Random(0)
    kernels, warmup = decoders.target.kernels, Warmup(decoders)
    pair = [warmup.started(length, True, Drafter(), decoders.sampler.exact) for length in (5, 300)]
    pair[1].state.kv.freeze(256, 256)
    kernels.tuned["route"] = routes = mock.Mock(wraps=kernels.tuned["route"])
    spared = 0
    for _ in range(40):
        company, width = rng.choice([pair[:1], pair[1:], pair]), rng.choice([1, 3, 3, 16])
        chains = [run_alone(DummyDrafter(width, rng.randint(1, width)).propose(seq)) for seq in company]
        results = []
        for kernels.replaying in (False, True):
            routes.reset_mock()
            outputs = decoders.target.run(
                [seq.verify(chain) for seq, chain in zip(company, chains, strict=True)]
            )
            results.append([(each.logits, each.aux_hidden, each.recurrent) for each in outputs])
        assert same(*results)
        spared += not routes.called
        for seq, chain, output in zip(company, chains, outputs, strict=True):
            seq.state.commit_decode(output, chain.live)
            seq.reply.extend([1] * chain.live.item(), [])
    assert spared >= 20


@pytest.mark.parametrize("decode", ["causal", "spec"])
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_a_replayed_reply_is_the_same_and_meets_a_bonus_on_time(decode, temperature):
    controls = {"dllm_length_penalty": 1000, "dllm_length_penalty_start": 24, "dllm_length_penalty_window": 1}
    decoders, replies = load_decoders(CLOVER, controls=controls), []
    for decoders.target.kernels.replaying in (False, True):
        settings = {"decode": decode, "temperature": temperature, "seed": 2, "presence_penalty": 1.0}
        replies.append(generate(decoders, range(5, 20), max_tokens=60, **settings).tokens)
    assert replies[0] == replies[1]
    assert len(replies[0]) == 25
