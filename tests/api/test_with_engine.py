"""What only the real engine can show: that the grammars bind in every mode, and that prompts hit the cache."""

import json

import jsonschema_rs
import pytest

from tests.api.test_agents import CASES
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import HELLO
from tests.support.serving import serve

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "legs": {"enum": [4, 6]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "bee", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def real():
    with serve("--model", CLOVER_MINI / "hf", "--context", 2048, "--dtype", "float32") as server:
        yield server


def answer(server, mode, **options):
    extras = {"decode": mode, "thinking_budget": 6} | ({"draft_width": 4} if mode == "spec" else {})
    # No penalty applies under a grammar, so random weights may fill each of its nine gaps with 41 spaces.
    reply = server.client.chat.completions.create(
        model="m", messages=HELLO, max_tokens=500, temperature=1, seed=1, extra_body=extras, **options
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens <= 10  # a character may have to end first
    assert (reply.timings["draft_n"] > 0) == (mode == "spec") or mode == "diffusion"
    return reply.choices[0]


@pytest.mark.parametrize("mode", ["causal", "spec", "diffusion"])
def test_a_model_with_random_weights_still_writes_the_json_and_the_call(real, mode):
    choice = answer(
        real, mode, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    )
    assert choice.finish_reason == "stop"
    jsonschema_rs.validate(SCHEMA, json.loads(choice.message.content))
    choice = answer(real, mode, tools=[TOOL], tool_choice=TOOL)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema_rs.validate(SCHEMA, json.loads(call.function.arguments))


def post(server, name, **changes):
    return server.http.post(CASES[name]["path"], json=CASES[name]["body"] | changes).json()


def test_the_same_prompt_twice_gives_the_same_reply_from_the_cache(real):
    first, second = (post(real, "fault-same-prompt-twice", return_token_ids=True) for _ in range(2))
    assert first["choices"] == second["choices"]
    assert 0 < second["usage"]["prompt_tokens_details"]["cached_tokens"] < second["usage"]["prompt_tokens"]


def test_a_huge_limit_is_clamped(real):
    assert post(real, "fault-huge-max-tokens", reasoning_effort="none", logit_bias={"505": 100})["choices"]


def test_codexs_compaction_is_served_from_the_cache(real):
    loop, compaction = (
        post(real, name, stream=False, max_output_tokens=1)["usage"]
        for name in ("codex-tool-loop", "codex-compaction")
    )
    assert compaction["input_tokens_details"]["cached_tokens"] > loop["input_tokens"] / 2
