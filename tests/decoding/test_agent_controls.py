"""The `agent` controls, against a plain decoder that states them one token at a time."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.core import ReplyTags, ThinkingBudget
from clover_serve.decoding.causal import decode_causal
from clover_serve.decoding.sampling.phases import PhaseTracker, ends_in_loop
from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.model.state import int32
from tests.support.stack import (
    CLOVER,
    QWEN,
    clover_prompt,
    drive,
    generate,
    load_modes,
    make_request,
    prefilled,
    run,
)

THINK_END, MASK, STOPS = 511, 300, [503, 505]
DEFAULT = {"presence_penalty": 1.9, "frequency_penalty": 0.5, "repetition_penalty": 1.6}
NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
ENDING = {"dllm_length_penalty": 25.0, "dllm_length_penalty_start": 6, "dllm_length_penalty_window": 24}
PROMPT = clover_prompt("text_river")
TAGS = ReplyTags(True, THINK_END, 506, 507)


@cache
def clover(ending=True):
    return load_modes(CLOVER, controls=DEFAULT | (ENDING if ending else {}), context=65536)


def penalized(logits, tokens, presence_penalty, frequency_penalty, repetition_penalty):
    counts = np.bincount(tokens, minlength=logits.size)
    lowered = logits - presence_penalty - frequency_penalty * counts
    scaled = np.where(lowered < 0, lowered * repetition_penalty, lowered / repetition_penalty)
    return np.where(counts > 0, scaled, logits)


def by_the_book(tags, own, length):
    """A greedy reply, with no compiled rule, no drafts and no phases but these two variables."""
    target = clover().target
    state, history, reply = prefilled(target, PROMPT[:-1]), list(PROMPT), []
    answer_start, in_call = None if tags.thinking else 0, False
    while len(reply) < length and not set(reply) & set(STOPS):
        output = run(target, state, "chunk", history[-1:], len(history) - 1)
        state.commit_chunk(output, len(history))
        logits = np.array(output.logits[0].astype(mx.float32))
        default = NEUTRAL if in_call else DEFAULT | {name: NEUTRAL[name] for name in own}
        if answer_start and answer_start > 1 and own.keys() != DEFAULT.keys():
            logits = penalized(logits, reply, **NEUTRAL | own)
            logits = penalized(logits, reply[answer_start - 1 :], **default)
        else:
            logits = penalized(logits, reply, **default | own)
        if answer_start is not None and not in_call:
            logits[STOPS] += 25 * np.clip((len(reply) - answer_start + 1 - 6) / 24, 0, 1)
        logits[MASK] = -np.inf
        token = int(logits.argmax())
        reply.append(token)
        history.append(token)
        if answer_start is None and token == tags.think_end:
            answer_start, in_call = len(reply), False
        elif token == (tags.call_end if in_call else tags.call_start):
            in_call = not in_call
    return reply


class Knowing(Drafter):
    """Drafts a given reply, so that every chain would run past every tag."""

    def __init__(self, reply, rows):
        self.reply, self.rows = reply, rows

    def propose(self, seq):
        yield from ()
        known = mx.array([*self.reply, *[0] * 64])
        at = seq.state.length - len(PROMPT)  # on the device: a pipelined host is a cycle behind
        return Chain(known[at + mx.arange(self.rows)], int32(self.rows))


def with_drafts(modes, drafts, rows, pipelined, **fields):
    modes.target.kernels.pipelined = pipelined
    seq = modes.sequence(modes.resolve(make_request(PROMPT, **fields), "causal").settings)
    drive(decode_causal(seq, Knowing(drafts, rows), modes.sampler.exact, modes.sampler.exact), seq)
    modes.target.kernels.pipelined = False
    return seq.reply


@settings(max_examples=25)
@given(
    st.booleans(),
    st.tuples(st.integers(0, 12), st.integers(1, 8), st.integers(1, 14)),
    st.sampled_from([{}, {"frequency_penalty": 1.5}, {"repetition_penalty": 2}, NEUTRAL, DEFAULT]),
    st.sampled_from([2, 8, 32]),
    st.booleans(),
)
def test_a_reply_follows_the_rules_however_it_is_drafted(thinking, gaps, own, rows, pipelined):
    tags = ReplyTags(thinking, None, None, None)
    for name, place in zip(tags._fields[1:], np.cumsum(gaps), strict=True):  # tags that the reply will hold
        tags = tags._replace(**{name: by_the_book(tags, own, place + 1)[-1]})
    wanted = by_the_book(tags, own, 60)
    assert with_drafts(clover(), wanted, rows, pipelined, tags=tags, max_tokens=60, **own).tokens == wanted


@pytest.mark.parametrize("decode", ["spec", "auto"])
@pytest.mark.parametrize("pipelined", [False, True])
def test_a_seed_gives_one_reply_across_phases(decode, pipelined):
    common = {"temperature": 0.9, "seed": 3, "max_tokens": 50}
    words = generate(clover(), PROMPT, decode="causal", **common).tokens
    common["tags"] = ReplyTags(True, words[3], words[6], words[9])
    plain = generate(clover(), PROMPT, decode="causal", **common).tokens
    clover().target.kernels.pipelined = pipelined
    drafted = generate(clover(), PROMPT, decode=decode, **common).tokens
    clover().target.kernels.pipelined = False
    assert drafted == plain != words


def test_the_bonus_for_ending_waits_for_the_reasoning_and_the_call():
    modes, fields = clover(), {"max_tokens": 60, "logit_bias": ((505, -8.0), (503, -8.0))}
    early = generate(modes, PROMPT, **fields)
    assert early.finish == "stop"
    for tags in (TAGS, ReplyTags(False, THINK_END, early.tokens[0], 507)):
        assert len(generate(modes, PROMPT, tags=tags, **fields).tokens) > len(early.tokens)


@pytest.mark.parametrize(("rows", "pipelined"), [(1, False), (7, True), (32, False), (32, True)])
def test_penalties_return_to_a_call_that_loops(rows, pipelined):
    """The bias makes token 9 open a call and fill it, until its penalties outweigh the bias."""
    fields = {"tags": ReplyTags(False, THINK_END, 9, 507), "logit_bias": ((9, 40.0),), "max_tokens": 120}
    reply = with_drafts(clover(ending=False), [9] * 120, rows, pipelined, **fields).tokens
    assert reply[:112] == [9] * 112  # found at 80, the first check with 64 tokens inside the call
    assert reply[112] != 9


def test_a_grammar_turns_the_penalties_off_for_the_answer_only():
    tracker = PhaseTracker(TAGS, grammar=True)
    assert tracker.phase.penalized
    tracker.follow([1, THINK_END])
    assert not tracker.phase.penalized
    tracker.follow([1, THINK_END, *[7, 8] * 60])
    assert tracker.phase.penalized


@given(st.lists(st.sampled_from([1, 1, 1, 1, 2, 506, 507, THINK_END]), max_size=20), st.data())
def test_a_phase_does_not_depend_on_how_the_tokens_arrive(start, data):
    reply = [*start, *[1] * data.draw(st.integers(0, 130))]
    whole, pieces = PhaseTracker(TAGS, False), PhaseTracker(TAGS, False)
    whole.follow(reply)
    for end in [*sorted(data.draw(st.sets(st.integers(0, len(reply))))), len(reply)]:
        pieces.follow(reply[:end])
    assert (pieces.phase, pieces.penalties_return) == (whole.phase, whole.penalties_return)


@pytest.mark.parametrize(
    ("period", "length", "loops"),
    [(1, 63, False), (1, 64, True), (30, 119, False), (30, 120, True), (256, 1024, True), (257, 1028, False)],
)
def test_a_loop_is_four_repeats_over_64_tokens(period, length, loops):
    assert ends_in_loop([-1, *(i % period for i in range(length))]) == loops


def resolved(modes, **fields):
    return modes.resolve(make_request((1, 2), **fields), "auto").settings


@pytest.mark.parametrize(
    ("limit", "asked", "budget"),
    [(4095, None, None), (4096, None, 3072), (32000, 31999, 24000), (32000, 30000, 30000), (8192, 5, 5)],
)
def test_long_limits_leave_room_for_an_answer(limit, asked, budget):
    fields = {"max_tokens": limit, "thinking_budget": asked and ThinkingBudget(asked, THINK_END)}
    assert resolved(clover(), tags=TAGS, **fields).thinking_budget == (budget and (budget, THINK_END))
    for tags in (None, TAGS._replace(thinking=False)):
        assert resolved(clover(), tags=tags, **fields).thinking_budget == fields["thinking_budget"]


def test_the_room_for_an_answer_is_counted_within_the_context():
    modes = load_modes(CLOVER, context=402)
    assert resolved(modes, tags=TAGS, max_tokens=32000).thinking_budget.tokens == 300


@pytest.mark.parametrize(
    ("fields", "filters"),
    [
        ({"tags": TAGS}, (20, 0.95)),
        ({}, (0, 1)),
        ({"tags": TAGS, "top_p": 1}, (0, 1)),
        ({"tags": TAGS, "top_k": 5}, (5, 1)),
        ({"tags": TAGS, "min_p": 0.1}, (0, 1)),
    ],
)
def test_an_unfiltered_temperature_gets_qwens_filters(fields, filters):
    settings = resolved(clover(), temperature=1, **fields)
    assert (settings.top_k, settings.top_p) == filters


def test_a_models_own_filter_stands():
    settings = resolved(load_modes(QWEN, controls={"top_k": 7, "top_p": 1}), tags=TAGS)
    assert (settings.top_k, settings.top_p) == (7, 1)
