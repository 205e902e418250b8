"""The fields in which llama.cpp and vLLM take an output format."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from clover_serve.chat.formats import ChoiceFormat, GrammarFormat, JsonFormat, OutputFormat, RegexFormat
from clover_serve.chat.limits import load_json
from clover_serve.frontend.inputs.fields import BodyObject, Lenient, Many, Schema


def _parsed(schema: Any) -> Any:
    return load_json(schema.encode(errors="replace")) if isinstance(schema, str) else schema


SchemaOrText = Annotated[Schema, BeforeValidator(_parsed)]
Choices = Annotated[Many[str], Field(min_length=1)]


class StructuredOutputs(BodyObject):
    """vLLM's newer spelling of the `guided_` fields."""

    json_: SchemaOrText | None = Field(
        default=None, alias="json", description="A schema that the answer fits."
    )
    json_object: bool = Field(default=False, description="The answer is any JSON object.")
    choice: Choices | None = Field(default=None, description="The answer is one of these.")
    regex: str | None = Field(default=None, description="A pattern that the whole answer matches.")
    grammar: str | None = Field(default=None, description="A grammar for the answer, in GBNF or Lark.")


class GuidedFields(BodyObject):
    """Other servers' output formats. The first that is given applies, if `response_format` is not."""

    json_schema: Lenient[SchemaOrText] = Field(default=None, description="A schema that the answer fits.")
    guided_json: Lenient[SchemaOrText] = Field(default=None, description="Another name for json_schema.")
    guided_choice: Lenient[Choices] = Field(default=None, description="The answer is one of these.")
    guided_regex: Lenient[str] = Field(default=None, description="A pattern that the whole answer matches.")
    grammar: Lenient[str] = Field(default=None, description="A grammar for the answer, in GBNF or Lark.")
    guided_grammar: Lenient[str] = Field(default=None, description="Another name for grammar.")
    structured_outputs: Lenient[StructuredOutputs] = Field(
        default=None, description="The same formats, as vLLM now spells them."
    )

    def guided_format(self) -> OutputFormat | None:
        nested = self.structured_outputs or StructuredOutputs()
        schemas = {
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs": {"type": "object"} if nested.json_object else nested.json_,
        }
        choices = {"guided_choice": self.guided_choice, "structured_outputs": nested.choice}
        patterns = {"guided_regex": self.guided_regex, "structured_outputs": nested.regex}
        grammars = {
            "grammar": self.grammar,
            "guided_grammar": self.guided_grammar,
            "structured_outputs": nested.grammar,
        }
        given: list[OutputFormat] = [
            *(JsonFormat(schema, param=name) for name, schema in schemas.items() if schema is not None),
            *(ChoiceFormat(tuple(strings), name) for name, strings in choices.items() if strings),
            *(RegexFormat(pattern, name) for name, pattern in patterns.items() if pattern),
            *(GrammarFormat(text, name) for name, text in grammars.items() if text),
        ]
        return given[0] if given else None
