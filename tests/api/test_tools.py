"""Every tool that a client runs reaches the model, wherever the request declares it, and every result its call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.chat.conversation import Message, ToolCall, renderable
from tests.support.matching import accepts
from tests.support.scripted_engine import BASH, BASH_SCHEMA, CALL, HELLO, chat, prompt_text, sent_events

FUNCTION = {"type": "function", **BASH["function"]}
OTHER = {"type": "function", "name": "other"}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "parameters": {"properties": {"c": {"type": "string"}}},
}


def patch(text):
    return (
        f"<tool_call>\n<function=patch>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )


def prompt_for(server, path, **body):
    server.http.post(path, json={"max_tokens": 9, "stream": False} | body).raise_for_status()
    return prompt_text(server)


@pytest.mark.parametrize(
    ("item", "tools"),
    [
        ({"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, []),
        ({"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, [FUNCTION]),
        ({"type": "tool_search_output", "execution": "server", "tools": [FUNCTION]}, []),
        ({"type": "configuration_update", "tools": {"replace": [FUNCTION]}}, [OTHER]),
        ({"type": "configuration_update", "tools": {"add": [FUNCTION], "remove": [OTHER]}}, [OTHER]),
    ],
    ids=range(5),
)
def test_an_item_changes_the_tools(server, item, tools):
    wanted = prompt_for(server, "/v1/responses", input=HELLO, tools=[FUNCTION])
    assert prompt_for(server, "/v1/responses", input=[item, *HELLO], tools=tools) == wanted


def test_a_block_changes_the_tools(server):
    bash = {"name": "bash", "input_schema": BASH_SCHEMA}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": bash}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "other"}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes}]
    wanted = prompt_for(server, "/v1/messages", messages=HELLO, tools=[bash])
    assert prompt_for(server, "/v1/messages", messages=messages, tools=[{"name": "other"}]) == wanted


def test_a_clients_search_for_tools_is_called_and_what_it_finds_can_be(server):
    server.engine.say(f"</think>{CALL.replace('bash', 'tool_search')}")
    [search] = server.client.responses.create(model="m", input=HELLO, tools=[SEARCH]).output
    assert (search.type, search.execution, search.arguments["c"]) == ("tool_search_call", "client", "ls é")
    found = {
        "type": "tool_search_output",
        "call_id": search.call_id,
        "execution": "client",
        "tools": [FUNCTION],
    }
    server.engine.say(f"</think>{CALL}")
    [call] = server.client.responses.create(model="m", input=[*HELLO, search, found], tools=[SEARCH]).output
    assert call.name == "bash" and '"name": "bash"' in prompt_text(server)
    assert "<function=tool_search>" in prompt_text(server) and "now call: bash" in prompt_text(server)


def test_a_custom_tool_is_called_and_remembered_in_a_chat(server):
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    server.engine.say(f"</think>{patch('*** a')}")
    message = chat(server, tools=tools).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", "*** a")
    *chunks, _ = sent_events(
        server.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools, "stream": True})
    )
    pieces = [each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert pieces[0]["type"] == "custom" and "".join(piece["custom"]["input"] for piece in pieces) == "*** a"
    chat(server, [*HELLO, message, {"role": "tool", "content": "Done."}], tools=tools)
    assert patch("*** a") in prompt_text(server)


DIGITS = {"syntax": "regex", "definition": "[0-9]{3}"}


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        ("/v1/responses", {"name": "patch", "format": {"type": "grammar", **DIGITS}}),
        (
            "/v1/chat/completions",
            {"custom": {"name": "patch", "format": {"type": "grammar", "grammar": DIGITS}}},
        ),
    ],
)
def test_a_custom_tools_grammar_is_shown_and_enforced(server, path, tool):
    assert "[0-9]{3}" in prompt_for(
        server, path, messages=HELLO, input=HELLO, tools=[tool | {"type": "custom"}]
    )
    grammar = server.engine.jobs[0].request.grammar
    assert accepts(grammar, f"</think>{patch('123')}") and not accepts(grammar, f"</think>{patch('Paris')}")


def test_a_go_clients_tool_with_an_empty_type_is_a_function(server):
    wanted = prompt_for(server, "/api/chat", messages=HELLO, tools=[BASH])
    assert prompt_for(server, "/api/chat", messages=HELLO, tools=[BASH | {"type": ""}]) == wanted


@pytest.mark.parametrize(
    ("path", "tool"),
    [("/v1/responses", {"type": "local_shell"}), ("/v1/messages", {"type": "bash_20250124", "name": "bash"})],
)
def test_a_built_in_tool_that_the_model_cannot_know_is_refused(server, path, tool):
    refusal = server.http.post(
        path, json={"messages": HELLO, "input": HELLO, "max_tokens": 9, "tools": [tool]}
    )
    assert refusal.status_code == 400 and "declare it as a function" in refusal.text


def test_ollamas_results_are_matched_by_their_tools_name(server):
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in ("sky", "clock")]}
    results = [
        {"role": "tool", "tool_name": name, "content": text}
        for name, text in [("clock", "noon"), ("sky", "sunny")]
    ]
    prompt = prompt_for(server, "/api/chat", messages=[*HELLO, calls, *results])
    assert prompt.index("sunny") < prompt.index("noon")


@given(st.permutations(range(5)), st.lists(st.booleans(), min_size=5, max_size=5))
def test_results_come_in_the_order_of_their_calls_whether_they_have_ids_or_names(order, by_id):
    calls = tuple(ToolCall(f"tool{at}", {}, f"id{at}") for at in range(5))
    results = [
        Message("tool", str(at), **({"call_id": f"id{at}"} if by_id[at] else {"tool_name": f"tool{at}"}))
        for at in order
    ]
    turns = renderable([Message("user"), Message("assistant", tool_calls=calls), *results])
    assert "".join(turn.content for turn in turns) == "01234"
