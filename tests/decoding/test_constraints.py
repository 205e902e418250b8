"""Grammars, biases and thinking budgets, in every mode."""

import json
import math
import re
from types import SimpleNamespace

import llguidance
import pytest
import tokenizers

from clover_serve.chat.grammar.trials import NO_FORCING
from clover_serve.core import ThinkingBudget
from clover_serve.decoding.sampling.constraints import GrammarMatcher, LogitConstraints
from clover_serve.kernels import metal
from clover_serve.util.errors import RequestError
from tests.support.emulator import kernel_factory
from tests.support.matching import GRAMMARS, STOP
from tests.support.stack import CLOVER, PACK, clover_prompt, generate, load_decoders

TEXT = tokenizers.Tokenizer.from_file(str(CLOVER / "tokenizer.json"))
END_THINK = TEXT.token_to_id("</think>")
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "tags": {"enum": [[1, 2], "none"]}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
JSON = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, defaults={"whitespace_flexible": False})
LOSSLESS = [{"decode": "causal"}, {"decode": "auto"}, {"decode": "spec", "draft_width": 8}]
LOSSY = [
    {"decode": "spec", "accept": "threshold"},
    {"decode": "diffusion", "block_size": 8, "threshold": 0.3},
]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "pipelined"])
def decoders(request):
    decoders = load_decoders(CLOVER)
    decoders.target.kernels.pipelined = request.param
    return decoders


def replies(decoders, kinds, **settings):
    return [generate(decoders, clover_prompt("think_bees"), seed=2, **kind, **settings) for kind in kinds]


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_every_mode_follows_a_schema_and_the_lossless_ones_agree(decoders, temperature):
    made = replies(decoders, LOSSLESS + LOSSY, grammar=JSON, temperature=temperature)
    for reply in made:
        value = json.loads(TEXT.decode(reply.tokens[:-1]), strict=False)
        assert (reply.finish, list(value)) == ("stop", ["name", "tags"])
    assert made[0].tokens == made[1].tokens == made[2].tokens


def test_drafts_are_still_accepted_under_a_grammar(decoders):
    free, bound = (
        replies(decoders, LOSSLESS[2:], max_tokens=40, **limit)[0]
        for limit in ({}, {"grammar": "start: /[^0]*/"})
    )
    assert bound.accepted > 0
    assert free.tokens[:5] == bound.tokens[:5]


@pytest.mark.parametrize("tokens", [0, 1, 11])
def test_a_thinking_budget_closes_the_reasoning_once(decoders, tokens):
    budget = ThinkingBudget(tokens, END_THINK)
    for reply in replies(decoders, LOSSLESS + LOSSY, thinking_budget=budget, max_tokens=20, ignore_eos=True):
        assert reply.tokens.index(END_THINK) == tokens
        assert reply.tokens[tokens + 1 :].count(END_THINK) < 3


def test_a_bias_forces_or_forbids_a_token_and_leaves_the_logprobs_raw(decoders):
    [free] = replies(decoders, LOSSLESS[:1], max_tokens=12)
    for reply in replies(
        decoders, LOSSLESS + LOSSY, max_tokens=12, logit_bias=((free.tokens[0], -math.inf),)
    ):
        assert free.tokens[0] not in reply.tokens
    for reply in replies(decoders, LOSSLESS + LOSSY, max_tokens=5, logit_bias=((7, 100),), logprobs=0):
        assert reply.tokens == [7] * 5
        assert reply.logprobs[0].chosen < -1


def test_the_metal_kernels_draw_from_rows_that_are_nearly_all_forbidden():
    settings = {"grammar": "start: /[ab]{5}/", "temperature": 1.5, "top_p": 0.95, "top_k": 20}
    metal_reply, cpu_reply = (
        replies(load_decoders(PACK, backend), LOSSLESS[:1], **settings)[0]
        for backend in (metal.backend(kernel_factory()), "cpu")
    )
    assert re.fullmatch("[ab]{5}", TEXT.decode(metal_reply.tokens[:-1]))
    assert metal_reply.tokens == cpu_reply.tokens


def test_a_cycle_whose_masks_take_too_long_verifies_fewer_drafts_and_gives_the_same_reply(
    decoders, monkeypatch
):
    settings = {"grammar": "start: /[^0]*/", "max_tokens": 40}
    [whole] = replies(decoders, LOSSLESS[2:], **settings)
    monkeypatch.setattr("clover_serve.decoding.sequence.MASK_SECONDS", -1)
    [hurried] = replies(decoders, LOSSLESS[2:], **settings)
    assert hurried.tokens == whole.tokens
    assert hurried.accepted == 0 < whole.accepted


def test_a_mask_that_llguidance_gives_up_on_still_leads_to_a_reply_that_fits():
    grammar = "start: /((.{1,20}){1,20}){1,20}!/"
    plain, matcher = GRAMMARS.compile(grammar), GrammarMatcher(grammar, GRAMMARS)
    for token in [TEXT.token_to_id(character) for character in "a" * 24 + "!"]:
        plain.compute_bitmask()
        plain.consume_token(token)
        mask = matcher.mask()
        assert (mask[token], mask[STOP], mask[TEXT.encode("\n").ids[0]]) == (True, False, False)
        matcher.consume(token)
    assert plain.is_error()
    assert matcher.mask()[STOP]


def test_a_detour_follows_long_tokens_control_tokens_and_drafts_that_are_taken_back():
    matcher = GrammarMatcher(f"start: /[a-z ]+/ <[{END_THINK}]> /((.{{1,20}}){{1,20}}){{1,20}}!/", GRAMMARS)
    words, a = TEXT.encode("the and the").ids, TEXT.token_to_id("a")
    assert len(words) < len("the and the")
    longest = max(words, key=lambda token: len(TEXT.decode([token])))
    tokens = [*words, END_THINK]
    for token in tokens:
        matcher.consume(token)
    while matcher.mask()[longest]:  # until only short tokens are offered
        tokens.append(a)
        matcher.consume(a)
    matcher.roll_back(len(tokens) - len(words) + 1)
    mask = matcher.mask()
    assert (mask[a], mask[END_THINK], mask[TEXT.token_to_id("!")]) == (True, True, False)


def test_a_mask_that_takes_too_long_ends_its_reply(monkeypatch):
    monkeypatch.setattr("clover_serve.decoding.sampling.constraints._MOST_SECONDS", -1)
    with pytest.raises(RequestError, match="too ambiguous"):
        GrammarMatcher("start: /a+/", GRAMMARS).mask()


def test_a_dead_end_is_the_requests_own_fault(decoders):
    for kind in LOSSLESS + LOSSY:
        with pytest.raises(RequestError, match="dead end"):
            replies(decoders, [kind], grammar='start: "ab" loop\nloop: loop "c"\n' + NO_FORCING)


def test_a_grammar_that_dictates_text_without_end_is_a_dead_end():
    matcher = GrammarMatcher(f'start: /a+/ "a"\n{NO_FORCING}', GRAMMARS)

    def follow():
        for _ in range(2000):
            matcher.consume(int(matcher.mask().argmax()))

    with pytest.raises(RequestError, match="dead end"):
        follow()


def test_a_dead_end_that_only_a_draft_leads_to_fails_nothing():
    grammar = f'start: "b" | "a" loop\nloop: loop "c"\n{NO_FORCING}'
    settings = SimpleNamespace(grammar=grammar, matcher=None, thinking_budget=None, logit_bias=())
    constraints, (a, b) = LogitConstraints(settings, GRAMMARS), map(TEXT.token_to_id, "ab")
    assert len(constraints.allowed([], [a, a], seconds=100)) == 1
    assert constraints.allowed([b], [])[0, STOP]


def test_bad_limits_are_refused_by_name(decoders):
    with pytest.raises(RequestError, match="logit_bias must be from 0 to 511"):
        replies(decoders, LOSSLESS, logit_bias=((512, 1),))
    with pytest.raises(RequestError, match="cannot follow its grammar"):
        replies(decoders, LOSSLESS, grammar="start: nowhere")
