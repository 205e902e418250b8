"""The fields of llama.cpp, vLLM and Ollama take effect here too."""

import json

import pytest

from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, JsonFormat, RegexFormat
from clover_serve.frontend.defaults import NO_LIMIT
from clover_serve.frontend.inputs.messages import ChatFields
from tests.support.scripted_engine import HELLO

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 50},
}
SCHEMA = {"type": "boolean"}


def sent(server, path="/v1/chat/completions", **fields):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 200, response.text
    return server.engine.jobs[-1].request


def thinking(request):
    """False, True, or the most tokens."""
    return not request.thinking_off and (request.thinking_budget.tokens if request.thinking_budget else True)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"enable_thinking": False}, False),
        ({"enable_thinking": True}, True),
        ({"think": False}, False),
        ({"think": True}, True),
        ({"think": "low"}, 1024),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_thinking_is_switched_in_every_protocol(server, path, fields, wanted):
    assert thinking(sent(server, path, **fields)) == wanted


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking_budget_tokens": 10}, 10),
        ({"reasoning_effort": "low", "thinking_budget": -1}, True),
        ({"reasoning": False}, False),
        ({"reasoning": "off"}, False),
        ({"reasoning": "minimal"}, 256),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, 1024),
        ({"reasoning": {"max_tokens": 7}}, 7),
        ({"reasoning": {"max_tokens": 7}, "thinking_budget": 9}, 9),
        ({"reasoning": False, "reasoning_effort": "low"}, 1024),
        ({"enable_thinking": True, "reasoning_effort": "none"}, False),
    ],
)
def test_reasoning_is_read_and_the_protocols_own_field_wins(server, fields, wanted):
    assert thinking(sent(server, **fields)) == wanted


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"json_schema": SCHEMA}, JsonFormat(SCHEMA, param="json_schema")),
        ({"json_schema": {}}, JsonFormat({}, param="json_schema")),
        ({"guided_json": json.dumps(SCHEMA)}, JsonFormat(SCHEMA, param="guided_json")),
        ({"guided_choice": ["a", "b"]}, ChoiceFormat(("a", "b"))),
        ({"guided_regex": "a+"}, RegexFormat("a+")),
        ({"grammar": 'root ::= "a"'}, GrammarFormat('root ::= "a"')),
        ({"structured_outputs": {"choice": ["a"]}}, ChoiceFormat(("a",), "structured_outputs")),
        ({"structured_outputs": {"json": SCHEMA}}, JsonFormat(SCHEMA, param="structured_outputs")),
        ({"guided_choice": [1, 2.5, True]}, ChoiceFormat(("1", "2.5", "true"))),
        ({"json_schema": {"name": "a", "schema": SCHEMA}}, JsonFormat(SCHEMA, param="json_schema")),
        ({"response_format": {"json_schema": {"schema": SCHEMA}}}, JsonFormat(SCHEMA)),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, JsonFormat(SCHEMA)),
        (
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            JsonFormat(SCHEMA, best_effort=True),
        ),
        (
            {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
            JsonFormat(SCHEMA, param="guided_json"),
        ),
        ({"grammar": "", "response_format": {}}, None),
    ],
)
def test_an_output_format_is_read_under_each_name(fields, wanted):
    assert ChatFields.model_validate({"messages": HELLO, **fields}).chat_request().output_format == wanted


def test_minus_one_is_a_random_seed_and_no_limit(server):
    sampling = sent(server, seed=-1, max_tokens=-1, n=2).sampling
    assert (sampling.seed, sampling.max_tokens) == (None, NO_LIMIT)  # None would take the model's own limit
    assert sent(server, seed=-2).sampling.seed == -2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"think": {"a": 1}}, "think"),
        ({"think": "hard"}, "think"),
        ({"guided_choice": 5}, "guided_choice"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"grammar": 'root ::= ("a"'}, "grammar"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices"),
        ({"response_format": {"properties": {}}}, "response_format"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        ({"response_format": {"type": "json_object", "json_schema": SCHEMA}}, "response_format"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"json_schema": SCHEMA, "guided_json": {"type": "null"}}, "guided_json"),
    ],
)
def test_a_malformed_value_or_a_second_format_is_refused(server, fields, param):
    refusal = server.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)


def test_a_special_token_works_as_a_stop_string(server):
    server.engine.say("a<|im_start|>b")
    ask = {"prompt": "x", "stop": ["a!", "<|im_start|>"]}
    reply = server.http.post("/v1/completions", json=ask).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("a", "stop")
    assert reply["usage"]["completion_tokens"] == 2
    assert server.http.post("/v1/completions", json={"prompt": "x"}).json()["choices"][0]["text"] == "ab"
    ask = BODIES["/v1/messages"] | {"stop_sequences": ["<|im_start|>"]}
    reply = server.http.post("/v1/messages", json=ask).json()
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == ("a", "<|im_start|>")
