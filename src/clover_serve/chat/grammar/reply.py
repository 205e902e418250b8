"""Builds the llguidance grammar of a whole reply: free reasoning, then an answer in some format, or tool calls."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from clover_serve.chat.conversation import Tool
from clover_serve.chat.formats import GrammarFormat, JsonFormat, OutputFormat
from clover_serve.chat.grammar.json_rules import json_rule
from clover_serve.chat.grammar.layout import ANSWER_GAP, CUSTOM_INPUT, FUNCTION, INPUT_CLOSING, PARAMETER
from clover_serve.chat.grammar.leniency import Leniency, grammar_deadline
from clover_serve.chat.grammar.parameters import ANY_PARAMETERS, RAW_VALUES, ParameterRules, is_tag_name
from clover_serve.chat.grammar.probes import violation
from clover_serve.chat.grammar.rules import TEXT, LarkRules, literal
from clover_serve.chat.grammar.schemas import (
    TYPE_NAMES,
    SchemaError,
    TooComplexError,
    UnsatisfiableError,
    listed,
)
from clover_serve.chat.grammar.simplify import simplified
from clover_serve.chat.grammar.text_formats import text_grammar
from clover_serve.chat.tokenizer import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL, Tokenizer
from clover_serve.util.errors import RequestError

Warn = Callable[[str], None]

_CODE = "invalid_json_schema"


class ReplyGrammar(NamedTuple):
    """A reply's grammar, and what else the reader of that reply needs."""

    text: str
    # As the parser must know them: a strict one's schema simplified, a custom one's grammar in Lark.
    tools: list[Tool]
    # Given a finished answer, raises RequestError if it breaks a keyword that the grammar left out. It blocks.
    check: Callable[[str], None] | None
    call_checks: Mapping[str, Callable[[str], None]]  # the same for a call's arguments, by the tool's name


def reply_grammar(
    tokenizer: Tokenizer,
    warn: Warn,
    *,
    thinking: bool,
    output_format: OutputFormat | None,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    parallel: bool = True,
    checks_calls: bool = False,
) -> ReplyGrammar:
    """The grammar of a reply whose answer is calls to `tools`, or in the format, or else prose. Raises RequestError."""
    writer = _ReplyRules(tokenizer, warn)
    functions = [writer.function(tool, must_call or tool.strict) for tool in tools]
    calls = writer.calls([name for name, _ in functions], parallel) if tools else ""
    or_calls = f" | {calls}" if calls else ""
    gap = r"/\n{1,2}/? " if thinking else ""
    if must_call:
        answer = gap + calls
    elif isinstance(output_format, JsonFormat):
        answer = f"{gap}({writer.json(output_format)}{or_calls})"
    elif output_format:
        # The gap is fixed, so that the parser can tell it from an answer that begins with a line break.
        with _refusing(f"The field {output_format.param}", output_format.param):
            text = writer.subgrammar(text_grammar(output_format))
        answer = f"{literal(ANSWER_GAP) if thinking else ''} ({text}{or_calls})"
    else:
        answer = f"{writer.prose(TOOL_CALL)} ({calls})?"
    reasoning = f"{writer.prose(END_THINK)} {writer.token(END_THINK)} " if thinking else ""
    return ReplyGrammar(
        writer.grammar(reasoning + answer),
        [tool for _, tool in functions],
        writer.check,
        writer.call_checks if checks_calls else {},
    )


class _ReplyRules:
    """The writer of one reply's grammar. Each method adds rules, and returns what stands for them."""

    def __init__(self, tokenizer: Tokenizer, warn: Warn) -> None:
        self.check: Callable[[str], None] | None = None
        self.call_checks: dict[str, Callable[[str], None]] = {}
        self._tokenizer, self._warn = tokenizer, warn
        self._rules, self._deadline = LarkRules(), grammar_deadline()
        self._subgrammars: dict[str, str] = {}  # the name of each, by its text
        self._rules.define(*RAW_VALUES, f"quoted: (RAW? {self._markup()})*")

    def grammar(self, start: str) -> str:
        grammar = self._rules.grammar(start)
        inner = [{"name": name, "lark_grammar": text} for text, name in self._subgrammars.items()]
        return json.dumps({"grammars": [{"lark_grammar": grammar}, *inner]}) if inner else grammar

    def token(self, control: str) -> str:
        """A control token is named by its id, which ordinary text can never match."""
        if (token := self._tokenizer.control_id(control)) is None:
            raise RequestError(f"This model has no {control} token, so its reply cannot be constrained.")
        return f"<[{token}]>"

    def prose(self, ending: str) -> str:
        """Free text, which may mention any control token but the one that ends it."""
        return f"{TEXT}? ({self._markup(ending)} {TEXT}?)*"

    def subgrammar(self, lark: str) -> str:
        """A client's grammar, whose names and ignored text stay its own."""
        self._rules.has_patterns = True
        return "@" + self._subgrammars.setdefault(lark, f"text{len(self._subgrammars)}")

    def json(self, wanted: JsonFormat) -> str:
        leniency, subject = Leniency(wanted.strict, self._deadline), f"The schema in {wanted.param}"
        with _refusing(subject, wanted.param, wanted.strict):
            # Loosened, a misspelt type at the top would leave nothing of the schema.
            named = wanted.schema.get("type", "object")
            if unknown := [name for name in listed(named) or [named] if name not in TYPE_NAMES.values()]:
                raise UnsatisfiableError(f"{unknown[0]!r:.80} is not a type")
            rule = json_rule(self._rules, simplified(wanted.schema, leniency), leniency)
            if wanted.best_effort:
                self._report(subject, leniency)
            elif leniency.loosened:
                formats = "format" in leniency.loosened
                find = partial(violation, wanted.schema, formats=formats)
                if cause := find(None):
                    raise SchemaError(cause)
                self.check = partial(_check, find, wanted.param, sorted(leniency.loosened))
        return rule

    def calls(self, functions: list[str], parallel: bool) -> str:
        body = f"{self.token(TOOL_CALL)} ({' | '.join(functions)}) {self.token(END_TOOL_CALL)}"
        with _refusing("The tools", "tools"):
            call = self._rules.add(body)
        return rf'{call} ("\n" {call})*' if parallel else call

    def function(self, tool: Tool, enforced: bool) -> tuple[str, Tool]:
        """What stands between `<tool_call>` and `</tool_call>`, and the tool as the parser must know it."""
        if not is_tag_name(tool.name):
            message = (
                f"The tool {tool.name!r:.80} cannot be enforced: its name cannot stand in a tag. Rename it."
            )
            raise RequestError(message, param="tools", code=_CODE)
        opening = f"\n{FUNCTION}{tool.name}>\n"
        leniency, subject = Leniency(tool.strict, self._deadline), f"The schema of the tool {tool.name!r}"
        if tool.input_format:
            with _refusing(f"The grammar of the tool {tool.name!r}", "tools"):
                leniency.check_time()
                lark, opening = text_grammar(tool.input_format), f"{opening}{PARAMETER}{CUSTOM_INPUT}>\n"
                rule = self._rules.add(f"{literal(opening)} {self.subgrammar(lark)} {self._input_closing()}")
            return rule, replace(tool, input_format=GrammarFormat(lark))
        with _refusing(subject, "tools", tool.strict):
            parameters = ANY_PARAMETERS
            if enforced:
                try:
                    writer = ParameterRules(
                        self._rules, simplified(tool.parameters or {}, leniency), leniency
                    )
                    parameters = writer.write()
                    tool = replace(tool, parameters=writer.enforced) if tool.strict else tool
                except SchemaError:
                    if tool.strict:
                        raise
                    leniency.loosened = {"any of its keywords"}
            self._report(subject, leniency)
            if leniency.loosened:
                find = partial(violation, tool.parameters or {}, formats="format" in leniency.loosened)
                self.call_checks[tool.name] = partial(_check, find, "tools", sorted(leniency.loosened))
            return self._rules.add(rf'{literal(opening)} {parameters} "\n"'), tool

    def _input_closing(self) -> str:
        """Any tail of the tags after a custom tool's input.

        The input's last terminal is greedy, and may have taken the start of the tags, or all of them. Each character
        is a terminal of its own, since a longer one would in turn take the start of an input that resembles it.
        """
        return reduce(lambda head, last: self._rules.add(f"({head} {literal(last)})?"), INPUT_CLOSING, "")

    def _markup(self, left_out: str | None = None) -> str:
        """The control tokens that text may mention."""
        markup = [tag for tag in (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL) if tag != left_out]
        ids = [str(token) for tag in markup if (token := self._tokenizer.control_id(tag)) is not None]
        return f"<[{','.join(ids)}]>" if ids else r'"\n"'

    def _report(self, subject: str, leniency: Leniency) -> None:
        """The log names the keywords alone, as a schema's own text may be private."""
        if leniency.loosened:
            keywords = ", ".join(sorted(leniency.loosened))
            self._warn(
                f"{subject} is enforced without {keywords}. With strict set, the reply says where and why."
            )


def _check(find: Callable[[str], str | None], param: str, loosened: list[str], answer: str) -> None:
    if cause := find(answer):
        message = (
            f"The answer does not fit the schema in {param}: {cause}. A grammar cannot enforce "
            f"{', '.join(loosened)} here, so ask for it in the prompt, or take it out of the schema."
        )
        raise RequestError(message, param=param, code=_CODE)


@contextmanager
def _refusing(subject: str, param: str, strict: bool = False) -> Iterator[None]:
    """Turns the reason why something cannot be enforced into the client's error."""
    try:
        yield
    except (SchemaError, TooComplexError) as error:
        if isinstance(error, TooComplexError):
            advice = "Send fewer or smaller schemas"
        elif strict and not isinstance(error, UnsatisfiableError):
            advice = "Remove that, or set strict to false to have the rest enforced"
        else:
            advice = "Correct it"
        raise RequestError(
            f"{subject} cannot be enforced: {error}. {advice}.", param=param, code=_CODE
        ) from error
