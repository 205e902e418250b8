"""Replies and events fit the SDKs' own types under strict validation, and hold what the specifications require."""

import json

import ollama
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted_engine import BASH, BASH_SCHEMA, CALL, HELLO, sent_events

FUNCTION = {"type": "function", "name": "bash", "parameters": BASH_SCHEMA}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (Message, RawMessageStreamEvent),
}
ADAPTERS = {path: [TypeAdapter(each) for each in pair] for path, pair in TYPES.items()}
REQUESTS = [
    ("/v1/chat/completions", {"messages": HELLO, "tools": [BASH], "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", {"messages": HELLO, "n": 2, "stream_options": {"include_usage": True}}),
    ("/v1/responses", {"input": "a", "tools": [FUNCTION], "reasoning": {"effort": "low"}}),
    ("/v1/responses", {"input": "a", "tools": [{"type": "custom", "name": "bash"}], "text": {}}),
    ("/v1/responses", {"input": "a", "text": {"format": FORMAT}}),
    (
        "/v1/messages",
        {
            "messages": HELLO,
            "max_tokens": 99,
            "thinking": {"type": "enabled"},
            "tools": [{"name": "bash", "input_schema": BASH_SCHEMA}],
        },
    ),
]
SCRIPTS = [(f"Hm.</think>Well.\n{CALL}", "stop"), (f"Hm.</think>{CALL[:44]}", "length"), ("Hm", "length")]


def replies(server, path, body):
    """Each whole reply and each event, with whether it is an event."""
    for script in SCRIPTS:
        server.engine.say(*script, width=9)
        yield False, server.http.post(path, json=body).json()
        events = sent_events(server.http.post(path, json=body | {"stream": True}))
        yield from ((True, event) for event in events if event != "data: [DONE]")


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_every_reply_and_event_fits_the_sdks_types(server, path, body):
    for is_event, reply in replies(server, path, body):
        ADAPTERS[path][is_event].validate_json(json.dumps(reply), strict=True)


@pytest.mark.parametrize(
    ("path", "kind"),
    [("chat", ollama.ChatResponse), ("generate", ollama.GenerateResponse), ("show", ollama.ShowResponse)],
)
def test_ollamas_replies_fit_its_clients_types(server, path, kind):
    server.engine.say(f"Hm.</think>Well.\n{CALL}")
    body = {"logprobs": True} | ({"messages": HELLO, "tools": [BASH]} if path == "chat" else {"prompt": "a"})
    lines = server.http.post(f"/api/{path}", json=body).raise_for_status().text.splitlines()
    assert [kind.model_validate_json(line, strict=True) for line in lines]


def test_a_completion_fits_the_sdks_type(server):
    reply = server.http.post("/v1/completions", json={"prompt": "a", "logprobs": 1})
    assert Completion.model_validate_json(reply.text, strict=True).choices[0].logprobs.tokens


def test_a_chat_reply_says_that_it_is_no_refusal(server):
    (choice,) = server.http.post("/v1/chat/completions", json=REQUESTS[0][1]).json()["choices"]
    assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None


def test_a_response_states_the_settings_that_were_used(server):
    body = {"input": "a", "tools": [FUNCTION], "top_p": 0.9, "reasoning": {"effort": "low"}}
    reply = server.http.post("/v1/responses", json=body).json()
    wanted = {
        "temperature": 0.5,  # the model's
        "top_p": 0.9,
        "presence_penalty": 0.25,
        "frequency_penalty": 0,
        "top_logprobs": 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
        "reasoning": {"effort": "low", "summary": None},
        "tools": [FUNCTION | {"description": None, "strict": False}],
    } | dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key"))
    assert {name: reply[name] for name in wanted} == wanted
    assert reply["completed_at"] >= reply["created_at"]


def test_a_response_has_its_usage_from_the_first_event(server):
    events = sent_events(server.http.post("/v1/responses", json={"input": "a", "stream": True}))
    first, last = (events[at]["response"]["usage"] for at in (0, -1))
    assert (first["input_tokens"], first["output_tokens"]) == (last["input_tokens"], 0)
