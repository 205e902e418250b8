import json
import random
import re
import sys
from pathlib import Path
from typing import Literal

import jsonschema_rs
import pydantic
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


def built(thinking=False, schema=None, strict=False, warn=pytest.fail, **options):
    options.setdefault("output_format", None if schema is None else JsonFormat(schema, strict))
    return reply_grammar(TOKENIZER, warn, thinking=thinking, **options)


def grammar(*arguments, **options):
    return built(*arguments, **options).text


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
    strict = [Tool(tool.name, None, tool.parameters, True) for tool in FORCED]
    rules, tools = built(thinking, schema, tools=strict, must_call=not schema)
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in FORCED}
    seen = set()
    for seed in range(40):
        if (tokens := wander(rules, random.Random(seed), PHRASES)) is None:
            continue
        result = read(tokens, thinking, tools)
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
    assert accepts(grammar(True, tools=tools, must_call=True, warn=print), case["raw"])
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


def forced(parameters, strict=True, **options):
    return grammar(tools=[Tool("f", None, parameters, strict)], must_call=True, **options)


def chain(length, last):
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$defs": links | {f"d{length}": last}, "$ref": "#/$defs/d0"}


def beside_point(part):
    return POINT | {"properties": POINT["properties"] | {"y": part}}


@pytest.mark.parametrize(
    ("part", "cause", "value"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems at #/properties/y", [1, 1]),
        ({"type": "array", "contains": {"const": 2}, "x-guidance": {"lenient": True}}, "contains", [1]),
        ({"type": "string", "pattern": "(?=a)b", "maxLength": 2}, "pattern .*look-around", "c"),
        ({"type": "string", "pattern": "^((.{1,20}){1,20}){1,20}$"}, "pattern .*nested repeats", "c"),
        ({"type": "string", "not": {"pattern": "(?=a)b"}}, "pattern", "c"),
        ({"oneOf": [{"type": "integer", "multipleOf": 2}, {"type": "integer", "multipleOf": 3}]}, "oneOf", 6),
        ({"$ref": "other.json"}, "does not point", 1),
        ({"type": "integer", "required": True, "minimum": "1"}, "minimum .*malformed", 0),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "1000 properties", {}),
        ({"type": "array", "minItems": 10**6}, "minItems", []),
        (
            {"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
            "patternProperties",
            {"a": 1},
        ),
    ],
    ids=range(11),
)
def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict_and_else_loosened_alone(part, cause, value):
    schema, log = beside_point(part), []
    with pytest.raises(
        RequestError, match=f"^The schema in response_format .*{cause}.*set strict to false"
    ) as caught:
        grammar(schema=schema, strict=True, tools=FORCED)
    assert (caught.value.param, "\n" in str(caught.value)) == ("response_format", False)
    with pytest.raises(RequestError, match=f"tool 'bad' .*{cause}"):
        grammar(tools=[*FORCED, Tool("bad", None, schema, strict=True), Tool("last")], must_call=True)

    as_format, as_tool = grammar(schema=schema, warn=log.append), forced(schema, False, warn=log.append)
    assert [bool(re.search(cause, line)) for line in log] == [True, True]
    text = value if isinstance(value, str) else json.dumps(value)
    for x, allowed in ((1, True), (0.5, False)):
        assert accepts(as_format, json.dumps({"x": x, "y": value})) == allowed
        assert accepts(as_tool, call("f", x=x, y=text)) == allowed


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "back to itself"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "back to itself"),
        (chain(1500, {}), "levels deep"),
        (chain(1500, {"items": {"$ref": "#"}}), "levels deep"),
    ],
    ids=range(4),
)
def test_references_that_would_overflow_the_stack_are_refused_if_strict_and_else_cut(schema, cause):
    with pytest.raises(RequestError, match=cause):
        grammar(schema=schema, strict=True)
    log = []
    assert accepts(grammar(schema=schema, warn=log.append), "null")
    assert cause in log[0]


def test_schemas_that_take_too_long_are_refused_even_if_not_strict(monkeypatch):
    monkeypatch.setattr("clover_serve.chat.grammar.leniency.MAX_GRAMMAR_SECONDS", -1)
    with pytest.raises(RequestError, match="Send fewer or smaller schemas"):
        forced(POINT, strict=False)


def test_a_deep_schema_within_the_limit_compiles():
    assert accepts(grammar(schema=chain(98, {})), '{"a": {}}')


@pytest.mark.parametrize("schema", [{"type": "integer", "minimum": 5, "maximum": 2}, {"type": "objetc"}])
def test_a_format_that_no_value_fits_is_refused_but_such_a_tool_does_not_stop_the_others(schema):
    with pytest.raises(RequestError, match="Correct it"):
        grammar(schema=schema)
    log = []
    assert accepts(
        grammar(tools=[Tool("f", None, schema), *FORCED], must_call=True, warn=log.append), call("nothing")
    )
    assert len(log) == 1


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    bed: Path


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    ages: dict[Literal["a", "b"], int] = {}


ID_OR_TITLE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "title": {"type": "string"}},
    "oneOf": [{"required": ["id"]}, {"required": ["title"]}],
}
RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
BY_ID = {
    "$id": "urn:a",
    "properties": {"a": {"$ref": "#n"}},
    "$defs": {"n": {"$anchor": "n", "type": "integer"}},
}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            Owner.model_json_schema(),
            {"pet": {"kind": "dog", "bed": "/a"}, "ages": {"b": 1}},
            {"pet": {"kind": "dog"}},
        ),
        (Owner.model_json_schema(), {"pet": {"kind": "cat"}}, {"pet": {"kind": "cat"}, "ages": {"c": 1}}),
        (RECORD, {"a": 1, "b": 2}, {"a": []}),
        (ID_OR_TITLE, {"title": "a"}, {"id": 1, "title": "a"}),
        (ID_OR_TITLE, {"id": 1}, {}),
        (BY_ID, {"a": 1}, {"a": 0.5}),
        ({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, {}),
        (
            beside_point({"type": "string", "not": {"enum": ["ab", "b"]}}),
            {"x": 1, "y": "a"},
            {"x": 1, "y": "ab"},
        ),
        (beside_point({"type": "string", "pattern": "^a|b$"}), {"x": 1, "y": "cb"}, {"x": 1, "y": "cab c"}),
        (beside_point({"type": "string", "pattern": "(^a$)|(^b$)"}), {"x": 1, "y": "b"}, {"x": 1, "y": "ab"}),
        (beside_point({"type": "number", "maximum": 1.7e308}), {"x": 1, "y": 2.5}, {"x": 1, "y": []}),
        (beside_point({"type": "array", "uniqueItems": False}), {"x": 1, "y": [1, 1]}, {"x": 1, "y": 1}),
    ],
    ids=range(13),
)
def test_what_libraries_write_is_enforced_whole_in_a_format_and_in_a_tool(schema, valid, invalid):
    for value, allowed in ((valid, True), (invalid, False)):
        written = {key: item if isinstance(item, str) else json.dumps(item) for key, item in value.items()}
        assert accepts(grammar(schema=schema, strict=True), json.dumps(value)) == allowed
        assert accepts(forced(schema), call("f", **written)) == allowed


@pytest.mark.parametrize("most", [3, 64, 255, 4000])
@pytest.mark.parametrize(
    "more", [{}, {"minLength": 2}, {"pattern": "^<.*"}], ids=["alone", "least", "pattern"]
)
def test_a_string_parameter_has_at_most_its_length_and_every_mask_is_affordable(most, more):
    rules = forced({"properties": {"a": {"type": "string", "maxLength": most} | more}})
    assert accepts(rules, call("f", a="</p"))
    assert not accepts(rules, call("f", a="x</parameter>\n<parameter=a>\n"))
    if most < 100:
        assert accepts(rules, call("f", a="<" * most))
        assert not accepts(rules, call("f", a="<" * (most + 1)))


def test_text_that_reads_as_another_type_stays_a_string_where_that_value_would_not_fit():
    schema = {"properties": {"a": {"type": ["string", "integer"], "minimum": 5}}}
    tools = built(tools=[Tool("f", None, schema, strict=True)]).tools
    values = [
        read(TOKENIZER.encode(call("f", a=a)), False, tools)["tool_calls"][0]["arguments"]["a"]
        for a in (4, 5)
    ]
    assert values == ["4", 5]


def test_a_strict_parameter_is_not_taken_for_a_string_because_one_of_its_cases_is():
    schema = {"properties": {"a": {"if": {"type": "string"}, "then": {"pattern": "^a"}}}}
    tools = built(tools=[Tool("f", None, schema, strict=True)]).tools
    assert read(TOKENIZER.encode(call("f", a=5)), False, tools)["tool_calls"][0]["arguments"] == {"a": 5}


def test_a_strict_parameter_with_a_number_beyond_a_double_keeps_its_type():
    tools = built(tools=[Tool("f", None, {"properties": {"a": {"type": "array"}}}, strict=True)]).tools
    [made] = read(TOKENIZER.encode(call("f", a="[-7e6010]")), False, tools)["tool_calls"]
    assert made["arguments"] == {"a": [-sys.float_info.max]}


def test_an_object_or_a_tool_may_have_hundreds_of_optional_properties():
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(500)}, "required": ["p499"]}
    assert accepts(grammar(schema=schema, strict=True), '{"p3": 1, "p499": 2}')
    assert accepts(forced(schema), call("f", p400=1, p499=2, p3=3))
    assert not accepts(forced(schema), call("f", p400=1))


def test_a_tools_grammar_grows_in_proportion_to_its_references():
    def size(count):
        definitions = {f"d{n}": POINT | {"required": [], "properties": {f"x{n}": {}}} for n in range(count)}
        properties = {name: {"$ref": f"#/$defs/{name}"} for name in definitions}
        return len(forced({"properties": properties, "$defs": definitions}))

    assert size(200) < 5.5 * size(40)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"required": ["a>b"]}, "cannot stand in a tag"),
        ({"required": list(map(str, range(65)))}, "64 parameters"),
        ({"anyOf": [POINT, {"properties": {"x": {"type": "string"}}}]}, "a string in only some"),
    ],
    ids=range(3),
)
def test_what_the_layout_of_a_call_cannot_hold_is_refused_only_if_strict(parameters, cause):
    with pytest.raises(RequestError, match=cause):
        forced(parameters)
    log = []
    forced(parameters, False, warn=log.append)
    assert cause in log[0]


def test_a_tool_may_require_the_most_parameters_allowed():
    names = [f"p{n}" for n in range(64)]
    rules = forced({"required": names})
    assert accepts(rules, call("f", **dict.fromkeys(reversed(names), "a")))
    assert not accepts(rules, call("f", **dict.fromkeys(names[:-1], "a")))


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
    *(
        "oneOf",
        "not",
        "if",
        "then",
        "items",
        "propertyNames",
        "dependencies",
        "patternProperties",
        "minProperties",
    ),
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


@settings(max_examples=100)
@given(schemas)
def test_any_schema_is_refused_or_gives_a_grammar_that_runs(schema):
    for options in (
        {"schema": schema},
        {"tools": [Tool("f", None, schema)], "must_call": True},
        {"tools": [Tool("f", None, {"properties": {"a": schema}, "required": ["a"]})], "must_call": True},
    ):
        try:
            rules = grammar(**options, warn=print)
        except RequestError:
            continue
        wander(rules, random.Random(0), PHRASES, limit=50)
