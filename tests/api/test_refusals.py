import json
import re
from dataclasses import replace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.api.protocols.anthropic.body import MessagesBody
from clover_serve.api.protocols.openai.chat import ChatBody
from clover_serve.api.protocols.openai.items import ResponsesBody
from clover_serve.chat.limits import MAX_BODY_BYTES, MAX_SCHEMA_BYTES, MAX_TOOLS, MAX_VALUES
from clover_serve.util.errors import BusyError, RequestError
from tests.support.scripted_engine import BASH, HELLO, TOKENIZER, scripted_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
POSTS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]
POSTS += ["/infill", "/api/chat", "/api/generate", "/api/show"]
MANY_TOOLS = [{"name": f"f{number}"} for number in range(600)]


def good(path):
    if path in (COMPLETIONS, "/api/generate", "/infill"):
        return {"prompt": "Hello", "input_prefix": "", "stream": False}
    return {"messages": HELLO, "input": "Hello", "max_tokens": 9, "tokens": [1]}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"n": 17}, "n"),
        (CHAT, {"logit_bias": {"a": 5}}, "logit_bias"),
        (CHAT, {"logit_bias": {"512": 5}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"tools": [BASH] * (MAX_TOOLS + 1)}, "tools"),
        (CHAT, {"tool_choice": "always"}, "tool_choice"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        (
            RESPONSES,
            {"tools": [{"name": "f", "parameters": {"title": "a" * MAX_SCHEMA_BYTES}}]},
            "tools[0].parameters",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": name, "tools": MANY_TOOLS} for name in "ab"]},
            "tools",
        ),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ("/tokenize", {"content": "a"}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"decode": "fast"}, "decode"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 16}, "prompt"),
        (COMPLETIONS, {"prompt": [[1] * 4000] * 13, "echo": True, "logprobs": 20}, "logprobs"),
        (COMPLETIONS, {"prompt": [1, True]}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, path, fields, param):
    response = server.http.post(path, json=good(path) | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert not server.engine.jobs


def test_an_unsupported_option_may_be_sent_at_its_default(server):
    defaults = {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "echo": False, "suffix": ""}
    assert server.http.post(COMPLETIONS, json=good(COMPLETIONS) | defaults).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff\xfe\xff", b"[" * 100_000),
        b'{"messages": [{"role": "user"}], "temperature": NaN}',
        b'{"messages": [{"role": "user"}], "temperature": 1e999}',
        b'{"messages": [{"role": "user"}], "chat_template_kwargs": {"a": %s}}' % (b"[" * 500 + b"]" * 500),
        b'{"messages": [{"role": "user"}], "a": [%s0]}' % (b"[]," * MAX_VALUES),
        '{"messages": [{"role": "user"}]}'.encode("utf-16"),
    ],
    ids=range(10),
)
def test_a_malformed_body_is_a_400(server, body):
    response = server.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("declared", [False, True])
def test_a_body_over_the_limit_is_a_413(server, declared):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert server.http.post(CHAT, content=body if declared else iter([body])).status_code == 413


def test_brackets_in_a_string_count_towards_no_limit(server):
    content = '\\"\\' + "[" * 200
    assert (
        server.http.post(CHAT, json={"messages": [{"role": "user", "content": content}]}).status_code == 200
    )


def test_a_vast_prompt_is_refused_from_a_sample(server, monkeypatch):
    read, encode = [], TOKENIZER._encode_quoted
    monkeypatch.setattr(TOKENIZER, "_encode_quoted", lambda text: read.append(len(text)) or encode(text))
    response = server.http.post(CHAT, json={"messages": [{"role": "user", "content": "the bees " * 400_000}]})
    assert 0 < sum(read) < 100_000
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert re.fullmatch(r"prompt is too long: \d+ tokens > 4096 maximum", response.json()["error"]["message"])


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_full_queue_is_a_429_that_says_when_to_return(server, path):
    server.engine.refusal = BusyError("The queue is full.", 7)
    response = server.http.post(path, json=good(path) | {"stream": True})
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert response.json()["error"]["type"] == "rate_limit_error"


INNER = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "arguments",
    "parameters",
    *("tool_calls", "input", "output", "schema", "format", "tools", "input_schema"),
    "\ud800",
]
values = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            0,
            -1,
            10**400,
            0.5,
            "",
            "user",
            "assistant",
            "function",
            "json_schema",
            "tool_use",
            "{",
            "\ud800",
        ]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER), inner, max_size=3),
    max_leaves=8,
)
FIELDS = sorted(
    {"prompt", "tokens", *ChatBody.model_fields, *ResponsesBody.model_fields, *MessagesBody.model_fields}
)
bodies = st.dictionaries(st.sampled_from(FIELDS), values, max_size=2) | (
    st.dictionaries(st.sampled_from(INNER), values).map(lambda m: {"messages": [m | {"role": "assistant"}]})
)


@settings(max_examples=300)
@given(path=st.sampled_from(POSTS), fields=bodies)
def test_no_body_gives_a_500(running, path, fields):
    running.engine.reset()
    assert running.http.post(path, content=json.dumps(good(path) | fields)).status_code in (200, 400)


def test_the_engines_refusal_comes_before_the_stream(server):
    message = "prompt is too long: 9 tokens > 8 maximum"
    server.engine.refusal = RequestError(message, param="prompt", code="context_length_exceeded")
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert (caught.value.code, caught.value.body["message"]) == ("context_length_exceeded", message)


def test_without_a_template_only_completions_answer(server, monkeypatch):
    monkeypatch.setattr(server.manager, "loaded", replace(server.manager.loaded, template=None))
    assert "no chat template" in server.http.post(CHAT, json=good(CHAT)).json()["error"]["message"]
    assert server.http.post(COMPLETIONS, json=good(COMPLETIONS)).status_code == 200


@pytest.mark.parametrize("path", ["/api/v1/models", "/v1/props", "/props", "/version"])
def test_probes_for_other_servers_get_a_404(server, path):
    response = server.http.get(path)
    assert (response.status_code, list(response.json())) == (404, ["error"])


def test_the_key_guards_every_route_but_health():
    with scripted_server(api_key="sesame") as server:
        wrong = [{}, {"authorization": "Bearer no"}, {"authorization": "sesame"}, {"x-api-key": b"\xe9"}]
        right = [{"authorization": "bearer sesame"}, {"authorization": "Bearer no", "x-api-key": "sesame"}]
        for method, path in [
            *(("POST", path) for path in POSTS),
            ("GET", "/v1/models"),
            ("GET", "/v1/models/a"),
            ("POST", "/chat/completions"),
            *(
                ("GET", path)
                for path in ("/models", "/tokenizer_info", "/api/tags", "/api/ps", "/api/version")
            ),
        ]:
            statuses = [
                server.http.request(method, path, json=good(path), headers=h).status_code
                for h in wrong + right
            ]
            assert statuses == [401, 401, 401, 401, 200, 200]
        assert server.http.get("/health").status_code == 200
