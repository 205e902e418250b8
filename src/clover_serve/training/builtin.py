"""The prompts to tune on when the user gives none."""

import tomllib
from importlib.resources import files

from clover_serve.chat.conversation import Conversation, Message, Tool, ToolCall
from .data import PromptEntry

AGENT = (
    "You are a coding agent working in the user's repository. Look before you edit, and keep answers short."
)


def tool(name: str, description: str, *parameters: str) -> Tool:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(parameters)})


TOOLS = (
    tool("read", "Return the text of a file.", "path"),
    tool("write", "Create a file, or replace all of it.", "path", "content"),
    tool("edit", "Replace one exact passage of a file.", "path", "old", "new"),
    tool("bash", "Run a shell command, and return its output.", "command"),
)


def builtin_entries() -> list[PromptEntry]:
    sets = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
    turns: list[tuple[tuple[Message, ...], tuple[Tool, ...]]] = []
    for name in ("code", "reasoning", "writing"):
        turns += [((Message("user", prompt),), ()) for prompt in sets[name]]
    for task in sets["agent"]:
        turns.append(((Message("system", AGENT), Message("user", task)), TOOLS))
    for edit in sets["edits"]:
        call = Message("assistant", tool_calls=(ToolCall("read", {"path": edit["path"]}),))
        asked = (Message("system", AGENT), Message("user", edit["task"]))
        turns.append(((*asked, call, Message("tool", edit["text"])), TOOLS))
    # A reply that thinks is often cut off before its answer, so every other one is asked not to.
    return [
        PromptEntry(
            Conversation(messages, tools, {"enable_thinking": index % 2 == 0}), f"built-in prompt {index + 1}"
        )
        for index, (messages, tools) in enumerate(turns)
    ]
