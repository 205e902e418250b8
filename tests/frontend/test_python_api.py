"""The public Python names, on the demo model."""

import asyncio
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import clover_serve
from tests.support.paths import ROOT
from tests.support.serving import wait_for

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def model():
    with clover_serve.load("demo") as model:
        yield model


def test_the_public_names_are_few():
    assert clover_serve.__all__ == ["CloverError", "Model", "Reply", "StreamEvent", "__version__", "load"]
    assert not hasattr(clover_serve, "nothing")


def test_the_manuals_example_runs_and_exits_cleanly_without_closing():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[0] == "Sorted: apple, fig, pear"


def test_threads_get_their_own_replies_streamed_or_whole(model):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(model.generate, [f"Add {n} and 367" for n in (128, 5, 40)]))
    assert [reply.text for reply in replies] == [f"The sum is {n}." for n in (495, 372, 407)]
    assert all(reply.message["reasoning_content"] and reply.finish_reason == "stop" for reply in replies)
    assert len(replies[0].token_ids) == replies[0].timings["predicted_n"]
    assert "".join(model.stream("Add 128 and 367", decode="spec")) == replies[0].text


def test_a_reply_can_be_appended_to_the_history(model):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    call = model.generate(messages, tools=TOOLS)
    assert call.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.message["tool_calls"][0]["id"], "content": "Sunny, 21 C"}
    reply = model.generate([*messages, call.message, result], tools=TOOLS)
    assert "Sunny" in reply.text
    assert reply.timings["cache_n"] > 0


def test_dropping_a_stream_cancels_it(model):
    stream = model.stream("Who are you?", ignore_eos=True)
    next(stream)
    del stream
    for _ in range(3000):
        if not model._loaded.engine.stats.running:
            return
        time.sleep(0.01)
    pytest.fail("it is still running")


def test_many_prompts_come_back_in_order_and_a_bad_one_is_named_before_any_runs(model, monkeypatch):
    monkeypatch.setattr("clover_serve.frontend.python.MAX_IN_FLIGHT", 2)
    prompts = ["Add 128 and 367", "Sort: pear, fig, apple", "Add 5 and 367"]
    replies = model.generate_many(iter(prompts), stop=["."])
    assert [reply.text for reply in replies] == [
        "The sum is 495",
        "Sorted: apple, fig, pear",
        "The sum is 372",
    ]
    assert model.generate_many([]) == []
    monkeypatch.setattr(model._loaded.engine, "submit", None)
    with pytest.raises(clover_serve.CloverError, match="Prompt 1: messages"):
        model.generate_many(["Hello", []])
    with pytest.raises(clover_serve.CloverError, match="a list of prompts"):
        model.generate_many("Hello")


def test_events_add_up_to_the_reply_and_a_stream_of_text_refuses_a_call(model):
    *events, done = model.events("What is the weather in Paris?", tools=TOOLS)
    message = done.reply.message
    assert (
        "".join(event.text for event in events if event.type == "reasoning") == message["reasoning_content"]
    )
    assert [event.tool_call for event in events if event.type == "tool_call"] == message["tool_calls"]
    with pytest.raises(clover_serve.CloverError, match="calls a tool"):
        list(model.stream("What is the weather in Paris?", tools=TOOLS))


def test_tasks_share_the_model_and_cancelling_one_cancels_its_request(model):
    async def streamed():
        return "".join([piece async for piece in model.astream("Add 5 and 367")])

    async def main():
        endless = asyncio.create_task(model.agenerate("Who are you?", ignore_eos=True, max_tokens=100_000))
        reply, text = await asyncio.gather(model.agenerate("Add 128 and 367"), streamed())
        assert model._loaded.engine.stats.running
        endless.cancel()
        return reply.text, text

    assert asyncio.run(main()) == ("The sum is 495.", "The sum is 372.")
    wait_for(lambda: not model._loaded.engine.stats.running)


def test_mistakes_are_named(model):
    for fields, cause in [
        ({"temprature": 1}, "temprature is not"),
        ({"top_p": "x"}, "top_p"),
        ({"top_p": 2}, "top_p"),
    ]:
        with pytest.raises(clover_serve.CloverError, match=cause):
            model.generate("Hello", **fields)
    with pytest.raises(clover_serve.CloverError, match="dtype must be"):
        clover_serve.load("demo", dtype="int8")
