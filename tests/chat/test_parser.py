import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.chat.conversation import Tool
from clover_serve.chat.deltas import Arguments, CallEnd, CallStart, Content, Reasoning
from clover_serve.chat.parser import ChatParser, PlainParser
from clover_serve.chat.values import Parameter, to_json

OUTPUTS = json.loads((Path(__file__).parent / "outputs.json").read_text(encoding="utf-8"))
TOOLS = {key: [Tool(**tool["function"]) for tool in tools] for key, tools in OUTPUTS["tools"].items()}
cases = pytest.mark.parametrize("case", OUTPUTS["cases"], ids=lambda case: case["name"])


def read(reply, pieces, cut=False):
    deltas = []
    for piece in pieces:
        if not reply.ending:
            deltas += reply.add(piece)
    if not reply.ending:
        deltas += reply.finish(cut=cut)
    return collected(reply, deltas)


def collected(reply, deltas):
    calls = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            calls.append({"name": delta.name, "arguments": ""})
        elif isinstance(delta, Arguments):
            calls[-1]["arguments"] += delta.text
    ended = deltas.count(CallEnd())
    readers = [str if delta.custom else json.loads for delta in deltas if isinstance(delta, CallStart)]
    return {
        "reasoning": "".join(delta.text for delta in deltas if isinstance(delta, Reasoning)) or None,
        "content": "".join(delta.text for delta in deltas if isinstance(delta, Content)) or None,
        "tool_calls": [
            call | {"arguments": read(call["arguments"])}
            for call, read in zip(calls[:ended], readers, strict=False)
        ],
        "finish_reason": reply.ending,
    }, [call["arguments"] for call in calls[ended:]]


def reply_for(case):
    return ChatParser(thinking=case["thinking"], tools=TOOLS[case["tools"]], stop=case.get("stop", ()))


def answer(text, **options):
    return read(ChatParser(thinking=False, tools=TOOLS["coding"], **options), text)


def write_call(content):
    parameter = f"<parameter=content>\n{content}\n</parameter>"
    return f"<tool_call>\n<function=write>\n{parameter}\n</function>\n</tool_call>"


@cases
@pytest.mark.parametrize("split", [lambda raw: [raw], list], ids=["whole", "by-character"])
def test_each_labelled_output_is_read_as_expected(case, split):
    result, _ = read(reply_for(case), split(case["raw"]), cut=case["end"] == "length")
    assert json.dumps(result) == json.dumps(case["expect"])  # as text, so that order and types count


@cases
def test_a_cut_anywhere_gives_length_and_never_finishes_a_call(case):
    whole, _ = read(reply_for(case), [case["raw"]], cut=case["end"] == "length")
    for end in range(len(case["raw"])):
        raw = case["raw"][:end]
        result, unfinished = read(reply_for(case), [raw], cut=True)
        stopped = "Four.\nQuestion:" in raw
        assert result["finish_reason"] == ("stop" if stopped else "length")
        assert result["tool_calls"] == whole["tool_calls"][: len(result["tool_calls"])]
        if case["thinking"] and "</think>" not in raw:
            reasoning = raw.removeprefix("<think>").strip()
            assert (result["reasoning"] or "", result["content"]) == (reasoning, None)
        for arguments in unfinished:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=write>", "<function=other>", "</function>", "</think>"),
    *("<parameter=content>", "<parameter=x>", "</parameter>", "<tool_call>\n<function=write>\n"),
    *("\n</parameter>\n</function>\n</tool_call>", write_call("a"), "<", ">", "\n", " ", "a", "b", '"', "1"),
    *(
        "<think>",
        "</content>",
        "<parameter=path>",
        "</function_call>",
        "<function>write</function>",
        "{",
        "}",
    ),
    '{"name": "write", "arguments": {"content": "}"}}',
]
markup = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)


def splits(data, text):
    points = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    return [text[a:b] for a, b in pairwise([0, *sorted(points), len(text)])]


@settings(max_examples=400)
@given(markup, st.booleans(), st.booleans(), st.sampled_from([(), ("ab", "\n<"), ("1a1", "a")]), st.data())
def test_any_text_is_read_the_same_however_it_is_split(text, thinking, cut, stop, data):
    whole, *others = (
        read(ChatParser(thinking=thinking, tools=TOOLS["coding"], stop=stop), pieces, cut)
        for pieces in ([text], text, splits(data, text))
    )
    assert others == [whole, whole]


@given(st.lists(st.sampled_from(["</parameter>x", '"</function>"', "<tool_call>", "\n", "\\"]) | st.text()))
def test_a_string_value_arrives_unchanged(pieces):
    result, _ = answer(write_call("".join(pieces)))
    assert result["tool_calls"] == [{"name": "write", "arguments": {"content": "".join(pieces)}}]


def test_a_string_value_streams_before_it_is_closed():
    reply = ChatParser(thinking=False, tools=TOOLS["coding"])
    reply.add("<tool_call>\n<function=write>\n<parameter=content>\n")
    assert reply.add("line one\n") == [Arguments("line one")]


@pytest.mark.parametrize(
    "content", ["<function=bash>\n<parameter=command>\nnever closed", 'END = "</parameter></function>"']
)
def test_unbalanced_tags_in_a_value_do_not_cut_or_swallow_it(content):
    assert answer(write_call(content))[0]["tool_calls"][0]["arguments"] == {"content": content}


def test_a_turn_that_ends_inside_a_value_is_reported_as_cut():
    result, unfinished = answer("<tool_call>\n<function=write>\n<parameter=content>\ndef main(")
    assert (result["finish_reason"], result["tool_calls"]) == ("length", [])
    assert unfinished == ['{"content": "def main(']


def test_only_the_control_token_ends_the_reasoning():
    reply = ChatParser(thinking=True, tools=TOOLS["coding"])
    quotation = f"It says </think> and {write_call('a')}\n</think>"
    deltas = [delta for character in quotation for delta in reply.add(character, spelled=True)]
    result, _ = collected(
        reply, deltas + reply.add("</think>") + reply.add("Done.") + reply.finish(cut=False)
    )
    assert (result["reasoning"], result["content"], result["tool_calls"]) == (quotation, "Done.", [])


@pytest.mark.parametrize("split", [lambda raw: [raw], list], ids=["whole", "by-character"])
@pytest.mark.parametrize(
    ("raw", "options", "content"),
    [
        ("    return 1\n", {"thinking": False}, "    return 1"),
        ("Hm.\n</think>\n \n\treturn 1", {"thinking": True}, "\treturn 1"),
        ("Hm.</think> Hi.", {"thinking": True}, "Hi."),
        (" \n ", {"thinking": False}, None),
        ("<think>a</think>b", {"thinking": False, "prefilled": True}, "<think>a</think>b"),
        ("Hm.</think>\n\n\n a \n", {"thinking": True, "verbatim": True}, "\n a \n"),
        ("<think> ", {"thinking": False, "verbatim": True}, "<think> "),
    ],
)
def test_an_answer_keeps_its_first_indentation_and_under_a_text_grammar_everything(
    raw, options, content, split
):
    assert read(ChatParser(**options), split(raw))[0]["content"] == content


@pytest.mark.parametrize(
    "content",
    [
        '<parameter name="a">\n1\n</parameter>',
        "<content>\n</content>\n<parameter=other>",
        "<a>\n</a>",
        "Write\n<parameter=undeclared>",
    ],
)
def test_markup_in_a_well_formed_value_is_not_mended(content):
    assert answer(write_call(content))[0]["tool_calls"][0]["arguments"] == {"content": content}


@pytest.mark.parametrize(
    "body",
    [
        '<function=write>\n{"content": "</tool_call> \\" }"}\n</function>',
        '{"name": "write", "parameters": {"content": "</tool_call> \\" }"}}',
        '{"name": "write", "content": "</tool_call> \\" }"}',
    ],
)
def test_arguments_in_json_may_hold_tags_and_brackets(body):
    result, _ = answer(f"<tool_call>\n{body}\n</tool_call>")
    assert result["tool_calls"] == [{"name": "write", "arguments": {"content": '</tool_call> " }'}}]
    assert result["content"] is None


@pytest.mark.parametrize(
    "body",
    ['<function=write>\n<parameter=x>\n["\\ude00"]\n</parameter>', '{"name": "write", "x": ["\\ude00"]}'],
)
def test_an_escape_for_half_a_character_does_not_reach_the_client(body):
    assert answer(f"<tool_call>\n{body}")[0]["tool_calls"][0]["arguments"] == {"x": ["?"]}


def test_a_limit_of_one_call_ends_the_reply_after_it():
    result, unfinished = answer(write_call("a") + "\n" + write_call("b"), max_calls=1)
    assert (result["finish_reason"], len(result["tool_calls"]), unfinished) == ("tool_calls", 1, [])


def test_a_stop_string_matches_neither_layout_nor_arguments():
    result, _ = read(ChatParser(thinking=True, stop=["\n"]), "Hm.\n</think>\n\nOne.\nTwo.")
    assert result["content"] == "One."
    assert answer(write_call("STOP"), stop=["STOP"])[0]["tool_calls"][0]["arguments"] == {"content": "STOP"}


@given(st.text("ab ", max_size=20), st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3), st.data())
def test_a_completion_ends_before_the_first_stop_string_to_be_completed(text, stops, data):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    result, _ = read(PlainParser(stops), splits(data, text), cut=True)
    assert (result["content"] or "") == expected
    assert result["finish_reason"] == ("length" if expected == text else "stop")


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("30.0", {"type": "integer"}, "30"),
        ("1e999", {"type": "number"}, '"1e999"'),
        ("true", {"type": "integer"}, '"true"'),
        ("5", {"oneOf": [{"type": "string"}, {"type": "integer"}]}, "5"),
        ("None", {"type": ["string", "null"]}, "null"),
        ("5", {"$ref": "#/properties/x"}, "5"),
        ("5", {"const": "5"}, '"5"'),
        ("{[]: 1}", {"type": "object"}, '"{[]: 1}"'),
        ("[" * 5000, {"type": "array"}, json.dumps("[" * 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_takes_its_declared_type_or_stays_text(text, schema, expected):
    assert to_json(text, Parameter.of({"properties": {"x": schema}}, "x")) == expected


schemas = st.recursive(
    st.sampled_from([None, True, 1, "integer", "array", "#", "#/properties/x", "#/anyOf/0", "other.json"]),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["type", "anyOf", "$ref", "enum", "const", "properties"]), inner)
    ),
    max_leaves=8,
)


@given(schemas, st.text("[]{}'\":,1.eNa-", max_size=8))
def test_any_schema_and_text_give_valid_json(schema, text):
    json.loads(to_json(text, Parameter.of({"properties": {"x": schema}}, "x")), parse_constant=pytest.fail)
