import itertools
import random
import re

import jsonschema_rs
import pytest
from llguidance import LLMatcher, LLTokenizer

from clover_serve.chat.conversation import Tool
from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, RegexFormat
from clover_serve.chat.grammar.patterns import FORMATS, search, whole_match
from clover_serve.chat.grammar.schemas import SchemaError
from clover_serve.util.errors import RequestError
from tests.chat.grammar.test_schemas import FORCED, built, call, grammar, read
from tests.support.matching import TOKENIZER, accepts, wander

LISTS = r"""
# A comment, and a rule over several lines.
root ::= list
list ::= "[" ( item
    ("," item)* )? "]" |
  "\x41\u00e9"{2}
item ::= list | [^\[\],#-]+ "a" |
"""


@pytest.mark.parametrize(
    ("output_format", "allowed", "refused"),
    [
        (ChoiceFormat(("yes", 'yes, "or"\n', "🐝", "")), ["yes", 'yes, "or"\n', "🐝", ""], ["ye", "no"]),
        (RegexFormat(r"^\d{2}/\d+$"), ["12/3"], ["12/", "x12/3"]),
        (RegexFormat("\n? a|b"), ["\n a", " a", "b"], ["a"]),
        (GrammarFormat('root ::= word "a" .\nword ::= [a-z]+'), ["baa\n", "aab"], ["ab", "bbb"]),
        (GrammarFormat(LISTS), ["[ba,[aa],]", "AéAé", "[\na]"], ["[b]", "Aé", "[-a]"]),
        (GrammarFormat('\ufeffroot ::= "a" | my-Rule\r\nmy-Rule ::= "#" "/"\r\n'), ["a", "#/"], ["#"]),
        (
            GrammarFormat('start: "n=" value\nvalue: %json {"type": "integer", "format": "x"}'),
            ["n=1"],
            ["n=a"],
        ),
    ],
    ids=["choice", "regex", "regex-with-spaces", "gbnf", "gbnf-recursive", "gbnf-from-windows", "lark"],
)
def test_a_text_format_shapes_the_answer_after_free_reasoning(output_format, allowed, refused):
    for thinking, before in ((False, ""), (True, "Hm.\n</think>\n\n")):
        rules = grammar(thinking, output_format=output_format, tools=FORCED)
        assert [text for text in [*allowed, *refused] if accepts(rules, before + text)] == allowed
        assert accepts(rules, before + call("nothing"))


@pytest.mark.parametrize(
    ("output_format", "cause"),
    [
        (RegexFormat("(?<=a)b"), "look-"),
        (RegexFormat(r"((?!ab).)*"), "look-ahead cannot be repeated"),
        (RegexFormat(r"(a)\1"), "backreferences"),
        (GrammarFormat('start: p::0\np::_: p::incr(_) "a" | "b"'), "parameters"),
        (GrammarFormat('start: /(é-)+/ "é-"'), "dead end"),
        (RegexFormat("a)|(b"), "brackets"),
        (RegexFormat("(?=a)b"), "no text fits"),
        (GrammarFormat('root ::= ("yes" | "no"'), "brackets in the rule root"),
        (GrammarFormat('start: A "a"\nA: /a+/'), "dead end"),
        (GrammarFormat('start: /[a-z ]{70}/ ":" NL "\\n" "Body"\nNL: /\\n+/'), "dead end"),
        (RegexFormat("((.{1,20}){1,20}){1,20}"), "nested repeats"),
        (ChoiceFormat(("a" * 2**20,)), "256 KiB"),
        (GrammarFormat("some words"), "not GBNF"),
        (GrammarFormat('top ::= "a"'), "root is not defined"),
        (GrammarFormat('root ::= "a" loop\nloop ::= loop'), "dead end"),
        (GrammarFormat("start: a\na[max_tokens=3]: /a+/"), "max_tokens"),
        (GrammarFormat('start: %json {"$ref": "#"}'), "back to itself"),
        (GrammarFormat("start: %json 3"), "not a schema"),
        (GrammarFormat("start: A0\n" + "".join(f'A{n}: "a" A{n + 1}\n' for n in range(9000))), "1000 rules"),
    ],
    ids=range(19),
)
def test_a_format_that_cannot_be_matched_is_refused_with_its_cause(output_format, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        grammar(output_format=output_format)
    assert caught.value.param == output_format.param
    with pytest.raises(RequestError, match=f"tool 'f'.*{cause}"):
        grammar(tools=[Tool("f", custom=True, input_format=output_format)])


BYTES = LLTokenizer("byte", slices=[])
PIECES = [*"ab-.|", "a*", "[ab]+", "-?", r"\w", r"\b", r"\B", "^", "$", r"\A", r"\Z"]
TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab-", repeat=size)]


def random_pattern(chance, depth=0):
    return "".join(
        f"{chance.choice(['(', '(?:', '(?=', '(?!'])}{random_pattern(chance, depth + 1)})"
        if depth < 2 and chance.random() < 0.25
        else chance.choice(PIECES)
        for _ in range(chance.randint(1, 4))
    )


@pytest.mark.parametrize(("terminal_of", "match"), [(whole_match, re.fullmatch), (search, re.search)])
def test_anchors_word_boundaries_and_look_ahead_mean_what_they_do_in_python(terminal_of, match):
    chance, matched = random.Random(0), 0
    for pattern in (random_pattern(chance) for _ in range(120)):
        texts = TEXTS[r"\B" in pattern :]  # Python's versions disagree on `\B` in an empty text
        try:
            matcher = LLMatcher(BYTES, f"start: T\nT: {terminal_of(pattern)}", log_level=0)
            copies = {text: matcher.deep_copy() for text in texts}
            found = [
                t
                for t, copy in copies.items()
                if copy.consume_tokens(list(t.encode())) and copy.is_accepting()
            ]
        except SchemaError:
            found = []
        assert found == [text for text in texts if match(pattern, text)], pattern
        matched += bool(found)
    assert matched > 40


USUAL = {
    "date": "2000-02-29",
    "time": "23:59:00.5+01:00",
    "date-time": "2024-12-31T08:00:00Z",
    "duration": "P1DT2H30M",
    "email": "first.last+tag@mail.example.org",
    "hostname": "a-1.example.org",
    "ipv4": "192.168.0.255",
    "ipv6": "2001:db8::8a2e:1",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "uri": "https://me@example.org:8080/a%20b/?c=d&e#f",
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_raw_parameter_in_a_format_is_what_a_validator_takes_for_it(name):
    schema = {"properties": {"a": {"type": "string", "format": name, "maxLength": 60}}, "required": ["a"]}
    rules, tools, *_ = built(tools=[Tool("f", None, schema, True)], must_call=True, parallel=False)
    assert accepts(rules, call("f", a=USUAL[name]))
    for seed in range(8):
        [made] = read(wander(rules, random.Random(seed), [USUAL[name], *".:/@-0"]), False, tools)[
            "tool_calls"
        ]
        jsonschema_rs.validate(schema, made["arguments"], validate_formats=True)


EDITS = GrammarFormat(r"""
start: "begin" LF line+ "end" LF?
line: /[+<]/ /.*/ LF
%import common.LF
""")


@pytest.mark.parametrize(
    ("input_format", "pattern", "inputs"),
    [
        (RegexFormat("[0-9]{3}"), "[0-9]{3}", ["123"]),
        (RegexFormat("(?s).+"), "(?s).+", ["a", "a\n", "<b>\n</parameter>\n</function>\nc"]),
        (RegexFormat("[^>]*"), "[^>]*", ["", "a <"]),
        (GrammarFormat("start: /[a-z]/+"), "[a-z]+", ["parameter", "function"]),
        (GrammarFormat('start: "a"+\n%ignore /[ \\n]+/'), "a[a \n]*", ["a a\na"]),
        (EDITS, r"begin\n([+<].*\n)+end\n?", ["begin\n+a\n</b>\nend", "begin\n+\nend\n"]),
    ],
    ids=range(6),
)
def test_a_custom_tools_input_always_follows_its_grammar(input_format, pattern, inputs):
    custom = Tool("f", custom=True, input_format=input_format)
    rules, tools, *_ = built(tools=[custom, Tool("other")])
    for text in inputs:
        reply = f"So:\n{call('f', input=text)}\n{call('other', a=1)}"
        assert accepts(rules, reply)
        made = read(TOKENIZER.encode(reply), False, tools)["tool_calls"]
        assert [one["arguments"] for one in made] == [text, {"a": 1}]
    rules = grammar(tools=[custom], must_call=True, parallel=False)
    for seed in range(10):
        tokens = wander(
            rules, random.Random(seed), ["\n</parameter>\n</function>\n</tool_call>", "\nend", "a"]
        )
        [made] = read(tokens, False, tools)["tool_calls"]
        assert re.fullmatch(pattern, made["arguments"])
