import itertools
import json
import random
import sys
from pathlib import Path
from typing import Literal

import jsonschema_rs
import pydantic
import pytest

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


def built(thinking=False, schema=None, strict=False, warn=pytest.fail, best_effort=True, **options):
    wanted = None if schema is None else JsonFormat(schema, strict, best_effort=best_effort and not strict)
    options.setdefault("output_format", wanted)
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
    rules, tools, *_ = built(thinking, schema, tools=strict, must_call=not schema)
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
        ({"type": "string", "pattern": "(?<=a)b", "maxLength": 2}, "pattern .*look-", "c"),
        ({"type": "string", "pattern": "^((.{1,20}){1,20}){1,20}$"}, "pattern .*nested repeats", "c"),
        ({"type": "string", "not": {"pattern": "(?=a)b"}}, "not at", "c"),
        ({"oneOf": [{"type": "integer", "multipleOf": 2}, {"type": "integer", "multipleOf": 3}]}, "oneOf", 6),
        ({"$ref": "other.json"}, "ref .*does not point", 1),
        ({"type": "integer", "required": True, "minimum": "1"}, "minimum .*malformed", 0),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "properties .*1000 entries", {}),
        ({"type": "array", "minItems": 10**7}, "minItems", []),
        (
            {"type": "object", "patternProperties": {r"(a)\1": {}}, "additionalProperties": False},
            "patternProperties",
            {"aa": 1},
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
    assert [cause.split()[0] in line and "properties/y" not in line for line in log] == [True, True]
    text = value if isinstance(value, str) else json.dumps(value)
    for x, allowed in ((1, True), (0.5, False)):
        assert accepts(as_format, json.dumps({"x": x, "y": value})) == allowed
        assert accepts(as_tool, call("f", x=x, y=text)) == allowed


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"anyOf": [{"$ref": "#"}, {"type": "null"}]}])
def test_a_schema_that_is_defined_by_itself_is_refused(schema):
    with pytest.raises(RequestError, match="back to itself"):
        grammar(schema=schema)


@pytest.mark.parametrize("last", [{}, {"items": {"$ref": "#"}}])
def test_references_that_would_overflow_the_stack_are_refused_if_strict_and_else_cut(last):
    with pytest.raises(RequestError, match="levels deep"):
        grammar(schema=chain(1500, last), strict=True)
    log = []
    assert accepts(grammar(schema=chain(1500, last), warn=log.append), '{"a": {"a": null}}')
    assert len(log) == 1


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
OVERLAPPING = {"type": "object", "patternProperties": {"a": {"minimum": 5}, "b": {"maximum": 5}}}
NO_DOUBLE_DOT = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}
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
        (beside_point({"type": "object", "$ref": "#"}), {"x": 1, "y": {"x": 2}}, {"x": 1, "y": {}}),
        (beside_point({"enum": [[1, {"a": 2}], 3]}), {"x": 1, "y": [1, {"a": 2}]}, {"x": 1, "y": [1, {}]}),
        (
            beside_point({"type": "array", "maxItems": 10**6, "minItems": 2}),
            {"x": 1, "y": [1, 2]},
            {"x": 1, "y": [1]},
        ),
        (beside_point(OVERLAPPING), {"x": 1, "y": {"a": 9, "ab": 5, "b": 1}}, {"x": 1, "y": {"ab": 9}}),
        (beside_point(NO_DOUBLE_DOT), {"x": 1, "y": "a.b"}, {"x": 1, "y": "a..b"}),
        (
            beside_point({"type": "string", "format": "date"}),
            {"x": 1, "y": "2024-02-29"},
            {"x": 1, "y": "today"},
        ),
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
    ids=range(19),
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


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("array", "[-7e6010]", [-sys.float_info.max]),
        ("number", "9e999999", sys.float_info.max),
        ("integer", "9" * 5000, int(sys.float_info.max)),
    ],
    ids=range(3),
)
def test_a_forced_calls_number_beyond_a_double_keeps_its_type(strict, kind, text, value):
    tools = built(
        tools=[Tool("f", None, {"properties": {"a": {"type": kind}}}, strict)], must_call=True
    ).tools
    [made] = read(TOKENIZER.encode(call("f", a=text)), False, tools)["tool_calls"]
    assert made["arguments"] == {"a": value}


def orders(schema, keys):
    """The orders of some of these one-letter keys that an answer may have."""
    rules = grammar(schema=schema)
    tried = [order for count in range(4) for order in itertools.product(keys, repeat=count)]
    return {
        "".join(order)
        for order in tried
        if accepts(rules, "{" + ",".join(f'"{key}":1' for key in order) + "}")
    }


ABC = {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}}
IF_B_THEN_C = {"if": {"properties": {"b": {"const": 1}}}, "then": {"required": ["c"]}}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (ABC, ",a,b,c,ab,ac,ba,bc,ca,cb,abc,acb,bac,bca,cab,cba"),
        (ABC | {"required": ["b"]}, "b,ab,ba,bc,abc,bac,bca"),
        (ABC | {"required": ["c", "a"]}, "ac,abc,acb"),
        (ABC | {"required": ["a"], "minProperties": 2, "maxProperties": 2}, "ab,ac"),
        ({"allOf": [IF_B_THEN_C], **ABC, "required": ["a", "b"]}, "abc"),
        ({"properties": {}, "maxProperties": 1}, ",z"),
        ({"properties": {"a": {}}, "additionalProperties": True, "maxProperties": 2}, ",a,z,az,za,zz"),
    ],
    ids=range(7),
)
def test_required_keys_keep_their_order_and_an_optional_one_is_never_passed_for_good(schema, expected):
    assert orders(schema, [*schema["properties"], "z"]) == set(expected.split(","))


def test_an_answer_that_breaks_a_keyword_left_out_is_an_error_unless_a_best_effort_was_asked_for():
    schema = {"properties": {"secret": {"type": "array", "uniqueItems": True}}}
    check = built(schema=schema, best_effort=False).check
    check('{"secret": ["a", "b", 9e999]}')
    with pytest.raises(RequestError, match=r"#/secret.*uniqueItems"):
        check('{"secret": ["a", "a"]}')
    log = []
    assert built(schema=schema, warn=log.append).check is None
    assert ["secret" in line for line in log] == [False]
    assert built(schema=POINT, best_effort=False).check is None


def test_a_schema_that_can_be_neither_enforced_nor_checked_is_refused_and_nothing_is_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    for part in ({"$ref": other.as_uri()}, {"minimum": "1"}):
        with pytest.raises(RequestError, match="cannot be enforced"):
            built(schema=beside_point(part), best_effort=False)


def test_a_schema_cannot_keep_the_compiler_or_the_validator_busy(monkeypatch):
    monkeypatch.setattr("clover_serve.chat.grammar.probes.MAX_TRIAL_SECONDS", 0.3)
    schema = {"type": "array", "anyOf": [{"items": {"$ref": "#"}}, {"contains": {"$ref": "#"}}]}
    slow = {"type": "string", "pattern": r"^(a*)*\1b(?<!c)$"}
    with pytest.raises(RequestError, match="does not fit"):
        built(schema=slow, best_effort=False).check(json.dumps("a" * 200))
    with pytest.raises(RequestError, match="does not fit"):  # each level could double the work
        built(schema=schema, best_effort=False).check("[" * 60 + "1" + "]" * 60)
    with pytest.raises(RequestError, match=r"multipleOf.*takes too long"):
        grammar(schema={"allOf": [{"multipleOf": 70}, {"multipleOf": 2 * 10**9}]}, strict=True)
    assert accepts(grammar(schema=POINT), '{"x": 1}')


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
    assert len(log) == 1


def test_a_tool_may_require_the_most_parameters_allowed():
    names = [f"p{n}" for n in range(64)]
    rules = forced({"required": names})
    assert accepts(rules, call("f", **dict.fromkeys(reversed(names), "a")))
    assert not accepts(rules, call("f", **dict.fromkeys(names[:-1], "a")))
