"""Generated schemas, on which our grammars and an independent validator must agree."""

import json
import random
from decimal import Decimal

import jsonschema_rs
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from clover_serve.chat.conversation import Tool
from clover_serve.chat.grammar.json_rules import json_grammar
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.schemas import SchemaError, UnsatisfiableError
from clover_serve.chat.grammar.simplify import simplified
from clover_serve.util.errors import RequestError
from tests.chat.grammar.test_schemas import built, read
from tests.support.matching import TOKENIZER, wander

BYTES = LLTokenizer("byte", slices=[])
KEYS = st.sampled_from("ab")
SCALARS = [None, True, False, -1, 0, 1, 2, 1.5, "", "a", "b", "ab", "1", "null"]
# An object has at most one property, since a grammar fixes their order. Calls, below, have several.
VALUES = [
    *SCALARS,
    [],
    [1],
    ["a"],
    [1, 1],
    [1, "a"],
    {},
    *({key: value} for key in "abc" for value in SCALARS[::2]),
]
COUNTS = st.integers(0, 2)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PLAIN = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=3, unique_by=repr),
    "const": st.sampled_from(SCALARS),
    "pattern": st.sampled_from(["^a", "b$", "^a|1", "^[ab]*$", "(?=a)"]),
    "required": st.lists(KEYS, max_size=2, unique=True),
    "uniqueItems": st.booleans(),
    "multipleOf": st.just(2),
    "format": st.just("file-path"),
    **dict.fromkeys(
        ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"), COUNTS
    ),
    **dict.fromkeys(("minProperties", "maxProperties"), st.integers(0, 1)),
}


def some_of(keywords):
    pairs = st.one_of([st.tuples(st.just(keyword), values) for keyword, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def nesting(inner):
    by_key = st.dictionaries(KEYS, inner, min_size=1)
    return some_of(
        {
            "type": PLAIN["type"],
            "required": PLAIN["required"],
            "properties": by_key,
            "dependentSchemas": by_key,
        }
        | dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), st.lists(inner, min_size=1, max_size=3))
        | dict.fromkeys(("not", "items", "additionalProperties", "propertyNames"), inner)
    ) | st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner})


PARTS = st.recursive(some_of(PLAIN) | st.just({"$ref": "#/$defs/shared"}), nesting, max_leaves=4)
SCHEMAS = st.builds(lambda part, shared: part | {"$defs": {"shared": shared}}, PARTS, some_of(PLAIN))
ENDINGS = [
    '"',
    "}",
    "]",
    "1",
    "null",
    "\n</parameter>\n<parameter=",
    "\n</parameter>\n</function>",
    "</function>",
]


@settings(max_examples=100)
@given(SCHEMAS, st.booleans())
def test_a_grammar_passes_no_invalid_value_unless_loosened_and_bars_no_valid_one_unless_strict(
    schema, strict
):
    valid = [value for value in VALUES if jsonschema_rs.is_valid(schema, value)]
    leniency, names_keys = (
        Leniency(strict),
        any(word in str(schema) for word in ("'properties'", "dependent")),
    )
    try:
        matcher = LLMatcher(BYTES, json_grammar(simplified(schema, leniency), leniency), log_level=0)
    except SchemaError as error:
        assert strict or (isinstance(error, UnsatisfiableError) and not valid)
        return
    for value in VALUES:
        is_valid, copy = any(value is one for one in valid), matcher.deep_copy()
        is_derived = copy.consume_tokens(list(json.dumps(value).encode())) and copy.is_accepting()
        # An object keeps to the keys that its schema names, so `properties` may bar a valid one.
        may_bar = strict or (isinstance(value, dict) and value and names_keys)
        assert is_derived == is_valid or (may_bar if is_valid else leniency.loosened), value


def test_every_call_that_a_strict_tools_grammar_allows_is_read_as_valid_arguments():
    checked = []

    @settings(max_examples=60)
    @given(SCHEMAS, PARTS, st.booleans())
    def check(first, second, at_top):
        definitions = {"$defs": first.pop("$defs")}
        schema = {"type": "object", "properties": {"a": first, "b": {} if at_top else second}, **definitions}
        schema |= {"allOf": [second]} if at_top else {"required": ["a"]}
        try:
            grammar, tools, *_ = built(tools=[Tool("f", None, schema, True)], must_call=True, parallel=False)
        except RequestError:
            return
        for seed in range(3):
            if tokens := wander(grammar, random.Random(seed), ENDINGS, limit=200):
                [call] = read(tokens, False, tools)["tool_calls"]
                jsonschema_rs.validate(schema, call["arguments"])
                checked.append(call["arguments"])

    check()
    assert sum(map(bool, checked)) >= 30


def test_every_answer_that_a_grammar_allows_is_valid_and_none_meets_a_dead_end():
    checked = []

    @settings(max_examples=60)
    @given(SCHEMAS, st.sampled_from(["object", "array"]))
    def check(schema, kind):
        schema |= {"type": kind}
        try:
            grammar = built(schema=schema, strict=True).text
        except RequestError:
            return
        for seed in range(3):
            if tokens := wander(grammar, random.Random(seed), [*ENDINGS, '"a":', '"b":', ","], limit=200):
                checked.append(json.loads(TOKENIZER.decode(tokens), parse_float=Decimal))
                jsonschema_rs.validate(schema, checked[-1])

    check()
    assert sum(map(bool, checked)) >= 30
