"""The `agent` controls, against a plain decoder that states them one token at a time."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.core import Fences, ReplyTags, ThinkingBudget
from clover_serve.decoding.causal import decode_causal
from clover_serve.decoding.output import SequenceOutput
from clover_serve.decoding.sampling.fences import FenceTracker
from clover_serve.decoding.sampling.sampler import Chain
from clover_serve.decoding.speculative.base import Drafter
from clover_serve.model.state import int32
from tests.support.stack import (
    CLOVER,
    QWEN,
    clover_prompt,
    drive,
    generate,
    load_decoders,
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
    return load_decoders(CLOVER, controls=DEFAULT | (ENDING if ending else {}), context=65536)


def penalized(logits, tokens, spared, presence_penalty, frequency_penalty, repetition_penalty):
    counts = np.bincount(tokens, minlength=logits.size)
    counts[spared] = 0
    lowered = logits - presence_penalty - frequency_penalty * counts
    scaled = np.where(lowered < 0, lowered * repetition_penalty, lowered / repetition_penalty)
    return np.where(counts > 0, scaled, logits)


def by_the_book(tags, own, length, prompt=PROMPT, window=None, bias=()):
    """A greedy reply, with no compiled rule, no drafts, no hashes and no running counts."""
    target = clover().target
    state, history, reply = prefilled(target, prompt[:-1]), list(prompt), []
    answer_start, in_call, text = None if tags.thinking else 0, False, b""
    while len(reply) < length and not set(reply) & set(STOPS):
        output = run(target, state, "prefill", history[-1:], len(history) - 1)
        state.commit_prefill(output, len(history))
        logits = np.array(output.logits[0].astype(mx.float32))
        for token, amount in bias:
            logits[token] += amount
        in_code = in_call or text.count(b"```") % 2
        default = NEUTRAL if in_code else DEFAULT | {name: NEUTRAL[name] for name in own}
        quoted = [prompt[i] for i in range(3, len(prompt)) if list(prompt[i - 3 : i]) == history[-3:]]
        spared = quoted if NEUTRAL | own == NEUTRAL else []
        if window is not None:
            seen = history if window == -1 else history[max(len(history) - window, 0) :]
            seen = [t for t in seen if t != THINK_END] + [t for t in reply if t == THINK_END and window]
            logits = penalized(logits, seen, spared, **default | own)
        elif answer_start and answer_start > 1 and own.keys() != DEFAULT.keys():
            logits = penalized(logits, reply, [], **NEUTRAL | own)
            logits = penalized(logits, reply[answer_start - 1 :], spared, **default)
        else:
            logits = penalized(logits, reply, spared, **default | own)
        if answer_start is not None and not in_call:
            logits[STOPS] += 25 * np.clip((len(reply) - answer_start + 1 - 6) / 24, 0, 1)
        logits[MASK] = -np.inf
        token = int(logits.argmax())
        reply.append(token)
        history.append(token)
        if answer_start is None and token == tags.think_end:
            answer_start, in_call, text = len(reply), False, b""
        elif token == (tags.call_end if in_call else tags.call_start):
            in_call = not in_call
        elif tags.fences and not in_call:
            text += tags.fences.spelling(token)
    return reply


def fenced_by(*marks):
    return Fences(marks, lambda token: b"\n```\n" if token in marks else b"x")


class Knowing(Drafter):
    """Drafts a given reply, so that every chain would run past every tag."""

    def __init__(self, reply, rows):
        self.reply, self.rows = reply, rows

    def propose(self, seq):
        yield from ()
        known = mx.array([*self.reply, *[0] * 64])
        at = seq.state.length - len(seq.settings.prompt)  # on the device: a pipelined host is a cycle behind
        return Chain(mx.concatenate([seq.anchor, known[at + mx.arange(1, self.rows)]]), int32(self.rows))


def with_drafts(decoders, drafts, rows, pipelined, prompt=PROMPT, **fields):
    decoders.target.kernels.pipelined = pipelined
    seq = decoders.sequence(decoders.resolve(make_request(prompt, **fields), "causal").settings)
    drive(decode_causal(seq, Knowing(drafts, rows), decoders.sampler.exact, decoders.sampler.exact), seq)
    decoders.target.kernels.pipelined = False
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
    for name, place in zip(tags._fields[1:4], np.cumsum(gaps), strict=True):  # tags that the reply will hold
        tags = tags._replace(**{name: by_the_book(tags, own, place + 1)[-1]})
    wanted = by_the_book(tags, own, 60)
    assert with_drafts(clover(), wanted, rows, pipelined, tags=tags, max_tokens=60, **own).tokens == wanted


DRAFTING = [(1, False), (7, True), (32, False)]
ENDLESS = ReplyTags(True, None, None, None)  # it thinks throughout, so no bonus ends it
FEW_WORDS = tuple((token, 60.0) for token in range(20, 28))  # a bias, so that the penalties decide each token


@pytest.mark.parametrize(("rows", "pipelined"), DRAFTING)
def test_the_default_penalties_are_off_between_fences(rows, pipelined):
    prose = by_the_book(ENDLESS, {}, 50)
    tags = ENDLESS._replace(fences=fenced_by(prose[4]))
    left_open = by_the_book(tags, {}, 50)
    closer = next(token for token in left_open[25:] if token not in left_open[:25])
    tags = ENDLESS._replace(fences=fenced_by(prose[4], closer))
    wanted = by_the_book(tags, {}, 50)
    assert prose != wanted != left_open
    reply = with_drafts(clover(), wanted, rows, pipelined, tags=tags, max_tokens=50)
    assert reply.tokens == wanted
    assert reply.cycles <= 49 / rows + 1 + sum(token in tags.fences.marks for token in wanted)


@pytest.mark.parametrize(("rows", "pipelined"), DRAFTING)
def test_a_fence_that_is_split_among_tokens_takes_effect_at_once(rows, pipelined):
    prose = by_the_book(ENDLESS, {}, 40)
    spellings = {prose[3]: b"\n``", prose[4]: b"`\n"}
    tags = ENDLESS._replace(fences=Fences((prose[3],), lambda token: spellings.get(token, b"x")))
    wanted = generate(clover(), PROMPT, decode="causal", tags=tags, max_tokens=40).tokens
    assert wanted[:5] == prose[:5] and wanted != prose
    for drafts in (wanted, prose):
        assert with_drafts(clover(), drafts, rows, pipelined, tags=tags, max_tokens=40).tokens == wanted


def test_infill_has_no_default_penalties_and_keeps_its_own():
    tags, decoders = ReplyTags(False, None, None, None), clover(ending=False)
    prose, code, neutral, own = (
        generate(decoders, PROMPT, max_tokens=40, tags=tags._replace(code=code), **fields).tokens
        for code, fields in [(False, {}), (True, {}), (False, NEUTRAL), (True, DEFAULT)]
    )
    assert prose != code == neutral != own


@pytest.mark.parametrize(("rows", "pipelined"), DRAFTING)
def test_a_quote_of_the_prompt_is_not_penalized(rows, pipelined):
    prompt = np.random.default_rng(0).integers(20, 28, 300).tolist()
    wanted = by_the_book(ENDLESS, {}, 50, prompt, bias=FEW_WORDS)
    unspared = by_the_book(ENDLESS, DEFAULT, 50, prompt, bias=FEW_WORDS)
    assert wanted != unspared
    fields = {"tags": ENDLESS, "max_tokens": 50, "logit_bias": FEW_WORDS}
    assert with_drafts(clover(), wanted, rows, pipelined, prompt, **fields).tokens == wanted
    assert with_drafts(clover(), wanted, rows, pipelined, prompt, **fields, **DEFAULT).tokens == unspared


@pytest.mark.parametrize("own", [{}, {"repetition_penalty": 2}])
@pytest.mark.parametrize("window", [0, 1, 2, 5, 32, 40, -1])
def test_repeat_last_n_is_a_window_over_prompt_and_reply(window, own):
    prompt = [20, 20, 21, 22, 20, *PROMPT[:8], 23, 24, 23]
    wanted = by_the_book(ENDLESS, own, 60, prompt, window, FEW_WORDS)
    assert wanted != by_the_book(ENDLESS, own, 60, prompt, None, FEW_WORDS)
    fields = {"tags": ENDLESS, "max_tokens": 60, "repeat_last_n": window, "logit_bias": FEW_WORDS, **own}
    for rows, pipelined in DRAFTING:
        assert with_drafts(clover(), wanted, rows, pipelined, prompt, **fields).tokens == wanted


@pytest.mark.parametrize("decode", ["causal", "diffusion"])
def test_a_token_returns_once_it_has_left_the_window(decode):
    fields = {"logit_bias": ((9, 100.0), (8, 75.0)), "repetition_penalty": 2, "block_size": 1}
    reply = generate(clover(False), (1, 2, 9), decode=decode, repeat_last_n=1, max_tokens=6, **fields)
    assert reply.tokens == [8, 9] * 3


@pytest.mark.parametrize(
    ("pieces", "inside"),
    [
        (["a\n", "```", "py\n", "x\n", "```", "\n", "b"], "0111100"),
        (["``", "`\n", "x\n", "``", "`\n\n"], "01110"),
        (["````", "\n", "```", "\n", "````", "\n"], "111110"),
        (["```", "\n", "```", "sh", "\n", "~~~", "\n"], "1111111"),
        (["~~~", "\r\n", "~~~", " ", "\r\n"], "11110"),
        (["1.", " ```", "\n  ", " ```", "\n"], "01110"),
        (["use", " ```", "\n", "``", "x", "``", "\n"], "0000000"),
        (["```", "x", "```", "\n"], "1100"),
    ],
)
def test_fences_follow_markdown(pieces, inside):
    marks = tuple(i for i, piece in enumerate(pieces) if "``" in piece or "~~" in piece)
    tracker, seen = FenceTracker(Fences(marks, lambda token: pieces[token].encode()), b""), ""
    for token in range(len(pieces)):
        tracker.add(token)
        seen += str(int(tracker.inside))
    assert seen == inside


PIECES = [b"``", b"```", b"\n``", b"~~", b"`", b"`\n", b"~", b"\n", b" ", b"x"]


@given(st.lists(st.integers(0, len(PIECES) - 1), max_size=30), st.sampled_from([b"", b"a\n```py\n"]))
def test_a_fence_changes_only_where_a_verify_stops(tokens, prefill):
    tracker = FenceTracker(Fences((0, 1, 2, 3), PIECES.__getitem__), prefill)
    assert tracker.inside == bool(prefill)
    for token in tokens:
        stops, before = tracker.undecided or token in tracker.marks, (tracker.inside, tracker.undecided)
        tracker.add(token)
        assert stops or (tracker.inside, tracker.undecided) == before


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
    decoders, fields = clover(), {"max_tokens": 60, "logit_bias": ((505, -8.0), (503, -8.0))}
    early = generate(decoders, PROMPT, **fields)
    assert early.finish == "stop"
    for tags in (TAGS, ReplyTags(False, THINK_END, early.tokens[0], 507)):
        assert len(generate(decoders, PROMPT, tags=tags, **fields).tokens) > len(early.tokens)


LOOPING = {"logit_bias": ((9, 100.0),), **NEUTRAL}
ANSWERING = TAGS._replace(thinking=False)


@pytest.mark.parametrize(("rows", "pipelined"), [(7, True), (32, False)])
def test_a_loop_in_the_reasoning_closes_it(rows, pipelined):
    reply = with_drafts(clover(False), [9] * 560, rows, pipelined, tags=TAGS, max_tokens=560, **LOOPING)
    assert reply.tokens == [9] * 544 + [THINK_END] + [9] * 15  # found at 512, the first check after 480


def test_a_call_that_repeats_itself_is_unaltered_until_it_is_cut():
    fields = {"tags": ReplyTags(False, THINK_END, 9, 507), "logit_bias": ((9, 40.0),), "max_tokens": 4000}
    reply = with_drafts(clover(ending=False), [9] * 4000, 31, True, **fields)
    assert (reply.tokens, reply.finish) == ([9] * 1920, "length")


def followed(tokens, prompt=(1, 2), **fields):
    """A reply that has been given these tokens, as far as it takes them."""
    request = make_request(prompt, **{"tags": ANSWERING, "max_tokens": 20000} | fields)
    reply = SequenceOutput(clover().resolve(request, "auto").settings)
    reply.extend(tokens, [])
    return reply


def looping(period, length):
    return np.resize(np.random.default_rng(period).integers(0, 290, period), length).tolist()


@pytest.mark.parametrize(
    ("period", "cut"), [(1, 2048), (97, 2048), (640, 2048), (641, 7808), (2560, 7808), (2561, 9000)]
)
def test_an_exact_loop_is_cut(period, cut):
    reply = followed([299] * 100 + looping(period, 8900))
    assert (len(reply.tokens), reply.finish) == (cut, None if cut == 9000 else "length")


def test_rows_that_only_look_alike_are_no_loop():
    rows = [token for row in range(200) for token in (row, *[0] * 30)]
    assert followed(rows).finish is None


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"grammar": "any"}, {"tags": None}])
def test_a_loop_that_was_asked_for_goes_on(fields):
    assert followed(looping(5, 5000), **fields).finish is None


@pytest.mark.parametrize(
    ("in_prompt", "cut"), [(looping(7, 3000)[3:], 4928), (looping(7, 30), 1920), (looping(5, 3000), 1920)]
)
def test_the_prompt_explains_as_much_of_a_loop_as_it_holds(in_prompt, cut):
    assert len(followed(looping(7, 9000), (299, *in_prompt, 299)).tokens) == cut


def test_a_grammar_turns_the_penalties_off_for_the_answer_only():
    assert followed([1], tags=TAGS, grammar="any").phases.phase.penalized
    assert not followed([1, THINK_END], tags=TAGS, grammar="any").phases.phase.penalized


def resolved(decoders, **fields):
    return decoders.resolve(make_request((1, 2), **fields), "auto").settings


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
    decoders = load_decoders(CLOVER, context=402)
    assert resolved(decoders, tags=TAGS, max_tokens=32000).thinking_budget.tokens == 300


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
    settings = resolved(load_decoders(QWEN, controls={"top_k": 7, "top_p": 1}), tags=TAGS)
    assert (settings.top_k, settings.top_p) == (7, 1)
