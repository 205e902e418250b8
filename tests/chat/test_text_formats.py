import pytest

from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, RegexFormat
from clover_serve.chat.grammar import enforceable
from tests.chat.test_grammar import FORCED, call, grammar
from tests.support.matching import accepts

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
    assert enforceable(output_format, pytest.fail) == output_format
    for thinking, before in ((False, ""), (True, "Hm.\n</think>\n\n")):
        rules = grammar(thinking, output_format=output_format, tools=FORCED)
        assert [text for text in [*allowed, *refused] if accepts(rules, before + text)] == allowed
        assert accepts(rules, before + call("nothing"))


@pytest.mark.parametrize(
    ("output_format", "cause"),
    [
        (RegexFormat("(?=a)"), "look-around"),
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
    ids=range(10),
)
def test_a_format_that_cannot_be_matched_is_ignored_and_the_log_says_why(output_format, cause):
    log = []
    assert enforceable(output_format, log.append) is None
    [line] = log
    assert output_format.param in line
    assert cause in line
