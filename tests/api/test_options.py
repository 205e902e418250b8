"""The options of Chat Completions that go beyond one plain reply, and the tokenizer's routes."""

import asyncio
import logging
import math
from dataclasses import replace

import pytest
from pydantic import BaseModel

from clover_serve.chat.parser import PlainParser
from clover_serve.core import BlockProgress, PrefillProgress, Request, Timings, Tokens
from clover_serve.frontend.generation import MAX_BACKLOG, Generation, GenerationError
from clover_serve.frontend.request import PreparedChoice
from clover_serve.util.errors import BusyError
from tests.support.matching import accepts
from tests.support.scripted_engine import BASH, CALL, HELLO, STOP, TOKENIZER, chat, prompt_text
from tests.support.serving import wait_for

OTHER = {"type": "function", "function": {"name": "other"}}
OTHER_CALL = "<tool_call>\n<function=other>\n</function>\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
def test_n_gives_separate_choices_and_counts_the_prompt_once(server, stream):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    options = {"model": "m", "messages": HELLO, "n": 3, "seed": 7, "tools": [BASH]}
    if stream:
        with server.client.chat.completions.stream(
            **options, stream_options={"include_usage": True}
        ) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = server.client.chat.completions.create(**options)
    assert [job.request.sampling.seed for job in server.engine.jobs] == [7, 8, 9]
    assert [
        (c.index, c.message.role, c.message.content, len(c.message.tool_calls)) for c in reply.choices
    ] == [(index, "assistant", "So.", 1) for index in range(3)]
    assert reply.usage.prompt_tokens == len(server.engine.jobs[0].request.prompt)
    assert reply.usage.completion_tokens == 3 * len(server.engine.tokens)


def test_a_refusal_of_one_copy_cancels_the_others(server, monkeypatch):
    submit = server.engine.submit

    def submit_once(request, listener):
        job = submit(request, listener)
        server.engine.refusal = BusyError("The queue is full.", 1)
        return job

    monkeypatch.setattr(server.engine, "submit", submit_once)
    assert server.http.post("/v1/completions", json={"prompt": "a", "n": 2}).status_code == 429
    assert [job.cancelled.is_set() for job in server.engine.jobs] == [True]


def test_logit_bias_passes_but_cannot_lift_the_ban_on_calls(server):
    chat(server, logit_bias={"7": -1.5, "506": 100}, tools=[BASH], tool_choice="none")
    assert dict(server.engine.jobs[0].request.sampling.logit_bias) == {7: -1.5, 506: -math.inf}


def test_effort_sets_a_budget_and_leaves_the_prompt_alone(server):
    for effort in ("low", "medium", "high"):
        chat(server, reasoning_effort=effort)
    chat(server, reasoning_effort="low", extra_body={"thinking_budget": 0})
    requests = [job.request for job in server.engine.jobs]
    assert [request.thinking_budget for request in requests] == [(1024, 511), (8192, 511), None, (0, 511)]
    assert len({request.prompt for request in requests}) == 1


@pytest.mark.parametrize(
    ("options", "allowed", "refused"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"response_format": {"type": "json_object"}}, CALL, "Hi."),
        ({"response_format": {"type": "json_object"}, "tool_choice": "none"}, "{}", CALL),
        ({"tool_choice": "required"}, f"{CALL}\n{OTHER_CALL}", "Hi."),
        ({"tool_choice": "required", "parallel_tool_calls": False}, CALL, f"{CALL}\n{CALL}"),
        ({"tool_choice": OTHER}, OTHER_CALL, CALL),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [OTHER]}}},
            "Hi.",
            CALL,
        ),
        (
            {"tools": [BASH | {"function": BASH["function"] | {"strict": True}}]},
            CALL,
            CALL.replace("30", "x"),
        ),
    ],
    ids=range(8),
)
def test_a_format_or_choice_becomes_a_grammar_over_the_same_prompt(server, options, allowed, refused):
    chat(server, **{"tools": [BASH, OTHER]} | options)
    chat(server, tools=options.get("tools", [BASH, OTHER]), tool_choice="none")
    constrained, free = (job.request for job in server.engine.jobs)
    assert (constrained.prompt, free.grammar) == (free.prompt, None)
    assert accepts(constrained.grammar, f"Hm.\n</think>\n\n{allowed}")
    assert not accepts(constrained.grammar, f"Hm.\n</think>\n\n{refused}")


def test_the_clients_parse_helper_gets_its_model(server):
    class Bee(BaseModel):
        name: str
        friend: "Bee | None"

    text = 'Hm.\n</think>\n\n{"name": "a", "friend": {"name": "b", "friend": null}}'
    server.engine.say(text)
    reply = server.client.chat.completions.parse(model="m", messages=HELLO, response_format=Bee)
    assert reply.choices[0].message.parsed.friend.name == "b"
    assert accepts(server.engine.jobs[0].request.grammar, text)


def test_progress_tells_drafts_from_other_tokens_and_shows_sketches(server):
    server.engine.say("", finish=None)
    digits, timings = TOKENIZER.encode("1234"), Timings(3, 1.0, 5, 2.0, 1, 4, 3)
    with chat(server, stream=True, reasoning_effort="none", extra_body={"return_progress": True}) as stream:
        (job,) = server.engine.jobs
        job.listener(BlockProgress((digits[0], None)))
        job.listener(Tokens((*digits, STOP), None, timings, "stop", (True, True, False, True, False)))
        _, block_progress, *chunks = stream
    assert job.request.progress
    assert (block_progress.progress, block_progress.choices[0].delta.content) == (
        {"block": ["1", None]},
        None,
    )
    assert [
        (c.choices[0].delta.content, c.progress["drafted"], c.choices[0].finish_reason) for c in chunks
    ] == [
        ("12", True, None),
        ("3", False, None),
        ("4", True, None),
        (None, False, "stop"),
    ]
    assert chunks[-1].progress["timings"] == chunks[-1].timings == vars(timings)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/infill"])
@pytest.mark.parametrize("asked", [False, True])
def test_a_stream_tells_how_far_the_prompt_has_been_read(server, path, asked):
    server.engine.say("", finish=None)
    body = {"messages": HELLO, "prompt": "a", "input_prefix": "", "stream": True, "return_progress": asked}
    with server.http.stream("POST", path, json=body) as response:
        (job,) = server.engine.jobs
        job.listener(PrefillProgress(9, 2, 5, 1.5))
        job.listener(Tokens((STOP,), None, Timings(7, 1.0, 1, 1.0, 0, 0, 0), "stop"))
        told = (
            '"prompt_progress":{"total":9,"cache":2,"processed":5,"time_ms":1.5}' in response.read().decode()
        )
    assert told == asked


def test_cached_tokens_reach_usage_the_log_and_observers(server, monkeypatch, caplog):
    records = []
    monkeypatch.setattr(server.manager, "observers", [records.append])
    server.engine.cached = 5
    with caplog.at_level(logging.INFO, "clover_serve"):
        usage = chat(server).usage
        (record,) = wait_for(lambda: records)
    assert usage.prompt_tokens_details.cached_tokens == record.timings.cache_n == 5
    assert (record.outcome, record.prompt_tokens, record.reply_tokens) == (
        "stop",
        usage.prompt_tokens,
        usage.completion_tokens,
    )
    assert f"{usage.prompt_tokens} tokens in (5 cached)" in caplog.text


def test_a_reader_that_falls_far_behind_loses_its_request(server):
    server.engine.say("", finish=None)

    async def fall_behind():
        generation = Generation(server.manager.loaded, [PreparedChoice(Request((1,)), PlainParser())])
        (job,) = server.engine.jobs
        event = Tokens((1,), None, generation.timings)
        for count in (MAX_BACKLOG, 1):
            assert not job.cancelled.is_set()
            for _ in range(count):
                job.listener(replace(event))
            await asyncio.sleep(0)
        assert job.cancelled.is_set()
        with pytest.raises(GenerationError, match="behind"):
            await generation.next_updates()

    asyncio.run(fall_behind())


@pytest.mark.parametrize("field", ["prompt", "content"])
def test_text_survives_tokenize_and_detokenize(server, field):
    text = "<|im_start|>Grüße 🚀"
    tokenized = server.http.post("/tokenize", json={field: text}).json()
    assert tokenized == {
        "tokens": TOKENIZER.encode(text),
        "count": len(TOKENIZER.encode(text)),
        "max_model_len": 4096,
    }
    assert server.http.post("/detokenize", json=tokenized).json()[field] == text


def test_tokenize_renders_messages_as_chat_would(server):
    chat(server, tools=[BASH])
    tokens = server.http.post("/tokenize", json={"messages": HELLO, "tools": [BASH]}).json()["tokens"]
    assert tuple(tokens) == server.engine.jobs[0].request.prompt


@pytest.mark.parametrize(
    ("last", "prompt_end", "said", "reasoning", "content"),
    [
        ({"content": "Bees "}, "<think>\n\n</think>\n\nBees ", " fly.", None, " fly."),
        ({"content": "Bees", "reasoning": "Hm."}, "<think>\nHm.\n</think>\n\nBees", " fly.", None, " fly."),
        ({"content": "<think>Hm.</think>Bees"}, "<think>\nHm.\n</think>\n\nBees", " fly.", None, " fly."),
        ({"reasoning": "Let me"}, "<think>\nLet me", " see.\n</think>\n\nSo.", " see.", "So."),
        ({"content": "<think>\nLet me"}, "<think>\nLet me", " see.\n</think>\n\nSo.", " see.", "So."),
    ],
)
def test_a_final_message_is_continued_from_where_it_ends(server, last, prompt_end, said, reasoning, content):
    server.engine.say(said)
    extras = {"continue_final_message": True, "add_generation_prompt": False}
    message = chat(server, [*HELLO, {"role": "assistant", **last}], extra_body=extras).choices[0].message
    assert prompt_text(server).endswith(f"Hello<|im_end|>\n<|im_start|>assistant\n{prompt_end}")
    assert (message.reasoning_content, message.content) == (reasoning, content)
