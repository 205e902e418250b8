"""Tools and `tool_choice`, as Chat Completions, Responses and Ollama spell them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from clover_serve.chat.choice import CallMode, ToolChoice
from clover_serve.chat.conversation import Tool, qualified
from clover_serve.chat.formats import GrammarFormat, RegexFormat
from clover_serve.chat.limits import MAX_TOOLS
from clover_serve.frontend.inputs.base import BodyObject, Many, Schema, spelled, unsupported
from clover_serve.util.errors import RequestError

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""A custom tool takes free text. The model knows only functions, so it is shown one with a single string."""

TOOL_SEARCH = "tool_search"
_BUILT_IN = ("apply_patch", "bash", "browser", "computer", "local_shell", "memory", "shell", "text_editor")
"""Tools that the client runs, but that only their makers' models know how to call."""


class Nested(BodyObject):
    """An object whose fields Chat Completions puts one level down, under its type, and Responses does not."""

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        kind = sent.get("type") or None
        for key in (kind, "function", "custom", "grammar"):
            if isinstance(key, str) and isinstance(inner := sent.get(key), dict):
                return sent | inner | {"type": key}
        return sent | {"type": kind}


class InputFormat(Nested):
    """What a custom tool's input must match. Chat Completions puts these fields under `grammar`."""

    syntax: Literal["lark", "regex"] = Field(default="lark", description="The grammar's notation.")
    definition: str = Field(default="", description="The grammar.")


class SentFunction(Nested):
    """A tool. Chat Completions puts these fields under `function` or `custom`. A hosted tool is skipped."""

    known_types = ("function", "custom", "namespace", TOOL_SEARCH)

    type: str = Field(default="function", description="`function`, `custom`, `namespace` or `tool_search`.")
    name: str = Field(default="", description="What the model calls it by.")
    description: str | None = Field(default=None, description="What it does, for the model to read.")
    parameters: Schema | None = spelled(
        "parameters", "input_schema", description="Its arguments' JSON Schema."
    )
    strict: bool = Field(default=False, description="Make its calls fit that schema.")
    format: InputFormat = Field(default=InputFormat(), description="What a custom tool's input must match.")
    execution: str = Field(default="server", description="A `tool_search` is offered if this is `client`.")

    @field_validator("format", "execution", mode="before")
    @classmethod
    def _if_its_own(cls, sent: Any, info: ValidationInfo) -> Any:
        """A function may use these names for other things, as MCP's do."""
        is_function = info.data.get("type") == "function"
        return cls.model_fields[str(info.field_name)].default if is_function else sent

    def as_tools(self, namespace: str | None = None) -> list[Tool]:
        if self.type == TOOL_SEARCH and self.execution == "client":
            return [Tool(TOOL_SEARCH, self.description, self.parameters, searches=True)]
        if self.type not in ("function", "custom"):
            refuse_built_in(self.type)
            return []
        if not self.name:
            raise RequestError("A tool needs a name.", param="tools")
        tool = Tool(
            qualified(namespace, self.name), self.description, self.parameters, self.strict, namespace
        )
        return [self._as_custom(tool) if self.type == "custom" else tool]

    def _as_custom(self, tool: Tool) -> Tool:
        tool = replace(tool, parameters=CUSTOM_PARAMETERS, custom=True)
        if not self.format.definition:
            return tool
        syntax, definition = self.format.syntax, self.format.definition
        about = f"{tool.description or ''}\n\nThe input must match this {syntax} grammar:\n{definition}"
        kind = RegexFormat if syntax == "regex" else GrammarFormat
        return replace(tool, description=about.lstrip(), input_format=kind(definition, "tools"))


class SentTool(SentFunction):
    """A tool, or a namespace of them."""

    tools: Many[SentFunction] = Field(default=[], max_length=MAX_TOOLS, description="A namespace's tools.")

    def as_tools(self, namespace: str | None = None) -> list[Tool]:
        if self.type != "namespace":
            return super().as_tools()
        tools = [tool for function in self.tools for tool in function.as_tools(self.name)]
        if tools and self.description:  # the prompt has no place for a group, so its first tool speaks for it
            about = f"{tools[0].description or ''}\n\nAbout the {self.name} tools: {self.description}"
            tools[0] = replace(tools[0], description=about.lstrip())
        return tools


SentTools = Annotated[Many[SentTool], Field(max_length=MAX_TOOLS, description="What the model may call.")]


def declared(sent: Iterable[SentFunction]) -> tuple[Tool, ...]:
    return tuple(tool for each in sent for tool in each.as_tools())


def refuse_built_in(kind: str) -> None:
    if kind.startswith(_BUILT_IN):
        fault = f"The model does not know the built-in tool {kind!r:.80}; declare it as a function, with a schema."
        raise unsupported(fault, "tools")


class ChosenTool(Nested):
    """A tool that is named. Chat Completions puts the name under `function` or `custom`."""

    type: str = Field(
        default="function", description="`function` or `custom`; in tool_choice, `allowed_tools`."
    )
    name: str = Field(default="", description="The tool's name.")
    namespace: str | None = Field(default=None, description="The tool's namespace.")

    @property
    def full_name(self) -> str:
        return qualified(self.namespace, self.name)


class SentChoice(ChosenTool):
    """`tool_choice`, in any of its forms."""

    mode: CallMode = Field(default="auto", description="Whether the reply may or must call an allowed tool.")
    tools: Many[ChosenTool] = Field(default=[], max_length=MAX_TOOLS, description="The allowed tools.")

    def as_choice(self, *, parallel: bool) -> ToolChoice:
        if self.type in ("function", "custom"):
            return ToolChoice("required", (self.full_name,), parallel=False)
        if self.type == "allowed_tools":
            names = tuple(
                tool.full_name for tool in self.tools if tool.type in ("function", "custom", "namespace")
            )
            return ToolChoice(self.mode, names, parallel)
        if mode := next((mode for mode in get_args(CallMode) if mode == self.type), None):
            return ToolChoice(mode, parallel=parallel)
        raise unsupported(
            "tool_choice must be auto, none, required, a function or allowed_tools.", "tool_choice"
        )


ToolChoiceField = Annotated[
    SentChoice,
    BeforeValidator(
        lambda choice: {"type": choice} if isinstance(choice, str) else choice,
        json_schema_input_type=CallMode | SentChoice,
    ),
    Field(
        default_factory=lambda: SentChoice(type="auto"),
        description="Whether the reply may call tools, must, or must call a certain one.",
    ),
]
ParallelCalls = Annotated[bool, Field(default=True, description="If false, the reply ends after one call.")]
