import json
import random

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clover_serve.chat.conversation import Tool
from clover_serve.chat.formats import JsonFormat
from clover_serve.chat.grammar import reply_grammar
from clover_serve.chat.parser import ChatParser
from clover_serve.chat.tokenizer import Detokenizer
from clover_serve.util.errors import RequestError
from tests.chat.test_parser import OUTPUTS, TOOLS, collected
from tests.support.matching import TOKENIZER, accepts, wander

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer"}},
    "required": ["x"],
    "additionalProperties": False,
}
EVERY_KIND = {
    "type": "object",
    "properties": {
        "note": {"type": ["string", "null"]},
        "code": {"type": "string"},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "tag": {"type": "string", "pattern": "^[a-c]/\\d+$", "maxLength": 4},
        "size": {"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 1, "maximum": 9}]},
        "path": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
        "same": {"$ref": "#/properties/path"},
        "words": {"type": "array", "items": {"type": "string"}, "maxItems": 1},
    },
    "required": ["code", "unit"],
    "additionalProperties": False,
    "$defs": {"Point": POINT, "Unit": {"enum": ["°C", 'a"b', ""]}},
}
ONLY_TEXT = {"properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
FORCED = [Tool("every", None, EVERY_KIND), Tool("text", None, ONLY_TEXT), Tool("nothing")]
PHRASES = [
    *(
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "</parameter>",
        "</parameter></function>",
        '"',
        '"]',
        "}",
        "\n",
    ),
    *("\n</parameter>\n<parameter=", "\n</parameter>\n</function>", "\n<function=text>\n<parameter=a>\n"),
]


def grammar(thinking=False, schema=None, **options):
    return reply_grammar(
        TOKENIZER, thinking=thinking, output_format=None if schema is None else JsonFormat(schema), **options
    )


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def read(tokens, thinking, tools):
    reply, text = ChatParser(thinking=thinking, tools=tools, constrained=True), Detokenizer(TOKENIZER)
    deltas = [
        d for token in tokens for d in reply.add(text.add(token), spelled=not TOKENIZER.is_control(token))
    ]
    return collected(reply, deltas + reply.finish(cut=False))[0]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("schema", [None, {"type": "array", "items": {"type": "string"}, "maxItems": 2}])
def test_whatever_the_grammar_allows_is_read_as_valid_calls_or_json(thinking, schema):
    rules = grammar(
        thinking, schema, tools=[Tool(t.name, None, t.parameters, True) for t in FORCED], must_call=not schema
    )
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in FORCED}
    seen = set()
    for seed in range(40):
        if (tokens := wander(rules, random.Random(seed), PHRASES)) is None:
            continue
        result = read(tokens, thinking, FORCED)
        assert len(result["tool_calls"]) >= (0 if schema else 1)
        assert bool(result["content"]) != bool(result["tool_calls"])
        if result["content"]:
            jsonschema_rs.validate(schema, json.loads(result["content"]))
        for made in result["tool_calls"]:
            jsonschema_rs.validate(schemas[made["name"]], made["arguments"])
        seen |= {made["name"] for made in result["tool_calls"]} or {"json"}
    assert seen == {*schemas, *(["json"] if schema else [])}


NOT_FORCEABLE = {
    "text-then-call": "prose comes first",
    "values-that-do-not-convert": "the values have the wrong types",
    "whole-call-inside-a-value": "the inner call's end is the outer one's",
    "undeclared-tool-and-parameter": "neither is in the schema",
}


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in OUTPUTS["cases"]
        if c["round_trip"] and c["expect"]["tool_calls"] and c["name"] not in NOT_FORCEABLE
    ],
    ids=lambda case: case["name"],
)
def test_a_forced_call_may_be_written_as_the_model_would_write_it(case):
    tools = TOOLS[case["tools"]]
    assert accepts(grammar(True, tools=tools, must_call=True), case["raw"])
    assert read(TOKENIZER.encode(case["raw"]), True, tools) == case["expect"]


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        (call("every", unit="°C", tag="a/12", code='print("a")\n'), True),
        (call("every", code="", unit="null", size=3, same='[{"x": 1}]'), True),
        (call("every", code="a"), False),
        (call("every", code="a", unit="K"), False),
        (call("every", code="a", unit="null", tag="a/123"), False),
        (call("every", code="a", unit="null", other="b"), False),
        (call("every", code="a", unit="null", size=1).replace("size", "code"), False),
        (f"{call('nothing')}\n{call('nothing')}", False),
        (f"First {call('nothing')}", False),
        ("", False),
    ],
    ids=range(10),
)
def test_a_single_forced_call_has_each_parameter_once_in_any_order(text, allowed):
    assert accepts(grammar(tools=FORCED, must_call=True, parallel=False), text) == allowed


def test_strict_binds_its_own_tool_and_leaves_prose_free():
    rules = grammar(True, tools=[Tool("point", None, POINT, strict=True), Tool("loose", None, {"not": {}})])
    assert accepts(rules, "Hm.\n</think>\n\nNo call.")
    assert accepts(rules, f"Hm.\n</think>\n\nHere.\n\n{call('point', x=1)}\n{call('loose', a='b', c='d')}")
    assert not accepts(rules, f"Hm.\n</think>\n\n{call('point', x='one')}")


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ('A <tool_call> or {?\n</think>\n\n{\n    "x": 1\n}', True),
        ('</think>{"x":1}', True),
        ('{"x": 1}', False),
        ('</think>{"x": "1"}', False),
        ('</think>{"x": 1}\n', False),
        ("</think>{" + "\n" * 3 + '"x": 1}', False),
        ("</think>{" + " " * 50 + '"x": 1}', False),
    ],
)
def test_json_follows_free_reasoning_with_bounded_space(text, allowed):
    assert accepts(grammar(True, POINT | {"x-guidance": {"whitespace_flexible": True}}), text) == allowed


def chain(length, last):
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$defs": links | {f"d{length}": last}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "does not point"),
        ({"$ref": "#"}, "only to references"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "1000 properties"),
        (chain(1500, {}), "levels deep"),
        (chain(1500, {"items": {"$ref": "#"}}), "levels deep"),
    ],
    ids=range(9),
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(schema, cause):
    with pytest.raises(RequestError, match=f"^The schema in response_format .*{cause}") as caught:
        grammar(schema=schema, tools=FORCED)
    assert caught.value.param == "response_format"
    assert "\n" not in str(caught.value)


def test_the_deepest_schema_allowed_compiles():
    assert accepts(grammar(schema=chain(98, {})), '{"a": {}}')


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {"type": "string", "not": {"const": "b"}}}}, "negates"),
        ({"properties": {"a>b": {}}}, "cannot stand in a tag"),
        ({"properties": dict.fromkeys(map(str, range(65)), True)}, "64 parameters"),
        ({"anyOf": [POINT]}, "anyOf"),
    ],
    ids=range(5),
)
def test_the_tool_whose_schema_cannot_be_enforced_is_named(parameters, cause):
    with pytest.raises(RequestError, match=f"tool 'bad' .*{cause}"):
        grammar(tools=[*FORCED, Tool("bad", None, parameters), Tool("last")], must_call=True)


def test_a_tool_may_have_the_most_parameters_allowed():
    names = [f"p{n}" for n in range(64)]
    rules = grammar(tools=[Tool("wide", None, {"required": names})], must_call=True)
    assert accepts(rules, call("wide", **dict.fromkeys(reversed(names), "a")))
    assert not accepts(rules, call("wide", **dict.fromkeys(names[:-1], "a")))


KEYWORDS = [
    "type",
    "anyOf",
    "allOf",
    "$ref",
    "enum",
    "const",
    "properties",
    "required",
    "pattern",
    "minLength",
    "a",
]
schemas = st.dictionaries(
    st.sampled_from(KEYWORDS),
    st.recursive(
        st.sampled_from(
            [None, True, False, -1, 2, "", "a", "string", "integer", "#", "#/properties/a", "/\n\ud800"]
        ),
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=2)
        ),
        max_leaves=5,
    ),
    max_size=2,
)


@settings(max_examples=200)
@given(schemas)
def test_any_schema_is_refused_or_gives_a_grammar_that_runs(schema):
    for options in (
        {"schema": schema},
        {"tools": [Tool("f", None, schema)], "must_call": True},
        {"tools": [Tool("f", None, {"properties": {"a": schema}, "required": ["a"]})], "must_call": True},
    ):
        try:
            rules = grammar(**options)
        except RequestError:
            continue
        wander(rules, random.Random(0), PHRASES, limit=50)
