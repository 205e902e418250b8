"""Prompts as people save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.chat.conversation import Message
from clover_serve.training.builtin import builtin_entries
from clover_serve.training.data import read_entries
from clover_serve.training.prompts import check_room, encode, split
from clover_serve.training.teacher import Example
from clover_serve.util.errors import CloverError
from tests.support.stack import CLOVER

PROMPTS = ["Où est\u2028le café?", "Sort 3, 1 and 2."]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def entries(data, name="data.jsonl"):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_entries(folder / name)

    return entries


def asked(entries):
    return [entry.conversation.messages[-1].content for entry in entries]


def user(text):
    return {"role": "user", "content": text}


LAYOUTS = [
    lambda text: text,
    lambda text: {"Prompt": text, "completion": "ignored"},
    lambda text: {"instruction": text, "input": "", "output": "ignored"},
    lambda text: [user(text)],
    lambda text: {
        "messages": [user([{"type": "text", "text": text}]), {"role": "assistant", "content": None}]
    },
    lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "ignored"}]},
    lambda text: {"custom_id": "1", "body": {"messages": [user(text)], "tools": None}},
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_the_same_as_lines_and_as_an_array(read, layout):
    records = [layout(text) for text in PROMPTS]
    assert asked(read("\n\n".join(json.dumps(record, ensure_ascii=False) for record in records))) == PROMPTS
    assert asked(read(json.dumps(records, indent=2), "data.txt")) == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_in_any_unicode_form(read, encoding, newline):
    entries = read(newline.join(["", PROMPTS[0] + " ", "", PROMPTS[1]]).encode(encoding), "data.txt")
    assert asked(entries) == PROMPTS
    assert entries[1].place.endswith("line 4")


def test_dashes_divide_prompts_that_span_lines(read):
    assert asked(read("Fix:\n\n    x = 1\n---\nWhy?\n---\n", "data.md")) == ["Fix:\n\n    x = 1", "Why?"]


def test_a_conversation_keeps_its_system_text_tools_and_settings(read):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": '{"all": true}'}}]}
    record = {
        "system": "Be brief.",
        "messages": [
            user("Look."),
            call,
            {"role": "tool", "content": "a.txt"},
            {"role": "assistant", "content": "A"},
        ],
        "tools": [{"type": "function", "function": {"name": "ls"}}],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    [(conversation, _)] = read(json.dumps(record))
    assert conversation.messages[::3] == (Message("system", "Be brief."), Message("tool", "a.txt"))
    assert conversation.messages[2].tool_calls[0].arguments == {"all": True}
    assert (conversation.tools[0].name, conversation.variables) == ("ls", {"enable_thinking": False})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "open"', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": 3}', "prompt must be text"),
        (b'{"title": "a"}', "there is no prompt"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "role: Input should be"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "there is nothing from the user"),
        (b'{"role": "user", "content": "a"}', "this is one message"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(CloverError, match=f"data.jsonl, line 3: {cause}"):
        read(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')


def test_a_bad_item_of_an_array_is_named(read):
    with pytest.raises(CloverError, match="line 5: there is no prompt"):
        read(json.dumps([{"prompt": "a"}, {"title": "b"}], indent=1))


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ("\n", "a.txt", "no prompts"),
        ("{\\rtf1", "a.txt", "not plain text"),
        ("id,prompt", "a.csv", "not plain text"),
    ],
)
def test_other_files_are_refused(read, data, name, cause):
    with pytest.raises(CloverError, match=cause):
        read(data, name)


KEYS = st.sampled_from(["messages", "prompt", "role", "content", "tools", "body", "from", "value", "system"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "user", "a"]),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(VALUES.map(json.dumps) | st.binary())
def test_any_file_is_read_or_refused(read, data):
    try:
        assert all(entry.conversation.messages for entry in read(data))
    except CloverError as error:
        assert "data.jsonl" in str(error)


@given(st.lists(st.integers(0, 99), min_size=2, unique=True), st.randoms())
def test_no_prompt_is_on_both_sides_whatever_the_order(tokens, random):
    examples = [Example((token,)) for token in tokens] * 2
    training, held_out = split(examples)
    assert training and held_out and sorted(training + held_out) == sorted(set(examples))
    assert split(random.sample(examples, len(examples))) == (training, held_out)


def test_the_built_in_prompts_all_render_and_one_that_is_too_long_is_left_out(caplog):
    entries = builtin_entries()
    examples = encode(CLOVER, entries, 4096)
    assert len(examples) == len(entries) > 150
    assert {example.thinking_off for example in examples} == {False, True}
    assert list(encode(CLOVER, [entries[0], entries[-1]], 200).values()) == ["built-in prompt 1"]
    assert f"Leaving out built-in prompt {len(entries)}" in caplog.text
    with pytest.raises(CloverError, match=r"built-in prompt .* memory holds 200"):
        check_room(examples, 200)
