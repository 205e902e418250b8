"""One seed gives one reply, whatever drafted it."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.paths import CLOVER_MINI
from tests.support.stack import (
    CLOVER,
    DFLASH2,
    QWEN,
    clover_prompt,
    expected,
    generate,
    load_decoders,
    qwen_sequence,
)

CASES = expected(CLOVER_MINI / "expected.json")

sampling = st.fixed_dictionaries(
    {
        "seed": st.integers(-(2**70), 2**70),
        "temperature": st.sampled_from([0, 0.3, 0.8, 1.5]),
        "top_k": st.sampled_from([0, 3, 20]),
        "top_p": st.sampled_from([1, 0.9, 0.4]),
        "min_p": st.sampled_from([0, 0.1]),
        "top_n_sigma": st.sampled_from([None, None, 1.5]),
        "repeat_last_n": st.sampled_from([None, None, 3, 40]),
        "max_tokens": st.integers(1, 60),
    }
)


@cache
def clover():
    """Strong penalties and short ramps, so that a control applied to the wrong row shows."""
    return load_decoders(CLOVER, controls=CASES["controls"]["stress"])


@cache
def qwen():
    return load_decoders(QWEN, drafter=DFLASH2)


def assert_same_reply(decoders, prompt, common, pipelined, **drafted):
    decoders.target.kernels.pipelined = False
    plain = generate(decoders, prompt, decode="causal", logprobs=2, **common)
    decoders.target.kernels.pipelined = pipelined
    reply = generate(decoders, prompt, logprobs=2, **common, **drafted)
    assert (reply.tokens, reply.finish) == (plain.tokens, plain.finish)
    assert [each.chosen for each in reply.logprobs] == pytest.approx(
        [e.chosen for e in plain.logprobs], abs=1e-3
    )
    assert reply.accepted <= reply.drafted
    assert len(reply.tokens) - 1 - reply.accepted in (reply.cycles, reply.cycles - 1)


@settings(max_examples=25)
@given(
    st.sampled_from(sorted(CASES["prompts"])),
    sampling,
    st.booleans(),
    st.sampled_from(["spec", "auto", "causal"]),
    st.sampled_from([None, None, 2, 8, 32]),
)
def test_self_speculation_gives_the_causal_reply(name, common, pipelined, decode, width):
    assert_same_reply(clover(), clover_prompt(name), common, pipelined, decode=decode, draft_width=width)


@settings(max_examples=25)
@given(
    st.sampled_from(["short", "long"]),
    sampling,
    st.sampled_from([0, 0.9]),
    st.booleans(),
    st.sampled_from(["dflash", "auto"]),
    st.sampled_from([None, None, 1, 3, 8]),
)
def test_dflash_gives_the_causal_reply(name, common, presence, pipelined, decode, width):
    common = {**common, "presence_penalty": presence, "frequency_penalty": presence / 3}
    prompt = qwen_sequence(name)["prompt_ids"]
    assert_same_reply(qwen(), prompt, common, pipelined, decode=decode, draft_width=width)


def test_sampled_drafts_are_accepted_and_seeds_differ():
    prompt, common = clover_prompt("text_river"), {"temperature": 1.0, "max_tokens": 30, "draft_width": 8}
    replies = [generate(clover(), prompt, decode="spec", seed=seed, **common) for seed in range(4)]
    assert len({tuple(reply.tokens) for reply in replies}) > 1
    assert sum(reply.accepted for reply in replies) > sum(reply.cycles for reply in replies) / 2


@pytest.mark.parametrize("decode", ["causal", "diffusion"])
def test_a_narrow_filter_makes_sampling_greedy(decode):
    prompt, common = clover_prompt("text_river"), {"decode": decode, "max_tokens": 12, "seed": 1}
    hot, narrow, greedy = (
        generate(clover(), prompt, **common, **own).tokens
        for own in ({"temperature": 5}, {"temperature": 5, "top_n_sigma": 1e-6}, {"temperature": 0})
    )
    assert hot != narrow == greedy


def test_sampled_diffusion_follows_its_seed():
    prompt, common = clover_prompt("text_river"), {"temperature": 1.0, "max_tokens": 16, "block_size": 8}
    first, again, other = (
        generate(clover(), prompt, decode="diffusion", seed=s, **common) for s in (1, 1, 2)
    )
    assert first.tokens == again.tokens != other.tokens


def test_rejected_drafts_cost_no_second_pass():
    segments, decoders = [], qwen()
    decoders.target.kernels.pipelined = False
    prompt = qwen_sequence("short")["prompt_ids"]
    reply = generate(decoders, prompt, segments, decode="dflash", draft_width=8, temperature=0, max_tokens=48)
    assert reply.accepted < reply.drafted
    assert sum(segment.network is decoders.target for segment in segments) == 1 + reply.cycles


@pytest.mark.parametrize("pipelined", [False, True])
def test_the_drafters_window_slides_without_changing_its_drafts(pipelined):
    """Past the window's buffer, the drafts equal those of a sequence that starts there."""
    decoders, segments = qwen(), []
    decoders.target.kernels.pipelined = pipelined
    common = {"decode": "dflash", "draft_width": 8, "temperature": 0, "ignore_eos": True}
    prompt = qwen_sequence("long")["prompt_ids"]
    reply = generate(decoders, prompt, segments, max_tokens=520, **common)
    history, verified = prompt + reply.tokens, [s.tokens.tolist() for s in segments if s.kind == "decode"]
    position, checked = len(prompt), 0
    for rows in verified[:-2]:
        if position > 500 and checked < 16:
            fresh = []
            generate(decoders, history[:position], fresh, max_tokens=2, **common)
            assert next(s.tokens.tolist() for s in fresh if s.kind == "decode") == rows
            checked += 1
        position += next((i for i, token in enumerate(rows) if token != history[position + i]), len(rows))
    assert checked == 16


def test_thinking_off_disables_the_push_towards_its_end():
    decoders, prompt = clover(), clover_prompt("text_river")
    assert 511 in generate(decoders, prompt, max_tokens=28).tokens
    assert 511 not in generate(decoders, prompt, max_tokens=28, thinking_off=True).tokens
