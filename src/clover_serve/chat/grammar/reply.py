"""Builds the llguidance grammar of a whole reply: free reasoning, then an answer in some format, or tool calls."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from clover_serve.chat.conversation import Tool
from clover_serve.chat.formats import JsonFormat, OutputFormat
from clover_serve.chat.grammar.layout import ANSWER_GAP
from clover_serve.chat.grammar.leniency import Leniency, grammar_deadline
from clover_serve.chat.grammar.parameters import ANY_PARAMETERS, ParameterRules, is_tag_name
from clover_serve.chat.grammar.rules import LarkRules, literal
from clover_serve.chat.grammar.schemas import (
    TYPE_NAMES,
    SchemaError,
    TooComplexError,
    UnsatisfiableError,
    listed,
)
from clover_serve.chat.grammar.simplify import simplified
from clover_serve.chat.grammar.text_formats import text_grammar
from clover_serve.chat.tokenizer import END_THINK, END_TOOL_CALL, TOOL_CALL, Tokenizer
from clover_serve.util.errors import RequestError

Warn = Callable[[str], None]

_MOST_LOGGED = 5  # loosened keywords, of one schema


class ReplyGrammar(NamedTuple):
    """A reply's grammar, and the tools as the parser of that reply must know them."""

    text: str
    tools: list[Tool]


def enforceable(output_format: OutputFormat | None, warn: Warn) -> OutputFormat | None:
    """The format, unless it is one of text that does not compile. Releases took such requests, so they still pass."""
    if output_format is None or isinstance(output_format, JsonFormat):
        return output_format
    try:
        text_grammar(output_format)
    except (SchemaError, TooComplexError) as error:
        warn(f"The field {output_format.param} is ignored: {error}.")
        return None
    return output_format


def reply_grammar(
    tokenizer: Tokenizer,
    warn: Warn,
    *,
    thinking: bool,
    output_format: OutputFormat | None,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    parallel: bool = True,
) -> ReplyGrammar:
    """Raises RequestError. The answer is calls to `tools`, or else in the `enforceable` format, or else prose."""
    rules, deadline = LarkRules(tokenizer), grammar_deadline()
    calls = ""
    functions = [_function(rules, tool, must_call or tool.strict, deadline, warn) for tool in tools]
    if tools:
        names = " | ".join(name for name, _ in functions)
        call = f"{rules.token(TOOL_CALL)} ({names}) NEWLINE {rules.token(END_TOOL_CALL)}"
        with _enforcing("The tools", "tools", Leniency(False), warn):
            call = rules.add(call)
        calls = f"{call} (NEWLINE {call})*" if parallel else call
    or_calls = f" | {calls}" if calls else ""
    gap = "GAP? " if thinking else ""
    text_answer = None
    if must_call:
        answer = gap + calls
    elif isinstance(output_format, JsonFormat):
        answer = f"{gap}({_json(rules, output_format, deadline, warn)}{or_calls})"
    elif output_format:
        # The gap is fixed, so that the parser can tell it from an answer that begins with a line break.
        text_answer = text_grammar(output_format)
        answer = f"{literal(ANSWER_GAP) if thinking else ''} (@answer{or_calls})"
    else:
        answer = f"{rules.text_without(TOOL_CALL)} ({calls})?"
    reasoning = f"{rules.text_without(END_THINK)} {rules.token(END_THINK)} " if thinking else ""
    grammar = rules.grammar(reasoning + answer)
    if text_answer is not None:
        parts = [{"lark_grammar": grammar}, {"name": "answer", "lark_grammar": text_answer}]
        grammar = json.dumps({"grammars": parts})
    return ReplyGrammar(grammar, [tool for _, tool in functions])


def _json(rules: LarkRules, wanted: JsonFormat, deadline: float, warn: Warn) -> str:
    leniency = Leniency(wanted.strict, deadline)
    with _enforcing(f"The schema in {wanted.param}", wanted.param, leniency, warn):
        # Loosened, a misspelt type at the top would leave nothing of the schema.
        named = wanted.schema.get("type", "object")
        if unknown := [name for name in listed(named) or [named] if name not in TYPE_NAMES.values()]:
            raise UnsatisfiableError(f"{unknown[0]!r:.80} is not a type")
        return rules.json(simplified(wanted.schema, leniency))


def _function(rules: LarkRules, tool: Tool, enforced: bool, deadline: float, warn: Warn) -> tuple[str, Tool]:
    if not is_tag_name(tool.name):
        message = f"The tool {tool.name!r:.80} cannot be enforced: its name cannot stand in a tag. Rename it."
        raise RequestError(message, param="tools", code="invalid_json_schema")
    leniency = Leniency(tool.strict, deadline)
    with _enforcing(f"The schema of the tool {tool.name!r}", "tools", leniency, warn):
        schema, parameters = tool.parameters or {}, ANY_PARAMETERS
        if enforced:
            try:
                writer = ParameterRules(rules, simplified(schema, leniency), leniency)
                parameters = writer.write()
                tool = replace(tool, parameters=writer.enforced) if tool.strict else tool
            except SchemaError as error:
                if tool.strict:
                    raise
                leniency.loosened = [f"any of its keywords ({error})"]
        opening = f"\n<function={tool.name}>\n"
        return rules.add(f"{literal(opening)} {parameters}"), tool


@contextmanager
def _enforcing(subject: str, param: str, leniency: Leniency, warn: Warn) -> Iterator[None]:
    """Tells what became of one schema: a refusal to the client, and loosened keywords to the log."""
    try:
        yield
    except (SchemaError, TooComplexError) as error:
        if isinstance(error, TooComplexError):
            cause = f"{error}. Send fewer or smaller schemas"
        elif leniency.strict and not isinstance(error, UnsatisfiableError):
            cause = f"{error}. Remove that, or set strict to false to have the rest enforced"
        else:
            cause = f"{error}. Correct it"
        message = f"{subject} cannot be enforced: {cause}."
        raise RequestError(message, param=param, code="invalid_json_schema") from error
    if loosened := list(dict.fromkeys(leniency.loosened)):
        more = f"; and {len(loosened) - _MOST_LOGGED} more" if len(loosened) > _MOST_LOGGED else ""
        warn(f"{subject} is enforced without {'; '.join(loosened[:_MOST_LOGGED])}{more}.")
