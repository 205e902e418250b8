"""The logprobs of a chat or a response spell its text, and nothing else."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted_engine import BASH, CALL, HELLO, chat


def spelled(entries):
    return b"".join(bytes(entry.bytes) for entry in entries).decode()


@given(
    st.lists(st.sampled_from(["Hi", " the", "é", "🚀", "<", "\n", ";", "Hm.", f"\n{CALL}\n"]), max_size=8),
    st.integers(1, 5),
    st.booleans(),
)
def test_a_chats_logprobs_spell_its_content(running, pieces, width, stream):
    running.engine.reset()
    running.engine.say(f"Hi the Hm.\n</think>\n\nA{''.join(pieces)}Z", width=width)
    reply = chat(running, tools=[BASH], logprobs=True, stop=";", stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    content = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert content and spelled(entries) == content


@pytest.mark.parametrize("asked", [{"include": ["message.output_text.logprobs"]}, {"top_logprobs": 2}])
def test_a_responses_logprobs_spell_its_text(server, asked):
    server.engine.say("Hm.\n</think>\n\nSo é.")
    [part] = server.client.responses.create(model="m", input=HELLO, **asked).output[1].content
    assert spelled(part.logprobs) == part.text == "So é."
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {asked.get("top_logprobs", 0)}
    events = server.client.responses.create(model="m", input=HELLO, stream=True, **asked)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert spelled(entry for event in deltas for entry in event.logprobs) == "So é."
