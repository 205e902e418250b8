import json
from dataclasses import replace

import pytest

from clover_serve.core import Request, SamplingParams
from tests.support.scripted_engine import BASH, CALL, HELLO, NO_TOKEN, TOKENIZER, chat, prompt_text

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says this of /v1/completions


def complete(server, prompt="Hello", **options):
    return server.client.completions.create(model="anything", prompt=prompt, **options)


def test_a_chat_reply_has_reasoning_content_usage_and_timings(server):
    reply = chat(server, extra_body={"return_token_ids": True})
    choice = reply.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Hi.")
    assert (choice.finish_reason, choice.token_ids, choice.logprobs) == ("stop", server.engine.tokens, None)
    assert (reply.object, reply.model) == ("chat.completion", "mini")
    prompt, generated = len(server.engine.jobs[0].request.prompt), len(server.engine.tokens)
    assert reply.usage.model_dump(exclude_none=True) == {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": len(TOKENIZER.encode("Hm.\n</think>"))},
    }
    assert reply.timings == {
        "prompt_n": prompt,
        "prompt_ms": 1.0,
        "predicted_n": generated,
        "predicted_ms": 2.0,
        "cycles": -(-generated // 3),
        "draft_n": 7,
        "draft_n_accepted": 5,
        "cache_n": 0,
        "first_n": 0,
    }


@pytest.mark.parametrize("width", [1, 4])
def test_a_stream_has_the_role_then_a_chunk_per_event_then_usage(server, width):
    server.engine.say("Grüße\n</think>\n\n世界 🚀\u2028!", width=width)
    first, *middle, last = chunks = list(chat(server, stream=True, stream_options={"include_usage": True}))
    assert len({chunk.id for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant"
    assert len(middle) == -(-len(server.engine.tokens) // width)
    deltas = [chunk.choices[0].delta for chunk in middle]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Grüße"
    assert "".join(delta.content or "" for delta in deltas) == "世界 🚀\u2028!"
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(server.engine.tokens))


def test_a_stream_without_usage_ends_on_its_choice_with_timings(server):
    last = list(complete(server, stream=True))[-1]
    assert (last.choices[0].finish_reason, last.usage, last.timings["draft_n"]) == ("stop", None, 7)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_are_typed_and_have_plain_distinct_ids(server, stream):
    server.engine.say(f"Go.\n</think>\n\n{CALL}\n{CALL}")
    if stream:
        with server.client.chat.completions.stream(model="m", messages=HELLO, tools=[BASH]) as events:
            choice = events.until_done().current_completion_snapshot.choices[0]
    else:
        choice = chat(server, tools=[{"type": "web_search"}, BASH]).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("bash", '{"c": "ls é", "t": 30}')
    ] * 2
    assert len({call.id for call in calls if call.id.isalnum()}) == 2


def test_a_cut_call_is_left_out_of_a_whole_reply(server):
    server.engine.say(f"Go.\n</think>\n\n{CALL}\n{CALL[:44]}", finish="length")
    choice = chat(server, tools=[BASH]).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)


def test_parallel_calls_can_be_switched_off(server):
    server.engine.say(f"Go.\n</think>\n\n{CALL}\n{CALL}", finish=None)
    assert len(chat(server, tools=[BASH], parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_tool_choice_none_gives_no_call_and_the_same_prompt(server):
    server.engine.say(f"Go.\n</think>\n\n{CALL}")
    assert chat(server, tools=[BASH], tool_choice="none").choices[0].message.tool_calls is None
    assert chat(server, tools=[BASH], tool_choice="auto").choices[0].message.tool_calls
    assert server.engine.jobs[0].request.prompt == server.engine.jobs[1].request.prompt


@pytest.mark.parametrize("width", [1, 32])
def test_a_stop_string_cancels_the_job_and_ends_the_count(server, width):
    server.engine.say("1 2 3 4 5 6", finish=None, width=width)
    reply = complete(server, stop="3 4")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("1 2 ", "stop")
    assert reply.usage.completion_tokens == reply.timings["predicted_n"] == len(TOKENIZER.encode("1 2 3 4"))
    assert server.engine.jobs[0].cancelled.wait(60)


@pytest.mark.parametrize(
    "options",
    [{"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}],
)
def test_thinking_can_be_switched_off(server, options):
    server.engine.say("Hi.")
    message = chat(server, **options).choices[0].message
    assert (message.reasoning_content, message.content) == (None, "Hi.")
    assert server.engine.jobs[0].request.thinking_off
    assert prompt_text(server).endswith("</think>\n\n")


def test_every_setting_reaches_the_engine(server):
    settings = {
        "ignore_eos": True,
        "seed": 3,
        "temperature": 1,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.2,
        "decode": "spec",
        "draft_width": 4,
        "accept": "threshold",
        "block_size": 8,
        "threshold": 0.5,
    }
    aliases = {"max_tokens": 1, "max_completion_tokens": 9, "repeat_penalty": 1.1}
    expected = Request((), SamplingParams(max_tokens=9, repetition_penalty=1.1, **settings))
    for route in (chat, complete):
        route(server, extra_body=settings | aliases)
        assert replace(server.engine.jobs[-1].request, prompt=(), restore_positions=()) == expected


def test_null_means_absent_and_unknown_fields_are_ignored(server):
    names = "n stop stream stream_options tools tool_choice logprobs accept max_completion_tokens logit_bias"
    body = dict.fromkeys(names.split()) | {"messages": HELLO, "max_tokens": 5, "new_field": {"a": 1}}
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 5})
    with_nulls, without = (job.request for job in server.engine.jobs)
    assert with_nulls == without
    assert replace(without, prompt=(), restore_positions=(), tags=None) == Request(
        (), SamplingParams(max_tokens=5)
    )


def test_chat_logprobs_give_each_tokens_bytes(server):
    server.engine.say("</think>é🚀", finish="length")
    entries = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "é🚀"
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [
        (entries[0].token, -0.5),
        (f"token_id:{NO_TOKEN}", -9999.0),
    ]


def test_completion_logprobs_line_up_with_the_text(server):
    server.engine.say("the bees hum", finish="length", width=1)
    chunks = [chunk.choices[0] for chunk in complete(server, logprobs=0, stream=True)][1:]
    whole = complete(server, logprobs=0).choices[0].logprobs
    assert [chunk.logprobs.text_offset[0] for chunk in chunks] == whole.text_offset
    assert whole.text_offset == [len("".join(whole.tokens[:n])) for n in range(len(whole.tokens))]
    assert "".join(whole.tokens) == "the bees hum"
    assert whole.top_logprobs == [{token: -0.5} for token in whole.tokens]
    by_id = complete(server, logprobs=1, extra_body={"return_tokens_as_token_ids": True}).choices[0].logprobs
    assert by_id.tokens == [f"token_id:{token}" for token in server.engine.tokens]


@pytest.mark.parametrize("prompt", ["<|im_start|><think>", ["<|im_start|><think>"], [504, 510], [[504, 510]]])
def test_a_completion_continues_its_prompt_as_it_is(server, prompt):
    assert complete(server, prompt).choices[0].text == "Hm.\n</think>\n\nHi."
    assert server.engine.jobs[0].request == Request((504, 510))


def test_a_control_token_cannot_be_joined_from_parts(server):
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}, {"type": "novel"}]
    chat(server, [{"role": "user", "content": parts}])
    assert server.engine.jobs[0].request.prompt.count(505) == 1
    assert "<|im_end|>\n[You cannot see the part of the type 'novel'" in prompt_text(server)


def test_half_an_emoji_in_the_history_is_accepted(server):
    body = json.dumps({"messages": [{"role": "user", "content": "cut \ud83d"}]})
    assert server.http.post("/v1/chat/completions", content=body).status_code == 200
    assert "cut \ufffd" in prompt_text(server)


def test_the_model_list_gives_the_context_size(server):
    (model,) = server.client.models.list()
    assert (model.id, model.context_length, model.max_model_len) == ("mini", 4096, 4096)
    assert server.client.models.retrieve("any/name").id == "mini"


@pytest.mark.parametrize(
    ("reply", "reasoning"), [("<think>Hm.</think>Hi.", "<think>Hm.</think>"), ("Hi <think> x", "")]
)
def test_reasoning_that_the_model_opens_itself_is_counted(server, reply, reasoning):
    server.engine.say(reply)
    usage = chat(server, reasoning_effort="none").usage
    assert usage.completion_tokens_details.reasoning_tokens == len(TOKENIZER.encode(reasoning))


def test_tokenize_accepts_what_vllms_clients_send(server):
    body = {"messages": HELLO, "add_generation_prompt": False}
    assert TOKENIZER.decode(server.http.post("/tokenize", json=body).json()["tokens"]).endswith(
        "Hello<|im_end|>\n"
    )
