"""What a request demands of the reply's tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from clover_serve.chat.conversation import Tool
from clover_serve.util.errors import RequestError

CallMode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ToolChoice:
    """Which tools the reply may or must call. It never changes the prompt, so varying it keeps the cache."""

    mode: CallMode = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True
    best_effort: bool = True  # a forced call that breaks a keyword which no grammar enforces is still given

    def callable(self, tools: Sequence[Tool]) -> list[Tool]:
        """The tools that the reply may call. Raises RequestError if the choice cannot be met."""
        by_name = tools_by_name(tools)
        names = [tool.name for tool in tools] if self.names is None else self.names
        groups = {name: [tool.name for tool in tools if tool.namespace == name] for name in self.names or ()}
        names = [each for name in names for each in ([name] if name in by_name else groups[name] or [name])]
        if missing := [name for name in names if name not in by_name]:
            raise RequestError(
                f"tool_choice names {missing[0]!r}, which is not in tools; declare it there.",
                param="tool_choice",
            )
        chosen = list({by_name[name].name: by_name[name] for name in names}.values())
        if self.mode == "required" and not chosen:
            raise RequestError(
                "tool_choice requires a call; declare a function in tools.", param="tool_choice"
            )
        return [] if self.mode == "none" else chosen


def tools_by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """A tool in a namespace also answers to its bare name, unless another tool has that too."""
    bare: dict[str, Tool | None] = {}
    for tool in tools:
        bare[tool.bare_name] = None if tool.bare_name in bare else tool
    return {name: tool for name, tool in bare.items() if tool} | {tool.name: tool for tool in tools}
