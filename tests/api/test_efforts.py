"""Templates that differ from Clover's in how they think, as those of the dense models do."""

import pytest

from clover_serve.chat.conversation import Conversation, Message, ToolCall
from clover_serve.chat.template import ChatTemplate
from tests.support.scripted_engine import HELLO, TOKENIZER, prompt_text

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TURNS += "<|im_start|>assistant\n"
WITH_LEVELS = (
    "{% set level = reasoning_effort | default('xhigh') %}"
    "{% if level not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such level') }}{% endif %}"
    "Level {{ level }}. " + TURNS + "<think>\n"
)
OFF_BY_DEFAULT = TURNS + "<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}"
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
)


@pytest.mark.parametrize(
    ("effort", "level", "limit"),
    [
        (None, "xhigh", None),
        ("minimal", "low", 256),
        ("low", "low", None),
        ("high", "xhigh", None),
        ("max", "xhigh", None),
    ],
)
def test_a_template_with_levels_gets_the_nearest_to_the_requests(server, serve_with, effort, level, limit):
    serve_with(template=ChatTemplate(WITH_LEVELS, TOKENIZER))
    server.http.post("/v1/chat/completions", json={"messages": HELLO, "reasoning_effort": effort})
    budget = server.engine.jobs[0].request.thinking_budget
    assert prompt_text(server).startswith(f"Level {level}.") and (budget and budget.tokens) == limit


@pytest.mark.parametrize(
    ("source", "thinks"), [(WITH_LEVELS, True), (OFF_BY_DEFAULT, False), (TURNS, False)], ids=range(3)
)
def test_health_says_whether_the_model_thinks(server, serve_with, source, thinks):
    serve_with(template=ChatTemplate(source, TOKENIZER))
    assert server.http.get("/health").json()["thinking"] is thinks


def test_a_template_that_drops_old_reasoning_costs_only_the_last_turn():
    template, calls = ChatTemplate(FORGETFUL, TOKENIZER), (ToolCall("read", {}),)
    first = Message("user", "One"), Message("assistant", "A", "Hm.")
    loop = Message("user", "Two"), Message("assistant", "", "Hm.", calls), Message("tool", "B")
    before = template.encode(Conversation((*first, *loop)))
    after = template.encode(
        Conversation((*first, *loop, Message("assistant", "C"), Message("user", "Three")))
    )
    shared = max(at for at in before.restore_positions if before.tokens[:at] == after.tokens[:at])
    assert shared < before.restore_positions[-1]
    assert TOKENIZER.decode(before.tokens[shared:]).startswith("<|im_start|>user\nTwo")
