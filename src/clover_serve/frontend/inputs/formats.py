"""The fields that hold an answer to a format, as OpenAI, Anthropic, llama.cpp and vLLM spell them."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, JsonFormat, OutputFormat, RegexFormat
from clover_serve.chat.limits import load_json
from clover_serve.frontend.inputs.base import BodyObject, Many, Schema, Unbuilt
from clover_serve.util.errors import RequestError

ANY_OBJECT = {"type": "object"}
_WRAPPER = {"name", "description", "schema", "strict"}


def unwrapped(sent: Any) -> Any:
    """A schema that may be JSON text, or may be in OpenAI's `{name, schema}` wrapper."""
    schema = load_json(sent.encode(errors="replace")) if isinstance(sent, str) else sent
    is_wrapper = isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER
    return schema["schema"] if is_wrapper else schema


SentSchema = Annotated[Schema, BeforeValidator(unwrapped)]
Choice = Annotated[
    str, BeforeValidator(lambda sent: json.dumps(sent) if isinstance(sent, int | float) else sent)
]
Choices = Annotated[Many[Choice], Field(min_length=1)]


class NamedSchema(BodyObject):
    """OpenAI's wrapper around a schema."""

    schema_: Schema | None = Field(
        default=None, alias="schema", description="A JSON Schema. The model is not shown it."
    )
    strict: bool = Field(default=False, description="Refuse a schema that can be enforced only in part.")


class SentFormat(NamedSchema):
    """The form of the answer: free text, any JSON object, or JSON that fits a schema."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] | None = Field(
        default=None, description="Free text, any JSON object, or JSON that fits the schema."
    )
    json_schema: NamedSchema | None = Field(
        default=None, description="Where Chat Completions puts the schema."
    )

    def as_format(self, param: str, *, openai: bool = True) -> JsonFormat | None:
        """Only OpenAI's own form, without `strict`, promises no more than a best effort."""
        named = self.json_schema or self
        schema, strict = self.schema_ if named.schema_ is None else named.schema_, self.strict or named.strict
        if schema is not None and self.type != "text":
            best_effort = openai and self.type == "json_schema" and not strict
            return JsonFormat(schema, strict, param, best_effort=best_effort)
        unread = (self.model_extra or {}).keys() - _WRAPPER
        if schema is not None or self.json_schema or self.type == "json_schema" or unread:
            form = '{"type": "json_schema", "schema": {...}}'
            raise RequestError(f"{param} must give its type and its schema, as in {form}.", param=param)
        return JsonFormat(ANY_OBJECT, param=param) if self.type == "json_object" else None


class StructuredOutputs(BodyObject):
    """vLLM's output formats. A misspelt key would leave the answer free, so it is refused."""

    model_config = ConfigDict(extra="forbid")

    json_: SentSchema | None = Field(default=None, alias="json", description="A schema that the answer fits.")
    json_object: bool = Field(default=False, description="The answer is any JSON object.")
    choice: Choices | None = Field(default=None, description="The answer is one of these.")
    regex: str = Field(default="", description="A pattern that the whole answer matches.")
    grammar: str = Field(default="", description="A grammar for the answer, in GBNF or Lark.")
    disable_any_whitespace: Annotated[Any, Unbuilt(False)] = None
    disable_additional_properties: Annotated[Any, Unbuilt(False)] = None

    def as_formats(self, param: str) -> list[OutputFormat | None]:
        return [
            None if self.json_ is None else JsonFormat(self.json_, param=param),
            JsonFormat(ANY_OBJECT, param=param) if self.json_object else None,
            ChoiceFormat(tuple(self.choice), param) if self.choice else None,
            RegexFormat(self.regex, param) if self.regex else None,
            GrammarFormat(self.grammar, param) if self.grammar else None,
        ]


def one_format(given: Iterable[OutputFormat | None]) -> OutputFormat | None:
    """The one format that a request asks for. Clients often send the same twice, or a schema beside `json_object`."""
    formats = {(type(each), repr(next(iter(vars(each).values())))): each for each in given if each}
    if sum(kind is JsonFormat for kind, _ in formats) > 1:
        formats.pop((JsonFormat, repr(ANY_OBJECT)), None)
    distinct = list(formats.values())
    if len(distinct) > 1:
        fault = f"{distinct[0].param} and {distinct[1].param} ask for different formats; send only one."
        raise RequestError(fault, param=distinct[1].param)
    return distinct[0] if distinct else None
