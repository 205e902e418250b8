"""The Messages protocol, through the official client."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from clover_serve.core import Failed
from clover_serve.util.errors import RequestError, UnavailableError
from tests.support.matching import accepts
from tests.support.scripted_engine import BASH, BASH_SCHEMA, CALL, HELLO, chat, prompt_text, sent_events

TOOL = {"name": "bash", "input_schema": BASH_SCHEMA}
ADAPTIVE = {"type": "adaptive"}
BODY = {"model": "m", "messages": HELLO, "max_tokens": 99}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def client(running):
    with anthropic.Anthropic(
        base_url=running.base_url.removesuffix("/v1"),
        api_key="none",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


def ask(client, stream=False, **options):
    if not stream:
        return client.messages.create(**BODY | options)
    with client.messages.stream(**BODY | options) as events:
        return events.get_final_message()


@both_ways
def test_a_message_has_thinking_text_calls_and_usage(server, client, stream):
    server.engine.cached = 5
    server.engine.say(f"Hm.\n</think>\n\nSo é.\n\n{CALL}\n{CALL}")
    message = ask(
        client, stream, thinking=ADAPTIVE, tools=[TOOL, {"type": "web_search_20250305", "name": "web"}]
    )
    thought, text, *calls = message.content
    assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "So é.")
    assert [(call.name, call.input) for call in calls] == [("bash", {"c": "ls é", "t": 30})] * 2
    assert len({call.id for call in calls}) == 2
    usage, prompt = message.usage, server.engine.jobs[0].request.prompt
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(prompt) - 5, 5)
    assert usage.output_tokens == len(server.engine.tokens)
    assert '"web"' not in prompt_text(server)


def test_events_and_replies_fit_the_clients_own_types(server):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    body = BODY | {"tools": [TOOL], "thinking": ADAPTIVE}
    Message.model_validate(server.http.post("/v1/messages", json=body).json())
    events = sent_events(server.http.post("/v1/messages", json=body | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    edges = [(event["type"], event["index"]) for event in events if "index" in event and "delta" not in event]
    assert edges == [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]


def test_its_own_output_sent_back_is_the_same_prompt_as_in_chat(server, client):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    content = ask(client, thinking=ADAPTIVE, tools=[TOOL]).content
    answer = [
        {
            "type": "tool_result",
            "tool_use_id": content[-1].id,
            "content": [{"type": "image"}],
            "is_error": True,
        },
        {"type": "text", "text": "Go on."},
    ]
    history = [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": answer}]
    options = {"messages": history, "system": "Be brief.", "thinking": ADAPTIVE, "tools": [TOOL]}
    ask(client, **options)
    turn = chat(server, tools=[BASH]).choices[0].message
    after = [
        {"role": "tool", "content": ["Error: ", {"type": "image"}]},
        {"role": "user", "content": "Go on."},
    ]
    chat(server, [{"role": "system", "content": "Be brief."}, *HELLO, turn, *after], tools=[BASH])
    prompt = server.engine.jobs[1].request.prompt
    assert prompt == server.engine.jobs[3].request.prompt
    assert client.messages.count_tokens(model="m", **options).input_tokens == len(prompt)


@both_ways
@pytest.mark.parametrize(
    ("text", "finish", "expected"),
    [
        ("One.", "stop", ("end_turn", None)),
        ("One. END two", None, ("stop_sequence", "END")),
        (f"One.{CALL[:44]}", "length", ("max_tokens", None)),
    ],
    ids=["end", "stop", "cut"],
)
def test_the_stop_reason_says_why_the_reply_ended(server, client, stream, text, finish, expected):
    server.engine.say(text, finish)
    message = ask(client, stream, stop_sequences=["never", "END"], tools=[TOOL])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One.", *expected)
    assert stream or len(message.content) == 1


@pytest.mark.parametrize(
    ("options", "off", "budget"),
    [
        ({}, True, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, True, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, False, (50, 511)),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "low"}}, False, (1024, 511)),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "high"}}, False, None),
    ],
)
def test_thinking_is_off_unless_asked_for(server, client, options, off, budget):
    ask(client, **options)
    request = server.engine.jobs[0].request
    assert (request.thinking_off, request.thinking_budget, request.sampling.max_tokens) == (off, budget, 99)


def test_a_last_assistant_message_is_continued(server, client):
    server.engine.say(" blue.")
    message = ask(
        client, messages=[*HELLO, {"role": "assistant", "content": "<think> It is"}], thinking=ADAPTIVE
    )
    assert prompt_text(server).endswith("assistant\n<think>\n\n</think>\n\n<think> It is")
    assert server.engine.jobs[0].request.prompt.count(510) == 1
    assert message.content[0].text == " blue."


@pytest.mark.parametrize(
    ("options", "allowed", "refused"),
    [
        ({"tool_choice": {"type": "any"}}, f"{CALL}\n{CALL}", "Hi."),
        ({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, CALL, f"{CALL}\n{CALL}"),
        ({"tool_choice": {"type": "tool", "name": "bash"}}, CALL, "Hi."),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "integer"}}}}, "7", "Hi."),
    ],
    ids=range(4),
)
def test_a_forced_call_or_format_becomes_a_grammar(server, client, options, allowed, refused):
    ask(client, tools=[TOOL], **options)
    assert accepts(server.engine.jobs[0].request.grammar, allowed)
    assert not accepts(server.engine.jobs[0].request.grammar, refused)


def test_a_block_of_a_new_type_may_hold_anything(server, client):
    ask(client, messages=[{"role": "user", "content": [{"type": "new", "content": {}, "text": 1, "id": []}]}])
    assert "You cannot see the part of the type 'new'" in prompt_text(server)


@pytest.mark.parametrize(
    ("refusal", "status", "kind"),
    [
        (RequestError("prompt is too long: 9 tokens > 8 maximum"), 400, "invalid_request_error"),
        (UnavailableError("The engine has stopped."), 503, "overloaded_error"),
    ],
)
def test_a_refusal_has_this_protocols_shape(server, client, refusal, status, kind):
    server.engine.refusal = refusal
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(client, stream=True)
    assert caught.value.status_code == status
    assert caught.value.body == {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def test_so_do_a_bad_field_and_an_unknown_path(server):
    assert server.http.post("/v1/messages", json={"messages": HELLO}).json()["error"] == {
        "type": "invalid_request_error",
        "message": "max_tokens: Field required.",
    }
    assert server.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


def test_text_that_is_held_back_does_not_stop_the_pings(server, monkeypatch):
    monkeypatch.setattr(server.manager, "keep_alive_seconds", 0.01)
    server.engine.say(CALL, finish=None)  # inside the reasoning, so it is held until its meaning is known
    body = BODY | {"stream": True, "thinking": ADAPTIVE, "tools": [TOOL]}
    with server.http.stream("POST", "/v1/messages", json=body) as response:
        names = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event"))
        assert [next(names) for _ in range(3)] == ["message_start", "ping", "ping"]


def test_a_failure_in_a_stream_raises_in_the_client(server, client):
    server.engine.say("", finish=None)
    with client.messages.stream(**BODY) as events:
        server.engine.jobs[0].listener(Failed("out of memory"))
        with pytest.raises(anthropic.APIStatusError, match="out of memory"):
            events.until_done()
