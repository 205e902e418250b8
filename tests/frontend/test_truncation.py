"""Truncation drops the oldest turns, and keeps what the newest ones need."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.chat.conversation import Conversation, Message, ToolCall
from clover_serve.chat.template import Prompt
from clover_serve.frontend.truncation import truncated

CONTEXT, ROOM = 2048, 1792
SYSTEM = Message("system", "Be brief.")


def tokens(messages, bytes_a_token=4):
    return sum(5 + len(message.content) // bytes_a_token for message in messages)


def kept(messages, bytes_a_token=4):
    def render(conversation):
        return Prompt(
            tuple(range(tokens(conversation.messages, bytes_a_token))), False, conversation.messages
        )

    return list(truncated(Conversation(tuple(messages)), render, ROOM, CONTEXT)[0].restore_positions)


def turn(number, size=40):
    return [Message("user", f"{number} ".ljust(size)), Message("assistant", f"{number}")]


def step(number, size=400):
    return [
        Message("assistant", f"{number}", tool_calls=(ToolCall("read", {}),)),
        Message("tool", f"{number} ".ljust(size)),
    ]


@settings(max_examples=200)
@given(st.lists(st.integers(1, 3000), max_size=40), st.integers(100, 1900), st.integers(1, 5))
def test_the_newest_document_stays_whenever_it_fits(sizes, length, bytes_a_token):
    newest = [*turn("document", length * bytes_a_token), Message("user", "Well?")]
    history = [SYSTEM, *(message for at, size in enumerate(sizes) for message in turn(at, size)), *newest]
    system, *rest = left = kept(history, bytes_a_token)
    assert system == SYSTEM and rest == history[-len(rest) :] and rest[-3:] == newest
    assert rest[0].role == "user" and tokens(left, bytes_a_token) < CONTEXT


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40))
def test_a_tool_loop_keeps_its_request_and_its_newest_results(sizes):
    request = [Message("user", "A file."), Message("user", "Mend it.")]
    loop = [message for at, size in enumerate(sizes) for message in step(at, size)]
    left = kept([SYSTEM, *turn("old", 9000), *request, *loop])
    assert left[:3] == [SYSTEM, *request] and left[3:] == loop[3 - len(left) :]
    assert left[3].role == "assistant" and tokens(left) < CONTEXT


def test_a_tool_loops_cut_seldom_moves():
    history, starts = [Message("user", "Mend it.")], set()
    for number in range(60):
        history += step(number)
        starts.add(kept(history)[1].content)
        assert tokens(kept(history)) >= min(tokens(history), ROOM / 2)
    assert 1 < len(starts) <= 12


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant"]])
def test_a_history_of_any_roles_is_cut_to_fit(roles):
    history = [
        SYSTEM,
        *(Message(role, f"{at} ".ljust(400)) for at in range(60) for role in roles),
        Message("user", "Well?"),
    ]
    left = kept(history)
    assert ROOM / 2 <= tokens(left) <= ROOM and left[0] == SYSTEM and left[-5:] == history[-5:]
