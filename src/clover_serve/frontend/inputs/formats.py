"""The fields that hold an answer to a format, as OpenAI, Anthropic, llama.cpp and vLLM spell them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, JsonFormat, OutputFormat, RegexFormat
from clover_serve.chat.limits import load_json
from clover_serve.frontend.inputs.base import AnyCase, BodyObject, Many, Schema, Unbuilt, spelled
from clover_serve.util.errors import RequestError

ANY_OBJECT = {"type": "object"}
_WRAPPER = {"name", "description", "schema", "strict"}
_RESTRICTING = {"properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def _unwrapped(sent: Any) -> Any:
    """A schema that may be JSON text, or may be inside OpenAI's wrappers."""
    schema = load_json(sent.encode(errors="replace")) if isinstance(sent, str) else sent
    while isinstance(schema, dict) and schema.get("type", "json_schema") in ("json_schema", "json_object"):
        inner = schema.get("json_schema", schema.get("schema"))
        if not isinstance(inner, dict) or schema.keys() & _RESTRICTING:
            break
        schema = inner
    return schema


def _ollamas_format(sent: Any) -> Any:
    if isinstance(sent, str) and not sent.lstrip().startswith("{"):
        if sent not in ("json", "text"):
            raise ValueError('give "json", or a JSON Schema')
        return ANY_OBJECT if sent == "json" else None
    return sent


SentSchema = Annotated[Schema, BeforeValidator(_unwrapped)]
Choice = Annotated[
    str, BeforeValidator(lambda sent: json.dumps(sent) if isinstance(sent, int | float) else sent)
]
Choices = Annotated[Many[Choice], Field(min_length=1)]


class NamedSchema(BodyObject):
    """OpenAI's wrapper around a schema."""

    schema_: SentSchema | None = Field(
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
    disable_fallback: bool = Field(default=False, description="There is no fallback, so it changes nothing.")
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


class TextOptions(BodyObject):
    """Responses' `text`."""

    format: SentFormat = Field(default=SentFormat(), description="Make the answer JSON.")
    type: Annotated[Any, Unbuilt("text", instead="put the format under text.format")] = None


class OutputConfig(BodyObject):
    """Messages' `output_config`."""

    effort: AnyCase[str] | None = Field(default=None, description="Low levels limit the reasoning.")
    format: SentFormat = Field(default=SentFormat(), description="Make the answer JSON.")


class FormatFields(BodyObject):
    """Every field that can hold the answer to a format."""

    response_format: SentFormat = Field(default=SentFormat(), description="Make the answer JSON.")
    text: TextOptions = Field(default=TextOptions(), description="The same, as Responses spells it.")
    output_config: OutputConfig = Field(
        default=OutputConfig(), description="The same in Messages, and the effort."
    )
    output_format: SentFormat = Field(
        default=SentFormat(), description="An older name for output_config.format."
    )
    format: Annotated[
        SentSchema | None, BeforeValidator(_ollamas_format, json_schema_input_type=str | Schema | None)
    ] = Field(default=None, description="As in Ollama: `json`, or a schema that the answer fits.")
    json_schema: SentSchema | None = Field(default=None, description="A schema that the answer fits.")
    guided_json: SentSchema | None = Field(default=None, description="The same, as vLLM spells it.")
    guided_choice: Choices | None = Field(default=None, description="The answer is one of these.")
    guided_regex: str = spelled(
        "guided_regex", "regex", default="", description="A pattern for the whole answer."
    )
    grammar: str = spelled(
        "grammar",
        "ebnf",
        "grammar_string",
        default="",
        description="A grammar for the answer, in GBNF or Lark.",
    )
    guided_grammar: str = Field(default="", description="The same, as vLLM spells it.")
    structured_outputs: StructuredOutputs = Field(
        default=StructuredOutputs(), description="Any of those formats."
    )

    def as_format(self) -> OutputFormat | None:
        schemas = {"format": self.format, "json_schema": self.json_schema, "guided_json": self.guided_json}
        grammars = {"grammar": self.grammar, "guided_grammar": self.guided_grammar}
        given = [
            self.response_format.as_format("response_format"),
            self.text.format.as_format("text.format"),
            self.output_config.format.as_format("output_config.format", openai=False),
            self.output_format.as_format("output_format", openai=False),
            *(JsonFormat(schema, param=name) for name, schema in schemas.items() if schema is not None),
            *(GrammarFormat(text, name) for name, text in grammars.items() if text),
            ChoiceFormat(tuple(self.guided_choice)) if self.guided_choice else None,
            RegexFormat(self.guided_regex) if self.guided_regex else None,
            *self.structured_outputs.as_formats("structured_outputs"),
        ]
        return _the_one(given)


def _the_one(given: list[OutputFormat | None]) -> OutputFormat | None:
    """The one format that a request asks for. Clients often send the same twice, or a schema beside `json_object`."""
    formats = {(type(each), repr(next(iter(vars(each).values())))): each for each in given if each}
    if sum(kind is JsonFormat for kind, _ in formats) > 1:
        formats.pop((JsonFormat, repr(ANY_OBJECT)), None)
    distinct = list(formats.values())
    if len(distinct) > 1:
        fault = f"{distinct[0].param} and {distinct[1].param} ask for different formats; send only one."
        raise RequestError(fault, param=distinct[1].param)
    return distinct[0] if distinct else None
