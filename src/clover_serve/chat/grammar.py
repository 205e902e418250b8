"""Builds the llguidance grammar of a whole reply: free reasoning, then JSON or tool calls.

Calls keep the layout that the model was trained on (see calls.py), so a string stays raw text, and only other
values are JSON. Control tokens are named by id, which ordinary text can never match.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from clover_serve.chat.calls import END_FUNCTION, END_PARAMETER, PARAMETER, VALUE_ENDS
from clover_serve.chat.conversation import JsonObject, Tool
from clover_serve.chat.formats import JsonFormat, OutputFormat
from clover_serve.chat.limits import MAX_GRAMMAR_BYTES, MAX_PARAMETERS
from clover_serve.chat.scanner import MAX_NAME
from clover_serve.chat.schemas import SchemaError, branches, checked, follow, is_leaf, listed, standalone
from clover_serve.chat.tokenizer import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL, Tokenizer
from clover_serve.chat.values import declared_types
from clover_serve.util.errors import RequestError

# Room to indent, but not for a model that has lost its way to write spaces until the limit.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,40}"}}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
_CONDITIONS = {"not", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_ACROSS_PARAMETERS = {"anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties"}


def reply_grammar(
    tokenizer: Tokenizer,
    *,
    thinking: bool,
    output_format: OutputFormat | None,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    parallel: bool = True,
) -> str:
    """Raises RequestError. The answer is calls to `tools`, or else JSON if there is a `schema`, or else prose."""
    rules = _Rules(tokenizer)
    calls = ""
    if tools:
        functions = " | ".join(rules.function(tool, enforced=must_call or tool.strict) for tool in tools)
        call = rules.add(f"{rules.token(TOOL_CALL)} ({functions}) NEWLINE {rules.token(END_TOOL_CALL)}")
        calls = f"{call} (NEWLINE {call})*" if parallel else call
    gap = "GAP? " if thinking else ""
    if must_call:
        answer = gap + calls
    elif isinstance(output_format, JsonFormat):
        with rules.blaming(f"The schema in {output_format.param}", output_format.param):
            value = rules.json(checked(output_format.schema))
        answer = f"{gap}({value} | {calls})" if calls else gap + value
    else:
        answer = f"{rules.text_without(TOOL_CALL)} ({calls})?"
    reasoning = f"{rules.text_without(END_THINK)} {rules.token(END_THINK)} " if thinking else ""
    return rules.compiled(reasoning + answer)


class _Rules:
    """A Lark grammar, one rule to a line. Each method adds rules, and returns the name that stands for them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._bytes = 0
        self._blame = ("The request", "tools")
        self._blames: list[tuple[str, str]] = []  # for each line, whose schema it is from, and in which field

        to_next, to_end = map(_literal, VALUE_ENDS)
        for line in (
            "ANY: /(?s:.*)/",
            "TEXT: /(?s:.+)/",
            r"GAP: /\n{1,2}/",
            r'NEWLINE: "\n"',
            r"KEY: /[^<>\s]{1,64}>\n/",
            f"RAW: ANY & ~(ANY ({to_next} | {to_end}) ANY)",
            f"UNTAGGED: ANY & ~(ANY {_literal(END_PARAMETER)} ANY)",
            f"to_next[lazy]: RAW {to_next}",
            f"to_end[lazy]: RAW {to_end}",
            f"quoted: (RAW? {self._markup_without()})*",
        ):
            self._line(line)

    def add(self, body: str, *, terminal: bool = False) -> str:
        name = f"{'T' if terminal else 'r'}{len(self._lines)}"
        self._line(f"{name}: {body}")
        return name

    def token(self, control: str) -> str:
        if (token := self._tokenizer.control_id(control)) is None:
            raise RequestError(f"This model has no {control} token, so its reply cannot be constrained.")
        return f"<[{token}]>"

    def text_without(self, control: str) -> str:
        return self.add(f"TEXT? ({self._markup_without(control)} TEXT?)*")

    def json(self, schema: JsonObject) -> str:
        return self.add(f"%json {json.dumps(schema | _JSON_OPTIONS)}")

    def function(self, tool: Tool, *, enforced: bool) -> str:
        with self.blaming(f"The schema of the tool {tool.name!r}", "tools"):
            parameters = (
                self._parameters(checked(tool.parameters or {})) if enforced else self._any_parameters()
            )
            opening = f"\n<function={_tag_name(tool.name)}>\n"
            return self.add(f"{_literal(opening)} {parameters}")

    @contextmanager
    def blaming(self, subject: str, param: str) -> Iterator[None]:
        before, self._blame = self._blame, (subject, param)
        try:
            yield
        except SchemaError as error:
            raise _refusal(subject, param, str(error)) from error
        self._blame = before

    def compiled(self, start: str) -> str:
        self._line(f"start: {start}")
        grammar = "\n".join(self._lines)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if not failed:
            return grammar
        # The message reads "at LINE(COLUMN): cause", and then quotes the numbered lines around that one.
        cause = re.split(r"\n *\d+ \| ", messages[0])[0]
        blame = self._blames[-2]
        if place := re.match(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?", cause):
            blame, cause = self._blames[int(place[1]) - 1], cause[place.end() :]
        raise _refusal(*blame, " ".join(cause.split())[:300])

    def _line(self, line: str) -> None:
        self._lines.append(line)
        self._blames.append(self._blame)
        self._bytes += len(line)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise _refusal(*self._blame, f"the request's grammar is over {MAX_GRAMMAR_BYTES // 2**20} MiB")

    def _markup_without(self, left_out: str | None = None) -> str:
        """The control tokens that text may mention."""
        markup = [tag for tag in (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL) if tag != left_out]
        ids = [str(token) for tag in markup if (token := self._tokenizer.control_id(tag)) is not None]
        return f"<[{','.join(ids)}]>" if ids else "NEWLINE"

    def _any_parameters(self) -> str:
        return f"({_literal(END_FUNCTION)} | {_literal(PARAMETER)} (KEY quoted to_next)* KEY quoted to_end)"

    def _parameters(self, root: JsonObject) -> str:
        """The parameters in any order, each at most once, and `</function>` once the required ones are in.

        The rules carry a bit for each parameter that has been written. A raw value ends only where the next
        tag begins, so its rule takes that tag too.
        """
        schema = root
        while "$ref" in schema and isinstance(target := follow(schema["$ref"], root), dict):
            if "properties" in schema or "required" in schema:
                raise SchemaError("it has both $ref and properties at its top level")
            schema = target
        if unsupported := (_CONDITIONS | _ACROSS_PARAMETERS).intersection(schema):
            raise SchemaError(f"{min(unsupported)} is not supported at its top level")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise SchemaError("properties must be an object, and required an array")
        needed = list(dict.fromkeys(map(_tag_name, required)))
        keys = needed + [key for key in properties if key not in needed and properties[key] is not False]
        if len(keys) > MAX_PARAMETERS:
            raise SchemaError(f"it has more than {MAX_PARAMETERS} parameters")
        if not keys:
            is_open = schema.get("additionalProperties") in (True, {})
            return self._any_parameters() if is_open else _literal(END_FUNCTION)

        name = f"p{len(self._lines)}"
        if_more = f"%if not(is_ones([0:{len(keys)}]))"
        if_enough = f"%if is_ones([0:{len(needed)}])" if needed else ""
        self._line(
            f"{name}::_: {_literal(PARAMETER)} {name}key::_ {if_more} | {_literal(END_FUNCTION)} {if_enough}"
        )
        self._line(f"{name}raw::_: quoted to_next {name}key::_ {if_more} | quoted to_end {if_enough}")
        entries = []
        for bit, key in enumerate(keys):
            value = self._value(properties.get(key, schema.get("additionalProperties", True)), root)
            rest = f"{value} {name}" if value else f"{name}raw"
            opening = _literal(f"{_tag_name(key)}>\n")
            entries.append(f"{opening} {rest}::set_bit({bit}) %if bit_clear({bit})")
        self._line(f"{name}key::_: {' | '.join(entries)}")
        return f"{name}::0x0"

    def _value(self, schema: Any, root: JsonObject) -> str | None:
        """A value and its closing tag. None if any text will do."""
        if schema is True:
            return None
        if not isinstance(schema, dict):
            raise SchemaError("a parameter's schema must be an object")
        closing = _literal(f"\n{END_PARAMETER}\n")
        types = declared_types([schema], root)
        if "string" not in types and (types or {"properties", "items"}.intersection(schema)):
            implied = {} if types else {"type": "array" if "items" in schema else "object"}
            return self.add(f"{self.json(standalone(implied | schema, root))} {closing}")

        texts, values = [], []
        for branch in branches([schema], root):
            unsupported = (
                _CONDITIONS if is_leaf(branch) else _CONDITIONS | _STRING_KEYWORDS | {"enum", "const"}
            )
            if unsupported.intersection(branch) or len(listed(branch.get("allOf"))) > 1:
                raise SchemaError("a string parameter combines or negates constraints")
            if not is_leaf(branch):
                continue
            own = declared_types([branch], root) or types or {"string"}
            if constants := [branch["const"]] if "const" in branch else listed(branch.get("enum")):
                texts += [_constant(constant) for constant in constants]
                continue
            if "string" in own:
                if not _STRING_KEYWORDS.intersection(branch):
                    return None
                texts.append(_string(branch))
            if others := sorted(own - {"string"}):
                values.append(f"{self.json(standalone(branch | {'type': others}, root))} {closing}")
        if texts:
            values.append(self.add(f"({' | '.join(texts)}) {closing}", terminal=True))
        return self.add(" | ".join(values)) if values else None


def _string(schema: JsonObject) -> str:
    least, most, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern", "")
    if not (type(least) is int and (type(most) is int or most == "") and isinstance(pattern, str)):
        raise SchemaError("minLength and maxLength must be integers, and pattern a string")
    terms = ["UNTAGGED", f"/(?s:.{{{least},{most}}})/"]
    if pattern:
        # A pattern may match anywhere in the string unless it is anchored, while a terminal is matched whole.
        starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = regex_to_lark(pattern[starts : len(pattern) - ends].encode(errors="replace").decode(), "dw")
        terms.append(f"({'' if starts else 'ANY '}/(?:{inner})/{'' if ends else ' ANY'})")
    return f"({' & '.join(terms)})"


def _constant(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if END_PARAMETER in text:
        raise SchemaError(f"a constant holds {END_PARAMETER}")
    return _literal(text)


def _tag_name(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[^<>\n]+", name) and name == name.strip()):
        raise SchemaError(f"the name {name!r:.80} cannot stand in a tag")
    if len(name) >= MAX_NAME:
        raise SchemaError(f"a name is longer than {MAX_NAME - 1} characters")
    return name


def _literal(text: str) -> str:
    return json.dumps(text)


def _refusal(subject: str, param: str, cause: str) -> RequestError:
    message = f"{subject} cannot be enforced: {cause}. Simplify it."
    return RequestError(message, param=param, code="invalid_json_schema")
