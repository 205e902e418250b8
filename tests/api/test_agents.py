"""The requests in requests/, each held to its note."""

import json
import math
from pathlib import Path

import pytest

from clover_serve.chat.recall import MAX_CONVERSATIONS
from tests.support.matching import accepts
from tests.support.paths import shared
from tests.support.scripted_engine import TOKENIZER, prompt_text, sent_events

CASES = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted((Path(__file__).parent / "requests").glob("*.json"))
}
USER, SYSTEM, END = "<|im_start|>user\n", "<|im_start|>system\n", "<|im_end|>\n"
NEWLY_REFUSED = ("fault-image-for-text-model",)  # an answer about an image that was not seen is a wrong one
NEXT_TURN = "<|im_start|>assistant\n<think>\n"


def send(server, name, **changes):
    case = CASES[name]
    return server.http.post(case["path"], headers=case["headers"], json=case["body"] | changes)


def engine_request(server, name, **changes):
    assert send(server, name, **changes).status_code == 200
    return server.engine.jobs[-1].request


def test_every_reference_case_is_here():
    def essence(case):
        return case["path"], case["headers"], case["body"], case["expect"]["status"]

    for path in shared("cases/requests").glob("*.json"):
        assert essence(CASES[path.stem]) == essence(json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", CASES)
def test_each_recorded_request_is_answered(server, name):
    case, response = CASES[name], send(server, name)
    assert response.status_code == (400 if name in NEWLY_REFUSED else case["expect"]["status"])
    if not case["body"].get("stream"):
        return
    events = sent_events(response)
    prompt_tokens = len(server.engine.jobs[0].request.prompt)
    if case["path"] == "/v1/chat/completions":
        *chunks, usage, done = events
        assert len({chunk["id"] for chunk in (*chunks, usage)}) == 1
        assert chunks[0]["choices"][0]["delta"] == {"role": "assistant"}
        assert [reason for chunk in chunks if (reason := chunk["choices"][0]["finish_reason"])] == ["stop"]
        assert (usage["usage"]["prompt_tokens"], done) == (prompt_tokens, "data: [DONE]")
    elif case["path"] == "/v1/responses":
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
        assert events[-1]["response"]["usage"]["input_tokens"] == prompt_tokens
    else:
        assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
        assert events[0]["message"]["usage"]["input_tokens"] == prompt_tokens


@pytest.mark.parametrize(
    ("name", "passage"),
    [
        (
            "claude-code-tool-loop",
            f"{SYSTEM}You help with code.{END}{USER}Say hello.{END}{USER}The folder is",
        ),
        ("claude-code-tool-loop", f"hello\n</tool_response>{END}{USER}Plenty of tokens remain."),
        ("codex-tool-loop", f"{SYSTEM}You help with code.\n\nNo skills are installed.\nFiles are read-only."),
        ("codex-tool-loop", "<think>\nEcho will do.\n</think>\n\nLet me run it.<tool_call>\n<function=exec_"),
        ("codex-tool-loop", "</tool_call><tool_call>\n<function=goals__get_goal>\n"),
        ("codex-late-developer", f"Done.{END}{USER}Files may now be written.{END}"),
        ("fault-broken-arguments", "<function=bash>\n</function>"),
        ("fault-late-system", f"{SYSTEM}You help with code.\n\nBe brief.{END}"),
        ("fault-late-system", f"Hello.{END}{USER}The date changed.{END}{USER}Again."),
        ("fault-no-user-message", f"code.{END}{USER}{END}"),
        ("fault-trailing-assistant", f"Say hello.{END}{NEXT_TURN}$"),
        ("fault-unknown-block", "Again.\n\n[You cannot see the part of the type 'block_from_the_future'"),
        ("hermes-tool-loop", "<parameter=command>\necho héllo\n</parameter>\n<parameter=timeout>\n30\n"),
        ("opencode-invalid-call", "<function=invalid>"),
        ("pi-qwen-options", f"{SYSTEM}You help with code."),
        ("pi-tool-loop", "<think>\nEcho will do."),
    ],
)
def test_the_prompt_holds_what_the_note_says(server, name, passage):
    engine_request(server, name)
    assert passage in prompt_text(server) + "$"


def test_a_tools_result_adds_no_control_token(server):
    def controls(request):
        return [token for token in request.prompt if TOKENIZER.is_control(token)]

    name = "fault-control-tokens-in-result"
    *before, result = CASES[name]["body"]["messages"]
    plain = engine_request(server, name, messages=[*before, result | {"content": "text"}])
    assert controls(engine_request(server, name)) == controls(plain)


def test_a_named_tool_is_the_only_reply_allowed(server):
    grammar = engine_request(server, "fault-tool-choice-named").grammar
    assert accepts(grammar, "<tool_call>\n<function=status>\n</function>\n</tool_call>")
    bash = "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>"
    assert not accepts(grammar, bash)
    assert not accepts(grammar, "Hello.")


def test_tool_choice_none_bans_the_opening_tag(server):
    assert engine_request(server, "fault-tool-choice-none").sampling.logit_bias == ((506, -math.inf),)


def test_an_undeclared_choice_is_named(server):
    assert send(server, "fault-tool-choice-undeclared").json()["error"]["param"] == "tool_choice"


def test_count_tokens_counts_the_prompt_that_messages_would_send(server):
    counted = send(server, "claude-code-count-tokens").json()
    server.http.post("/v1/messages", json=CASES["claude-code-count-tokens"]["body"] | {"max_tokens": 1})
    assert counted == {"input_tokens": len(server.engine.jobs[0].request.prompt)}


def test_the_billing_fingerprint_does_not_change_the_prompt(server):
    header, *rest = CASES["claude-code-tool-loop"]["body"]["system"]
    other = [header | {"text": header["text"].replace("cch=00000", "cch=7f3a1")}, *rest]
    as_text = "\n".join(block["text"] for block in other)
    prompts = {
        engine_request(server, "claude-code-tool-loop", system=s).prompt for s in (other, as_text, rest)
    }
    assert len(prompts) == 1


@pytest.mark.parametrize(
    "name", [name for name in CASES if "loop" in name or "late" in name or "no-user" in name]
)
def test_each_turn_extends_the_prompt_before_it_up_to_its_last_mark(server, name):
    body = CASES[name]["body"]
    field = "input" if "input" in body else "messages"
    history = [*body[field], {"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]

    def is_assistants(item):
        return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")

    ends = [
        n for n in range(1, len(history)) if is_assistants(history[n]) and not is_assistants(history[n - 1])
    ]
    last = engine_request(server, name, **{field: history})
    for end in ends:
        earlier = engine_request(server, name, **{field: history[:end]})
        shared_length = earlier.restore_positions[-1]
        assert TOKENIZER.decode(earlier.prompt[shared_length:]) == "<|im_start|>assistant\n<think>\n"
        assert earlier.prompt[:shared_length] == last.prompt[:shared_length]


def test_openclaws_moving_message_starts_at_a_mark(server):
    *history, status = CASES["openclaw-tool-loop"]["body"]["messages"]
    first = engine_request(server, "openclaw-tool-loop")
    turn = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]
    second = engine_request(server, "openclaw-tool-loop", messages=[*history, *turn, status])
    mark = first.restore_positions[-2]
    assert TOKENIZER.decode(first.prompt[mark:]).startswith(f"{USER}Background")
    assert first.prompt[:mark] == second.prompt[:mark]


def test_a_title_request_thinks_only_briefly(server):
    assert engine_request(server, "opencode-title").thinking_budget == (1024, 511)


def test_codexs_compaction_keeps_the_prefix_and_cannot_call(server):
    loop = engine_request(server, "codex-tool-loop")
    server.engine.say("</think><tool_call>\n<function=exec_command>\n</function>\n</tool_call>")
    output = sent_events(send(server, "codex-compaction"))[-1]["response"]["output"]
    compaction = server.engine.jobs[-1].request
    shared_length = len(loop.prompt) - len(TOKENIZER.encode(NEXT_TURN))
    assert compaction.prompt[:shared_length] == loop.prompt[:shared_length]
    assert ([item["type"] for item in output], compaction.sampling.logit_bias) == (
        ["message"],
        ((506, -math.inf),),
    )


def test_tools_are_recalled_only_for_the_same_history_with_room_to_answer(server):
    def shows_tools(**changes):
        engine_request(server, "codex-compaction", **changes)
        return "<tools>" in prompt_text(server)

    loop = engine_request(server, "codex-tool-loop")
    history = CASES["codex-compaction"]["body"]["input"]
    filler = {"role": "user", "content": "1" * (server.engine.info.context - len(loop.prompt) - 100)}
    assert shows_tools()
    assert not shows_tools(prompt_cache_key="another")
    assert not shows_tools(input=[{"role": "developer", "content": "Other."}, *history[1:]])
    assert not shows_tools(input=[*history, filler])
    for key in range(MAX_CONVERSATIONS):
        engine_request(server, "codex-tool-loop", prompt_cache_key=str(key), input="Hi.", stream=False)
    assert not shows_tools()
