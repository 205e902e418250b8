"""Whole models under `--kv-bits`."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import mlx.core as mx
import pytest

from benchmarks import metal_graph
from clover_serve.engine import startup
from clover_serve.kernels import cpu, reference
from clover_serve.model.state import int32
from tests.engine.test_metal_path import counted, on_metal
from tests.support.stack import (
    BACKENDS,
    CLOVER,
    DFLASH2,
    PACK,
    QWEN,
    assert_close,
    clover_prompt,
    generate,
    load_decoders,
    prefilled,
    qwen_sequence,
    run,
)

both_widths = pytest.mark.parametrize("bits", [8, 4])
TOKENS = random.Random(0).choices(range(300), k=40)
SAMPLED = {"temperature": 0.9, "seed": 3, "max_tokens": 32, "ignore_eos": True, "logprobs": 1}

loaded = cache(load_decoders)


def rounding(decoders, bits):
    decoders.target.kv_bits = bits
    return decoders


def assert_same(reply, plain):
    assert reply.tokens == plain.tokens
    assert [e.chosen for e in reply.logprobs] == pytest.approx([e.chosen for e in plain.logprobs], abs=1e-3)


def logits_in_pieces(target, kind, *cuts):
    state, logits = target.new_state(4096), []
    for start, end in pairwise([0, *cuts, len(TOKENS)]):
        output = run(target, state, kind, TOKENS[start:end], start)
        logits.append(output.logits)
        if kind == "prefill":
            state.commit_prefill(output, end)
        else:
            state.commit_decode(output, int32(end - start))
    return mx.concatenate(logits)


@both_widths
@pytest.mark.parametrize(
    ("model", "drafter", "decode", "widths"),
    [(CLOVER, None, "spec", (2, 4, 8, 16, 32)), (QWEN, DFLASH2, "dflash", range(1, 9))],
)
def test_every_lossless_mode_gives_one_reply_at_every_width(bits, model, drafter, decode, widths):
    decoders = rounding(loaded(model, drafter=drafter), bits)
    prompt = qwen_sequence("long")["prompt_ids"] if drafter else clover_prompt("text_river")
    common = {**SAMPLED, "temperature": 0} if drafter else SAMPLED  # this drafter guesses only greedy text
    plain = generate(decoders, prompt, decode="causal", **common)
    replies = [generate(decoders, prompt, decode=decode, draft_width=width, **common) for width in widths]
    for reply in (*replies, generate(decoders, prompt, decode="auto", **common)):
        assert_same(reply, plain)
    assert 0 < replies[-1].accepted < replies[-1].drafted


@both_widths
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_token_reads_the_same_from_a_chunk_a_verify_or_a_plain_step(bits, backend):
    target = rounding(loaded(CLOVER, backend), bits).target
    whole = logits_in_pieces(target, "prefill")
    assert_close(logits_in_pieces(target, "prefill", 1, 18), whole)
    assert_close(logits_in_pieces(target, "decode", 1, 2, 10, 11, 39), whole)


def test_the_error_is_small_and_follows_the_width():
    exact, fine, coarse = (
        logits_in_pieces(rounding(loaded(CLOVER, "cpu"), bits).target, "prefill") for bits in (None, 8, 4)
    )
    # The median, since a row whose experts were nearly tied can move far at any width.
    fine, coarse = (
        float(mx.median(mx.linalg.norm(x - exact, axis=1) / mx.linalg.norm(exact, axis=1)))
        for x in (fine, coarse)
    )
    assert 0 < 8 * fine < coarse < 0.1


@both_widths
def test_rows_can_be_cut_out_and_written_into_another_cache(bits):
    target = rounding(loaded(CLOVER, "cpu"), bits).target
    state = prefilled(target, TOKENS)
    expected = run(target, state, "decode", [5, 6], len(TOKENS)).logits
    [old], moved = state.caches, replace(state, kv=target.new_state(4096).kv)
    for start, end in ((0, 13), (13, len(TOKENS))):
        moved.kv.write(0, old.copy(start, end), start)
    moved.kv.reserve(300)
    assert mx.array_equal(run(target, moved, "decode", [5, 6], len(TOKENS)).logits, expected)


@pytest.mark.parametrize("settings", [{"decode": "spec", "draft_width": 8}, {"decode": "diffusion"}])
def test_the_metal_kernels_give_the_reply_of_the_others(settings):
    settings = {**SAMPLED, **settings, "max_tokens": 8, "block_size": 8}
    metal, other = (
        generate(rounding(decoders, 4), clover_prompt("think_bees"), **settings)
        for decoders in (on_metal(PACK), loaded(PACK))
    )
    assert_same(metal, other)


@pytest.mark.parametrize(("bits", "dtype"), [(8, "auto"), (4, "float32")])
def test_sound_kernels_pass_the_start_up_check(bits, dtype):
    decoders = rounding(load_decoders(PACK, dtype=dtype), bits)
    passed = {call.name for call in startup.check_kernels(decoders)}
    assert not decoders.target.kernels.disabled
    assert passed >= {"pack_heads", "attend", "attend_chunk"}


def test_a_kernel_that_packs_wrongly_steps_aside():
    def packs_keys_as_values(queries, fresh, bits):
        return reference.pack_heads(queries, fresh[:, ::-1], bits)

    decoders = rounding(
        load_decoders(CLOVER, replace(cpu.backend(), operations={"pack_heads": packs_keys_as_values})), 8
    )
    decoders.widths = {}
    startup.check_kernels(decoders)
    assert list(decoders.target.kernels.disabled) == ["pack_heads"]


@counted
@pytest.mark.parametrize(("bits", "token_bytes"), [(8, 10880), (4, 5760)])
def test_at_clovers_shape_packing_costs_one_launch_a_layer(bits, token_bytes, monkeypatch):
    target, plain = metal_graph.true_shape().target, metal_graph.verify_launches(5)
    monkeypatch.setattr(target, "kv_bits", bits)
    assert metal_graph.verify_launches(5) - plain == {"pack_heads": 10}
    assert sum(cache.row_bytes for cache in target.new_state(256).caches) == token_bytes
