import json
from dataclasses import replace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.api.exchange import MAX_BODY_BYTES
from clover_serve.api.openai.chat import ChatBody
from clover_serve.errors import RequestError
from tests.api.scripted import HELLO, scripted_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {"messages": HELLO, "prompt": "Hello"}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"n": 2}, "n"),
        (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"decode": "fast"}, "decode"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, True]}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, path, fields, param):
    response = server.http.post(path, json=GOOD | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert not server.engine.jobs


def test_an_unsupported_option_may_be_sent_at_its_default(server):
    defaults = {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "echo": False, "suffix": ""}
    assert server.http.post(COMPLETIONS, json=GOOD | defaults).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff\xfe\xff", b"[" * 100_000),
        b'{"messages": [{"role": "user"}], "temperature": NaN}',
        b'{"messages": [{"role": "user"}], "temperature": 1e999}',
        b'{"messages": [{"role": "user"}], "chat_template_kwargs": {"a": %s}}' % (b"[" * 500 + b"]" * 500),
    ],
    ids=range(8),
)
def test_a_malformed_body_is_a_400(server, body):
    response = server.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_over_the_limit_is_a_413(server):
    assert server.http.post(CHAT, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


INNER = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "arguments",
    "parameters",
    "tool_calls",
    "\ud800",
]
values = st.recursive(
    st.sampled_from([None, True, 0, -1, 10**400, 0.5, "", "user", "assistant", "function", "{", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER), inner, max_size=3),
    max_leaves=8,
)
bodies = st.dictionaries(st.sampled_from([*ChatBody.model_fields, "prompt", "n"]), values, max_size=2) | (
    st.dictionaries(st.sampled_from(INNER), values).map(lambda m: {"messages": [m | {"role": "assistant"}]})
)


@settings(max_examples=300)
@given(path=st.sampled_from([CHAT, COMPLETIONS]), fields=bodies)
def test_no_body_gives_a_500(running, path, fields):
    running.engine.reset()
    assert running.http.post(path, content=json.dumps(GOOD | fields)).status_code in (200, 400)


def test_the_engines_refusal_comes_before_the_stream(server):
    message = "prompt is too long: 9 tokens > 8 maximum"
    server.engine.refusal = RequestError(message, param="prompt", code="context_length_exceeded")
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert (caught.value.code, caught.value.body["message"]) == ("context_length_exceeded", message)


def test_without_a_template_only_completions_answer(server, monkeypatch):
    monkeypatch.setattr(server.service, "served", replace(server.service.served, template=None))
    assert "no chat template" in server.http.post(CHAT, json=GOOD).json()["error"]["message"]
    assert server.http.post(COMPLETIONS, json=GOOD).status_code == 200


@pytest.mark.parametrize("path", ["/api/v1/models", "/api/tags", "/v1/props", "/props", "/version"])
def test_probes_for_other_servers_get_a_404(server, path):
    response = server.http.get(path)
    assert (response.status_code, list(response.json())) == (404, ["error"])


def test_the_key_guards_every_route_but_health():
    with scripted_server(api_key="sesame") as server:
        wrong = [{}, {"authorization": "Bearer no"}, {"authorization": "sesame"}, {"x-api-key": b"\xe9"}]
        right = [{"authorization": "bearer sesame"}, {"authorization": "Bearer no", "x-api-key": "sesame"}]
        for method, path in [
            ("POST", CHAT),
            ("POST", COMPLETIONS),
            ("GET", "/v1/models"),
            ("GET", "/v1/models/a"),
        ]:
            statuses = [
                server.http.request(method, path, json=GOOD, headers=h).status_code for h in wrong + right
            ]
            assert statuses == [401, 401, 401, 401, 200, 200]
        assert server.http.get("/health").status_code == 200
