"""A request that is written in a less usual way gives what the usual way gives."""

import pytest

from tests.support.documents import file_part
from tests.support.scripted_engine import BASH, CALL, HELLO, prompt_text

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
SCHEMA, OFF = {"type": "integer"}, {"think": False}
BRIEF = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}
FUNCTION = BASH["function"]
NOTE = file_part(b"4711", "")


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def after(*turns):
    return {"messages": [*HELLO, *turns, *HELLO]}


def post(server, path, fields):
    return server.http.post(
        path, json={"messages": HELLO, "input": HELLO, "max_tokens": 9, "stream": False} | fields
    )


def custom(form):
    return {"tools": [{"type": "custom", "name": "a", "format": form}]}


DIGIT = {"syntax": "regex", "definition": "[0-9]"}
GROUP = {"tools": [{"type": "namespace", "name": "shell", "tools": [FUNCTION]}, {"name": "other"}]}
SAME = [
    (CHAT, {"system": "Be brief."}, BRIEF),
    (CHAT, {"instructions": "Be brief."}, BRIEF),
    (OLLAMA, {"system": "Be brief."} | BRIEF, BRIEF),
    (CHAT, {"options": {"num_ctx": 9, "top_k": 3}}, {"top_k": 3}),
    (CHAT, {"n_predict": -1}, {}),
    (OLLAMA, {"max_tokens": None, "options": {"num_predict": -5}}, {"max_tokens": -1}),
    (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, {"max_tokens": 0}),
    (CHAT, {"guided_json": "", "think": "", "structured_outputs": {"disable_fallback": False}}, {}),
    (CHAT, {"reasoning_effort": "off"}, OFF),
    (CHAT, {"thinking": "disabled"}, OFF),
    (CHAT, {"thinking": {"type": "DISABLED"}}, OFF),
    (CHAT, {"reasoning": {"enabled": True, "effort": "none"}}, OFF),
    (RESPONSES, {"reasoning": False}, OFF),
    (RESPONSES, {"reasoning": "low"}, {"reasoning": {"effort": "low"}}),
    (CHAT, {"json_schema": {"title": "a", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    (CHAT, {"json_schema": {"json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
    (CHAT, {"response_format": {"json_schema": {"schema": {"schema": SCHEMA}}}}, {"json_schema": SCHEMA}),
    (RESPONSES, custom(DIGIT), custom(DIGIT | {"type": "grammar"})),
    (RESPONSES, custom({"grammar": DIGIT}), custom(DIGIT | {"type": "grammar"})),
    (CHAT, {"tools": [{"type": "Function", "function": FUNCTION}]}, {"tools": [BASH]}),
    (CHAT, {"tools": [{"function": FUNCTION | {"execution": {}, "format": "json"}}]}, {"tools": [BASH]}),
    (MESSAGES, {"tools": [{"type": "", "name": "a"}]}, {"tools": [{"name": "a"}]}),
    (
        RESPONSES,
        GROUP | {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "shell"}]}},
        GROUP | {"tool_choice": {"type": "allowed_tools", "tools": [{"name": "bash"}]}},
    ),
    (
        CHAT,
        after(
            {"role": "assistant", "thinking": False, "tool_calls": [{"type": "call", "function": FUNCTION}]}
        ),
        after({"role": "assistant", "tool_calls": [BASH]}),
    ),
    (
        CHAT,
        after({"role": "assistant", "content": [{"type": "new"}, "A"]}),
        after({"role": "assistant", "parts": ["A"]}),
    ),
    (CHAT, user({"file": NOTE["file"]}), user(NOTE)),
    (CHAT, user({"type": "file", "file": {"file_data": "data:text/plain,47%311"}}), user(NOTE)),
    (CHAT, user({"total": 4711}), user('{"total": 4711}')),
    (MESSAGES, user({"type": "mcp_tool_result", "content": [{"text": "4711"}]}), user({"text": "4711"})),
    (RESPONSES, {"input": [{"type": "input_text", "text": "Hello"}, {"type": "new", "text": "a"}]}, {}),
    (
        RESPONSES,
        {"input": [*HELLO, {"type": "mcp_call", "output": "4711"}]},
        {"input": [*HELLO, {"type": "function_call_output", "output": "4711"}]},
    ),
    (
        MESSAGES,
        {"think": True, "messages": [*HELLO, {"role": "system", "output_config": {"effort": "low"}}]},
        {"think": "low"},
    ),
]


@pytest.mark.parametrize(("path", "unusual", "usual"), SAME, ids=range(len(SAME)))
def test_the_engine_gets_the_same_request(server, path, unusual, usual):
    for fields in (unusual, usual):
        assert (response := post(server, path, fields)).status_code == 200, response.text
    assert server.engine.jobs[0].request == server.engine.jobs[1].request


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a"}}, "whole history"),
        (CHAT, {"images": ["AAAA"]}, "in a message"),
        ("/api/generate", {}, "/api/chat"),
        (RESPONSES, {"text": {"type": "json_schema", "schema": SCHEMA}}, "text.format"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "not stored"),
        (RESPONSES, {"input": [{"role": "assistant", "tool_calls": [BASH]}]}, "function_call items"),
        (
            OLLAMA,
            {"messages": [*HELLO, {"role": "assistant", "content": "ye"}], "guided_choice": ["yes"]},
            "prefilled",
        ),
    ],
)
def test_what_would_be_lost_is_refused(server, path, fields, cause):
    refusal = post(server, path, fields)
    assert refusal.status_code == 400 and cause in refusal.text


def test_a_last_turn_with_thinking_is_continued(server):
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Bees"}]
    post(server, MESSAGES, {"think": True, "messages": [*HELLO, {"role": "assistant", "content": blocks}]})
    assert prompt_text(server).endswith("<think>\nHm.\n</think>\n\nBees")


@pytest.mark.parametrize(("items", "status"), [("[1, 2]", 200), ("[1, 1]", 400)])
def test_what_no_grammar_enforces_is_checked_outside_openais_loose_forms(server, items, status):
    unique = {"type": "array", "uniqueItems": True}
    server.engine.say(items)
    assert post(server, CHAT, OFF | {"guided_json": unique}).status_code == status
    assert (
        post(server, CHAT, OFF | {"response_format": {"type": "json_schema", "schema": unique}}).status_code
        == 200
    )
    server.engine.say(CALL.replace("30", items))
    tool = {"name": "bash", "input_schema": {"properties": {"c": {"type": "string"}, "t": unique}}}
    assert (
        post(server, MESSAGES, {"tools": [tool], "tool_choice": {"type": "tool", "name": "bash"}}).status_code
        == status
    )
    assert post(server, CHAT, OFF | {"tools": [tool], "tool_choice": "required"}).status_code == 200
