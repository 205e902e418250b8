"""The width policy, on scripted drafters and costs."""

import logging
import random

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.decoding.causal import decode_causal
from clover_serve.decoding.output import CycleResult
from clover_serve.decoding.speculative.adaptive import AdaptiveDrafter
from clover_serve.decoding.speculative.base import BlockDrafter, DraftBlock
from clover_serve.decoding.speculative.calibration import Calibration
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.policy import COPY_WIDTHS, CopyPolicy, WidthPolicy
from clover_serve.model.state import int32
from tests.support.stack import (
    CLOVER,
    FixedCosts,
    clover_prompt,
    drive,
    generate,
    load_decoders,
    make_request,
)

ROW, DRAFT, LENGTH = 0.12, 0.4, 400
VERIFY = np.tile(1 + ROW * np.arange(8), (8, 1))


class Scripted(BlockDrafter):
    """Knows the reply, and gets `right(position)` drafts right, with the confidence that it is given."""

    def __init__(self, reply, right, sure, unsure):
        super().__init__(8)
        self.reply, self.right, self.sure, self.unsure = reply, right, sure, unsure
        self.passes = 0

    def draft(self, seq):
        yield from ()
        self.passes += 1
        start = seq.state.length.item() - len(seq.settings.prompt) + 1
        right, truth = self.right(start), (self.reply[start:] + [0] * 7)[:7]
        drafts = [token if depth < right else (token + 1) % 300 for depth, token in enumerate(truth)]
        confidence = [self.sure if depth < right else self.unsure for depth in range(7)]
        return DraftBlock(int32(seq.anchor.item(), *drafts), mx.array(confidence))


@pytest.fixture(scope="module")
def play():
    """Decodes with a scripted drafter. Returns the reply, the drafter, and the cost per token (plain: 1)."""
    decoders = load_decoders(CLOVER)
    request = make_request(
        (5, 6, 7), max_tokens=LENGTH, ignore_eos=True, temperature=30, seed=1, decode="causal"
    )
    truth = generate(
        decoders, request.prompt, **{k: v for k, v in vars(request).items() if k != "prompt"}
    ).tokens

    def play(right, sure=0.9, unsure=0.2, pipelined=False, optional=True):
        decoders.target.kernels.pipelined = pipelined
        seq, inner = (
            decoders.sequence(decoders.resolve(request, "auto").settings),
            Scripted(truth, right, sure, unsure),
        )
        drafter = AdaptiveDrafter(inner, WidthPolicy(FixedCosts(VERIFY, DRAFT), 8), optional)
        drive(decode_causal(seq, drafter, decoders.sampler.exact, decoders.sampler.exact), seq)
        reply = seq.reply
        assert reply.tokens == truth
        return reply, inner, (reply.cycles + ROW * reply.drafted + DRAFT * inner.passes) / (LENGTH - 1)

    return play


both_paths = pytest.mark.parametrize("pipelined", [False, True])


@both_paths
@pytest.mark.parametrize("confidence", [0.1, 0.99])
def test_a_useless_drafter_costs_under_five_percent_however_sure_it_is(play, pipelined, confidence):
    _, inner, cost = play(lambda _: 0, unsure=confidence, pipelined=pipelined)
    assert cost < 1.035
    assert inner.passes > 10  # it is still probed


@both_paths
def test_a_perfect_drafter_is_verified_at_full_width(play, pipelined):
    reply, _, _ = play(lambda _: 7, pipelined=pipelined)
    assert reply.cycles < LENGTH / 7


@both_paths
def test_the_width_follows_each_draft(play, pipelined):
    reply, _, cost = play(lambda start: random.Random(start).randrange(8), pipelined=pipelined)
    assert reply.accepted > 0.9 * reply.drafted
    assert cost < 0.45


@both_paths
def test_a_skipped_drafter_comes_back_when_it_pays_again(play, pipelined):
    reply, _, _ = play(lambda start: 0 if start < 150 else 7, pipelined=pipelined)
    assert reply.accepted > 150


def test_a_mode_that_was_asked_for_always_drafts_and_warns_if_that_is_useless(play, caplog):
    with caplog.at_level(logging.WARNING):
        reply, inner, _ = play(lambda _: 0, optional=False)
    assert inner.passes == reply.cycles <= reply.drafted < 1.1 * reply.cycles
    assert caplog.text.count("almost never accepted") == 1


def test_a_fair_drafter_draws_no_warning(play, caplog):
    play(lambda start: random.Random(start).randrange(2), optional=False)
    assert not caplog.text


@both_paths
def test_a_passage_that_repeats_is_copied(pipelined):
    decoders = load_decoders(CLOVER, controls={"presence_penalty": 0, "repetition_penalty": 1})
    prompt, common = clover_prompt("text_river"), {"max_tokens": 200, "ignore_eos": True}
    truth = generate(decoders, prompt, decode="causal", **common).tokens
    decoders.target.kernels.pipelined = pipelined
    seq = decoders.sequence(decoders.resolve(make_request(prompt, **common), "auto").settings)
    drafter = AdaptiveDrafter(
        Scripted(truth, lambda _: 0, 0, 0.1), WidthPolicy(FixedCosts(VERIFY, DRAFT), 8), True
    )
    drive(decode_causal(seq, drafter, decoders.sampler.exact, decoders.sampler.exact), seq)
    assert seq.reply.tokens == truth
    history, followers, copyable = seq.reply.history.tolist(), {}, 0
    for end in range(3, len(history)):
        run = tuple(history[end - 3 : end])
        copyable += end >= len(prompt) and followers.get(run) == history[end]
        followers[run] = history[end]
    assert seq.reply.accepted > copyable / 2 > 10


@both_paths
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("widest", COPY_WIDTHS)
def test_a_long_match_is_copied_in_wide_verifies_with_or_without_a_drafter(pipelined, drafts, widest):
    """The lines differ in one token of 20, and the model is made to repeat them."""
    passage = [token for line in range(10) for token in (32 + line, *range(64, 83))]
    decoders = load_decoders(CLOVER)
    decoders.target.kernels.pipelined = pipelined
    request, exact = make_request((*passage, 5), max_tokens=len(passage)), decoders.sampler.exact
    seq, segments = decoders.sequence(decoders.resolve(request, "auto").settings), []

    def repeating(logits, chain, position, *rest):
        due = (passage * 2)[position.item() - len(passage) :][: len(logits)]
        return exact(1000.0 * (mx.arange(logits.shape[1]) == mx.array(due)[:, None]), chain, position, *rest)

    decoders.sampler.exact = repeating
    costs = FixedCosts(np.tile(1 + ROW * np.arange(widest), (widest, 1)), DRAFT)
    inner = Scripted(passage, lambda _: 3, 0.9, 0.1)
    if drafts:
        drafter = AdaptiveDrafter(inner, WidthPolicy(costs, 8), True)
        drive(decode_causal(seq, drafter, decoders.sampler.exact, decoders.sampler.exact), seq, segments)
    else:
        decoders.widths, decoders.policies = {}, {"auto": CopyPolicy(costs, 8)}
        drive(decoders.resolve(request, "auto").decoder(seq), seq, segments)
    assert seq.reply.tokens == passage
    assert seq.reply.cycles <= len(passage) / 10
    assert inner.passes < seq.reply.cycles / 2  # no draft is made while a copy goes on
    widths = {segment.tokens.size for segment in segments if segment.kind == "decode"}
    assert widest in widths
    assert not pipelined or widths <= {*range(1, 9), *COPY_WIDTHS}


@pytest.mark.parametrize("measured", [True, False])
def test_short_and_long_requests_in_turn_each_get_their_best_width(measured):
    """Attention's price is measured at start-up, or else learnt for each context from the cycles served."""
    rng, rows = random.Random(0), np.arange(1, 9)
    verify, attention = np.tile(1 + 0.03 * (rows - 1), (8, 1)), np.tile(0.4 * rows / 128_000, (8, 1)).T
    policy = WidthPolicy(Costs(verify, 0.1, attention if measured else None), 8)
    yields = np.cumsum(0.7 ** (rows - 1))
    widths = {1000: [], 128_000: []}
    for _ in range(12):
        for context, chosen in widths.items():
            for _ in range(40):
                policy.set_context(context)
                chosen.append(width := policy.plan(True, None, must_draft=True).rows)
                seconds = (verify + context * attention)[width - 1, width - 1] + 0.1
                policy.observe(CycleResult(width, width, seconds), True, 3)
                policy.calibration.learn([0.8] * 7, rng.randrange(7), rng.random() < 0.7)
                policy.remember([0.8] * 7)
    for context, chosen in widths.items():
        rates = yields / ((verify + context * attention).diagonal() + 0.1)
        assert rates[np.array(chosen[-200:]) - 1].mean() > 0.97 * rates.max()
    assert np.median(widths[1000][-200:]) >= 2 * np.median(widths[128_000][-200:])


def test_calibration_learns_the_true_rates():
    rng, calibration, rates = random.Random(0), Calibration(1), {0.3: 0.1, 0.7: 0.33, 0.97: 0.78}
    fitted = []
    for step in range(3000):
        confidence = rng.choice(list(rates))
        calibration.learn([confidence], 0, rng.random() < rates[confidence])
        if step > 500:
            fitted.append(calibration.acceptance_rates(np.array(list(rates))[:, None]).flatten())
    assert np.mean(fitted, axis=0) == pytest.approx(list(rates.values()), abs=0.04)


def test_costs_follow_the_cycles_that_are_served_and_shrug_off_a_stall():
    rng, costs = random.Random(0), Costs(VERIFY, DRAFT)
    for _ in range(600):
        live, drafted = rng.randint(1, 8), rng.random() < 0.7
        costs.observe(live, live, drafted, 1.3 + 0.25 * (live - 1) + DRAFT * drafted)
    costs.observe(1, 1, False, 60.0)
    assert costs.verify[[0, 7], [0, 7]] == pytest.approx([1.3, 3.05], rel=0.15)
