import math
from dataclasses import replace

import pytest

from clover_serve.core import Request, SamplingAdvice, SamplingParams
from clover_serve.decoding.sampling.params import GenerationConfig, ResolvedParams
from clover_serve.util.errors import RequestError
from clover_serve.util.json_fields import JsonFields
from tests.support.stack import CLOVER, DFLASH2, QWEN, load_decoders, make_request


@pytest.fixture(scope="module")
def clover():
    return load_decoders(CLOVER, context=300)


def test_the_models_own_defaults_apply(clover):
    settings = clover.resolve(Request((1, 2)), "auto").settings
    assert (settings.temperature, settings.penalties) == (0, (0.9, 0, 1.05))
    assert (settings.max_tokens, settings.stop_ids) == (256, {503, 505})
    qwen = load_decoders(QWEN).resolve(Request((1, 2)), "auto").settings
    assert (qwen.temperature, qwen.top_k, qwen.top_p, qwen.max_tokens) == (1, 20, 0.95, 4094)


ADVISED = SamplingParams(temperature=1, top_p=0.95)
ADVICE = SamplingAdvice(ADVISED, replace(ADVISED, temperature=0.7, top_p=0.8, presence_penalty=1.5))
SHIPPED = {"do_sample": True, "temperature": 1.0, "top_p": 0.95}


@pytest.mark.parametrize(
    ("file", "advice", "thinking", "not_thinking"),
    [
        ({}, None, (0.6, 0.95, 0), (0.7, 0.8, 1.5)),
        ({}, ADVICE, (1, 0.95, 0), (0.7, 0.8, 1.5)),
        (SHIPPED, None, (1, 0.95, 0), (1, 0.95, 0)),
        (SHIPPED, ADVICE, (1, 0.95, 0), (0.7, 0.8, 1.5)),
        (SHIPPED | {"temperature": 0.2, "presence_penalty": 0}, ADVICE, (0.2, 0.95, 0), (0.2, 0.8, 0)),
        ({"do_sample": False}, ADVICE, (0, 0.95, 0), (0, 0.8, 1.5)),
    ],
)
def test_advised_sampling_applies_unless_the_file_was_edited(clover, file, advice, thinking, not_thinking):
    fields = JsonFields(file | {"eos_token_id": [503]}, "test")
    defaults = GenerationConfig.read(fields, clover.target.config, advice)
    for off, wanted in enumerate([thinking, not_thinking]):
        settings = ResolvedParams.resolve(Request((1, 2), thinking_off=bool(off)), defaults, 512, 300)
        assert (settings.temperature, settings.top_p, settings.default_penalties.presence) == wanted


def test_an_output_limit_is_clamped_to_the_context(clover):
    assert clover.resolve(make_request((1,) * 290, max_tokens=10**12), "auto").settings.max_tokens == 10


def test_an_overlong_prompt_is_refused_in_the_words_that_agents_know(clover):
    with pytest.raises(RequestError, match=r"^prompt is too long: 400 tokens > 300 maximum$") as refusal:
        clover.resolve(Request((1,) * 400), "auto")
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("param", "settings"),
    [
        ("prompt", {"prompt": ()}),
        ("prompt", {"prompt": (512,)}),
        ("prompt", {"prompt": (-1,)}),
        ("prompt", {"prompt": (1,) * 300}),
        ("max_tokens", {"max_tokens": 0}),
        ("temperature", {"temperature": math.nan}),
        ("top_p", {"top_p": 1.5}),
        ("repetition_penalty", {"repetition_penalty": 0}),
        ("repeat_last_n", {"repeat_last_n": -2}),
        ("logprobs", {"logprobs": 21}),
        ("decode", {"decode": "dflash"}),
        ("decode", {"decode": "mtp"}),
        ("accept", {"accept": "threshold"}),
        ("draft_width", {"decode": "spec", "draft_width": 5}),
        ("block_size", {"decode": "diffusion", "block_size": 12}),
        ("threshold", {"decode": "diffusion", "threshold": 2}),
    ],
)
def test_a_bad_setting_is_refused_by_name(clover, param, settings):
    with pytest.raises(RequestError) as refusal:
        clover.resolve(make_request(**{"prompt": (1, 2), **settings}), "auto")
    assert refusal.value.param == param


def test_a_model_without_preview_weights_says_so():
    decoders = load_decoders(QWEN, drafter=DFLASH2)
    assert decoders.available == ("auto", "causal", "dflash")
    with pytest.raises(RequestError, match="preview weights"):
        decoders.resolve(make_request((1,), decode="diffusion"), "auto")
