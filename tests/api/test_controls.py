"""Which controls a request gets, and what they mean for thinking."""

import logging

import pytest

from clover_serve.core import Fences, ReplyTags
from clover_serve.frontend.defaults import RequestDefaults
from tests.support.scripted_engine import BASH, BASH_SCHEMA, CALL, HELLO, TOKENIZER, sent_events

FENCES = Fences(TOKENIZER.fence_marks, TOKENIZER.spelling)
THINKING, ANSWERING = (ReplyTags(on, 511, 506, 507, FENCES) for on in (True, False))
MESSAGE = {"messages": HELLO, "max_tokens": 4096, "tools": [{"name": "bash", "input_schema": BASH_SCHEMA}]}


def request_of(server, route, body):
    server.http.post(route, json=body).raise_for_status()
    return server.engine.jobs[-1].request


@pytest.mark.parametrize(
    ("route", "body", "tags"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, THINKING),
        ("/v1/chat/completions", {"messages": HELLO, "reasoning_effort": "none"}, ANSWERING),
        ("/v1/chat/completions", {"messages": HELLO, "controls": "checkpoint"}, None),
        ("/v1/chat/completions", {"messages": HELLO, "accept": "threshold"}, None),
        ("/v1/chat/completions", {"messages": HELLO, "accept": "threshold", "controls": "agent"}, THINKING),
        ("/v1/responses", {"input": "Hi"}, THINKING),
        ("/v1/responses", {"input": "Hi", "controls": "checkpoint"}, None),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}, ANSWERING),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9, "controls": "checkpoint"}, None),
        ("/v1/completions", {"prompt": "Hi"}, None),
        ("/v1/completions", {"prompt": "Hi", "controls": "agent"}, ANSWERING),
        ("/v1/completions", {"prompt": "Hi<think>\n", "controls": "agent"}, THINKING),
    ],
)
def test_chat_gets_the_agent_controls_and_raw_text_the_checkpoints(server, route, body, tags):
    assert request_of(server, route, body).tags == tags


def test_the_flag_is_the_default_and_a_request_overrides_it(server, serve_with):
    serve_with(controls="checkpoint")
    assert request_of(server, "/v1/chat/completions", {"messages": HELLO}).tags is None
    assert request_of(server, "/v1/messages", MESSAGE).thinking_off
    assert request_of(server, "/v1/messages", MESSAGE | {"controls": "agent"}).tags == THINKING


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_with_tools_thinks_unasked_and_unseen(server, stream):
    server.engine.say(f"Secret.\n</think>\n\n{CALL}")
    response = server.http.post("/v1/messages", json=MESSAGE | {"stream": stream})
    assert server.engine.jobs[-1].request.thinking_budget == (2048, 511)
    assert "Secret" not in response.text
    if stream:
        starts = [event for event in sent_events(response) if event["type"] == "content_block_start"]
        assert [(event["index"], event["content_block"]["type"]) for event in starts] == [(0, "tool_use")]
    else:
        assert [block["type"] for block in response.json()["content"]] == ["tool_use"]
    counted = server.http.post("/v1/messages/count_tokens", json=MESSAGE).json()["input_tokens"]
    assert counted == len(server.engine.jobs[-1].request.prompt)


@pytest.mark.parametrize(
    "change",
    [
        {"max_tokens": 4095},
        {"tools": []},
        {"thinking": {"type": "disabled"}},
        {"output_config": {"effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"controls": "checkpoint"},
    ],
)
def test_other_messages_do_not_think(server, change):
    assert request_of(server, "/v1/messages", MESSAGE | change).thinking_off


def test_the_log_says_once_what_tools_without_thinking_cost(server, serve_with, caplog):
    serve_with(warned=set())
    off = {"messages": HELLO, "reasoning_effort": "none"}
    with caplog.at_level(logging.WARNING):
        request_of(server, "/v1/chat/completions", off)
        request_of(server, "/v1/chat/completions", {"messages": HELLO, "tools": [BASH]})
        assert "25%" not in caplog.text
        for _ in range(2):
            assert request_of(server, "/v1/chat/completions", off | {"tools": [BASH]}).thinking_off
    assert caplog.text.count("25%") == 1


@pytest.mark.parametrize("defaults", [{"thinking_budget": 256}, {"reasoning_effort": "minimal"}])
def test_unasked_thinking_keeps_to_the_servers_own_budget(server, serve_with, defaults):
    serve_with(defaults=RequestDefaults(**defaults))
    assert request_of(server, "/v1/messages", MESSAGE).thinking_budget == (256, 511)
