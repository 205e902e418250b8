"""The Responses protocol, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from clover_serve.api.protocols.openai.store import ResponseStore
from clover_serve.core import Failed
from clover_serve.util.errors import RequestError
from tests.support.matching import accepts
from tests.support.scripted_engine import BASH, CALL, HELLO, TOKENIZER, chat, prompt_text, sent_events
from tests.support.serving import wait_for

FUNCTION = {"type": "function", **BASH["function"], "strict": False}
GROUP = {"type": "namespace", "name": "shell", "description": "Runs things.", "tools": [FUNCTION]}
both_ways = pytest.mark.parametrize("stream", [False, True])


def respond(server, stream=False, **options):
    options = {"model": "m", "input": "Hello"} | options
    if not stream:
        return server.client.responses.create(**options)
    with server.client.responses.stream(**options) as events:
        return list(events)[-1].response


@both_ways
def test_a_response_has_reasoning_text_calls_and_usage(server, stream):
    server.engine.cached = 5
    server.engine.say(f"Hm.\n</think>\n\nSo é.\n\n{CALL}\n{CALL}")
    response = respond(server, stream, tools=[FUNCTION, {"type": "web_search"}])
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "So é.")
    assert [(call.name, call.arguments) for call in calls] == [("bash", '{"c": "ls é", "t": 30}')] * 2
    assert len({call.call_id for call in calls if call.call_id.isalnum()}) == 2
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        len(server.engine.jobs[0].request.prompt),
        5,
    )
    assert usage.output_tokens_details.reasoning_tokens == len(TOKENIZER.encode("Hm.\n</think>"))


def test_events_and_replies_fit_the_clients_own_types(server):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    body = {"input": "Hello", "tools": [GROUP]}
    Response.model_validate(server.http.post("/v1/responses", json=body).json())
    events = sent_events(server.http.post("/v1/responses", json=body | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    texts = [
        "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]) for item in done
    ]
    assert texts == ["Hm.", "So.", done[2]["arguments"]]


def test_its_own_output_sent_back_is_the_same_prompt_as_in_chat(server):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    output = respond(server, tools=[FUNCTION]).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "a.py"}
    history = [
        {"role": "user", "content": "Hello"},
        *output,
        {"type": "web_search_call", "input": {}},
        result,
    ]
    respond(server, input=history, instructions="Be brief.", tools=[FUNCTION])
    turn = chat(server, tools=[BASH]).choices[0].message
    messages = [
        {"role": "system", "content": "Be brief."},
        history[0],
        turn,
        {"role": "tool", "content": "a.py"},
    ]
    chat(server, messages, tools=[BASH])
    assert server.engine.jobs[1].request.prompt == server.engine.jobs[3].request.prompt


@pytest.mark.parametrize("written", ["shell__bash", "bash"])
def test_a_call_into_a_namespace_carries_it_back(server, written):
    server.engine.say(f"</think>{CALL.replace('bash', written).replace('ls é', '1')}")
    (call,) = respond(server, tools=[GROUP]).output
    assert (call.namespace, call.name, call.arguments) == ("shell", "bash", '{"c": "1", "t": 30}')
    assert '"name": "shell__bash"' in prompt_text(server)
    assert "Runs things." in prompt_text(server)


def test_two_namespaces_may_hold_the_same_name(server):
    server.engine.say(f"</think>{CALL.replace('bash', 'other__bash')}\n{CALL}")
    calls = respond(server, tools=[GROUP, GROUP | {"name": "other"}, FUNCTION]).output
    assert [(call.namespace, call.name) for call in calls] == [("other", "bash"), (None, "bash")]


@both_ways
def test_a_custom_tool_takes_free_text(server, stream):
    text = "<tool_call>\n<function=patch>\n<parameter=input>\n*** a\n</parameter>\n</function>\n</tool_call>"
    server.engine.say(f"</think>{text}")
    (call,) = respond(server, stream, tools=[{"type": "custom", "name": "patch"}]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "*** a")
    respond(
        server,
        input=[call.model_dump(), {"type": "custom_tool_call_output", "output": [{"type": "input_image"}]}],
    )
    assert text in prompt_text(server)
    assert "[You cannot see the image that was attached here" in prompt_text(server)


def test_a_cut_call_is_closed_as_incomplete_and_cannot_be_run(server):
    server.engine.say(f"</think>{CALL}\n{CALL[:44]}", finish="length")
    events = sent_events(
        server.http.post("/v1/responses", json={"input": "a", "tools": [FUNCTION], "stream": True})
    )
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert (kinds.count("output_item.added"), kinds.count("output_item.done"), kinds[-1]) == (
        2,
        2,
        "incomplete",
    )
    assert events[-2]["item"]["status"] == "incomplete"
    with pytest.raises(json.JSONDecodeError):
        json.loads(events[-2]["item"]["arguments"])
    response = respond(server, tools=[FUNCTION])
    assert (response.incomplete_details.reason, len(response.output)) == ("max_output_tokens", 1)


def test_options_reach_the_engine(server):
    class Count(BaseModel):
        n: int

    server.engine.say('</think>{"n": 3}')
    options = {"max_output_tokens": 9, "temperature": 0.5, "reasoning": {"effort": "minimal"}}
    assert (
        server.client.responses.parse(model="m", input="a", text_format=Count, **options).output_parsed.n == 3
    )
    request = server.engine.jobs[0].request
    assert (request.sampling.max_tokens, request.sampling.temperature, request.thinking_budget) == (
        9,
        0.5,
        (256, 511),
    )
    assert accepts(request.grammar, '</think>{"n": 3}')
    assert not accepts(request.grammar, '</think>{"m": 3}')
    respond(
        server, tools=[GROUP], tool_choice={"type": "function", "name": "bash"}, reasoning={"effort": "none"}
    )
    assert accepts(server.engine.jobs[1].request.grammar, CALL.replace("bash", "shell__bash"))


def test_a_silent_stream_gets_real_events_and_then_its_failure(server, monkeypatch):
    monkeypatch.setattr(server.manager, "keep_alive_seconds", 0.01)
    server.engine.say("", finish=None)
    with server.client.responses.stream(model="m", input="a") as events:
        assert [next(events).type for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]
        server.engine.jobs[0].listener(Failed("out of memory"))
        last = list(events)[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "out of memory")


def test_a_failure_before_any_byte_is_a_500(server):
    server.engine.say("", finish=None)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(respond, server)
        wait_for(lambda: server.engine.jobs)[0].listener(Failed("out of memory"))
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            reply.result()


@both_ways
def test_a_stored_response_is_continued_as_if_its_history_had_been_sent(server, stream):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    first = respond(server, stream, tools=[FUNCTION], instructions="Not carried over.")
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "a b"}]
    second = respond(server, stream, tools=[FUNCTION], input=result, previous_response_id=first.id)
    third = respond(server, stream, input="More", previous_response_id=second.id)
    continued = prompt_text(server)
    assert (third.previous_response_id, third.store) == (second.id, True)

    def history(sent):
        return [*HELLO, *map(sent, first.output), *result, *map(sent, second.output), {"content": "More"}]

    for sent in (lambda item: item.model_dump(), lambda item: {"type": "item_reference", "id": item.id}):
        respond(server, input=history(sent))
        assert prompt_text(server) == continued
    assert continued.count("<function=bash>") == 2


def test_a_stored_response_is_read_back_listed_and_deleted(server):
    responses = server.client.responses
    first = respond(server)
    second = respond(server, input="More", previous_response_id=first.id)
    assert responses.retrieve(second.id) == second
    items = list(responses.input_items.list(second.id, limit=3))
    assert [item.content[0].text for item in items] == ["More", "Hi.", "Hm.", "Hello"]
    assert list(responses.input_items.list(second.id, order="asc")) == items[::-1]
    responses.delete(first.id)
    for gone in (first, respond(server, store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            respond(server, previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="not stored"):
            respond(server, input=[{"type": "item_reference", "id": gone.output[0].id}])
    assert respond(server, previous_response_id=second.id).status == "completed"


def test_the_store_keeps_the_recently_used_within_its_bound():
    store = ResponseStore(limit=4500)

    def put(id_, size=1000):
        store.put({"id": id_, "output": []}, json.dumps([{"content": "a" * size}]))

    def holds(id_):
        with suppress(RequestError):
            return store.history(id_, [])

    for id_ in "abc":
        put(id_)
    assert holds("a")
    put("d")
    put("e", size=3000)  # it would push out all the rest
    assert [id_ for id_ in "abcde" if holds(id_)] == ["a", "c", "d"]
