"""No field is dropped by accident: each takes effect, is refused, or is listed here as harmless."""

from dataclasses import replace
from typing import get_args

import ollama
import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from clover_serve.api.protocols.anthropic.body import MessagesBody
from clover_serve.api.protocols.ollama.body import GenerateBody
from clover_serve.api.protocols.openai.chat import ChatBody
from clover_serve.api.protocols.openai.completions import CompletionBody
from clover_serve.api.protocols.openai.items import ResponsesBody
from clover_serve.frontend.inputs.reply import ReplyFields
from clover_serve.frontend.inputs.unbuilt import UNBUILT
from tests.support.scripted_engine import HELLO

# They concern accounts, hosting, caches, hosted tools, or how another server loads a model.
HARMLESS = set(
    """access_programs background_options cache_control container context_management diagnostics image inference_geo
    max_tool_calls metadata moderation prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier speed storage_routing store stream_options user user_profile_id verbosity
    web_search_options workspace_id
    embedding_only f16_kv height logits_all low_vram main_gpu mirostat_eta mirostat_tau num_batch num_ctx num_gpu
    num_keep num_thread numa penalize_newline steps use_mlock use_mmap vocab_only width""".split()  # noqa: SIM905
)
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "<think>"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 50, "think": True},
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "Hello"},
    "/infill": {"input_prefix": "a"},
}
SCHEMA = {"type": "boolean"}
VALUES = {
    "max_tokens": 7,
    "logit_bias": {"7": 1},
    "samplers": ["top_k"],
    "ignore_eos": True,
    "decode": "causal",
    "accept": "threshold",
    "response_format": {"type": "json_object"},
    "text": {"format": {"type": "json_object"}},
    "output_config": {"format": {"type": "json_object"}},
    "output_format": {"type": "json_object"},
    "format": "json",
    "json_schema": SCHEMA,
    "guided_json": SCHEMA,
    "guided_choice": ["a"],
    "guided_regex": "a",
    "grammar": 'root ::= "a"',
    "guided_grammar": 'root ::= "a"',
    "structured_outputs": {"regex": "a"},
}
THINKING = {
    "reasoning_effort": "low",
    "reasoning": {"max_tokens": 3},
    "thinking": {"budget_tokens": 3},
    "think": "minimal",
    "thinking_budget": 3,
    "chat_template_kwargs": {"enable_thinking": False},
}


@pytest.mark.parametrize(
    ("names", "body"),
    [
        (ChatParams.__annotations__, ChatBody),
        (CompletionCreateParamsBase.__annotations__, CompletionBody),
        (ResponseCreateParamsBase.__annotations__, ResponsesBody),
        (MessageCreateParamsBase.__annotations__, MessagesBody),
        (ollama.Options.model_fields, ReplyFields),
        (ollama._types.GenerateRequest.model_fields, GenerateBody),
    ],
    ids=range(6),
)
def test_every_field_that_the_sdks_can_send_is_declared_or_known_to_be_harmless(names, body):
    assert names and set(names) - body.names() - HARMLESS == set()


def engine_request(server, path, **fields):
    response = server.http.post(path, json=ROUTES[path] | {"stream": False} | fields)
    assert response.status_code == 200, response.text
    return replace(server.engine.jobs[-1].request, matcher=None)


def spellings(name):
    return getattr(ReplyFields.model_fields[name].validation_alias, "choices", [name])


@pytest.mark.parametrize("path", ROUTES)
def test_every_shared_field_takes_effect_under_every_name_on_every_route(server, path):
    plain = engine_request(server, path)
    names = ReplyFields.model_fields.keys() - UNBUILT.keys() - {"stop", "options"}
    if path == "/infill":  # which has no reasoning
        names -= THINKING.keys()
    elif path == "/v1/completions":  # nor a template
        names -= {"chat_template_kwargs"}
    for name in names:
        usual = 2 if int in get_args(ReplyFields.model_fields[name].annotation) else 0.5
        value = (VALUES | THINKING | {"controls": "checkpoint" if plain.tags else "agent"}).get(name, usual)
        for spelling in spellings(name):
            if spelling not in ROUTES[path] and ROUTES[path].keys().isdisjoint(spellings(name)):
                assert engine_request(server, path, **{spelling: value}) != plain, spelling
            if path == "/api/chat":
                assert engine_request(server, path, options={spelling: value}) != plain, spelling


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("name", spellings("stop"))
def test_stop_strings_work_on_every_route(server, path, name):
    server.engine.say("</think>Yes; never")
    reply = server.http.post(path, json=ROUTES[path] | {"stream": False, name: ";"}).text
    assert "Yes" in reply and "never" not in reply


@pytest.mark.parametrize("path", ROUTES)
def test_a_field_that_is_not_built_is_refused_by_name_unless_it_asks_for_nothing(server, path):
    neutral = {"mirostat": 0, "dry_multiplier": 0.0, "min_tokens": 0, "typical_p": 1.0, "lora": []}
    harmless = {"user": "a", "num_gpu": 9, "dry_base": 1.75, "never_heard_of": {}}
    assert engine_request(server, path, **neutral, **harmless) == engine_request(server, path)
    for name in neutral:
        for fields in [{name: 2}, *([{"options": {name: 2}}] if path.startswith("/api") else [])]:
            refusal = server.http.post(path, json=ROUTES[path] | fields)
            assert refusal.status_code == 400 and f"{name}: this value is not supported" in refusal.text


@pytest.mark.parametrize("path", ROUTES)
def test_a_whole_number_may_be_written_as_a_float(server, path):
    assert engine_request(server, path, top_k=20.0) == engine_request(server, path, top_k=20)
    assert server.http.post(path, json=ROUTES[path] | {"top_k": 20.5}).status_code == 400


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_a_role_may_be_in_any_case(server, path):
    loud = [{"role": "USER", "content": "Hello"}]
    assert engine_request(server, path, messages=loud, input=loud) == engine_request(server, path)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/infill"])
def test_a_limit_of_nothing_only_fills_the_cache(server, path):
    reply = server.http.post(path, json=ROUTES[path] | {"n_predict": 0})
    assert reply.status_code == 200 and "Hm" not in reply.text
    assert server.engine.jobs[0].request.sampling.max_tokens == 1


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"repeat_penalty": 1.1}, (1.1, 64)),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, (1.1, -1)),
        ({"repeat_penalty": 0}, (1, None)),
        ({}, (None, None)),
    ],
)
def test_a_penalty_is_read_as_ollama_reads_it(server, options, wanted):
    sampling = engine_request(server, "/api/chat", options=options).sampling
    assert (sampling.repetition_penalty, sampling.repeat_last_n) == wanted


def test_an_editors_samplers_switch_the_other_defaults_off(server):
    sampling = engine_request(server, "/infill", samplers=["top_k", "top_p", "infill"], min_p=0.1).sampling
    assert (sampling.presence_penalty, sampling.repetition_penalty, sampling.temperature) == (0, 1, 1)
    assert (sampling.top_k, sampling.min_p) == (None, 0.1)
