"""The built-in questions, and how they are put. The texts are in material.toml."""

import json
import random
import tomllib
from collections.abc import Callable
from importlib.resources import files

from clover_serve.bench import prompts
from clover_serve.bench.client import Json

MATERIAL = tomllib.loads(files(__package__).joinpath("material.toml").read_text(encoding="utf-8"))
NEEDLES = {"garden": 0.1, "cellar": 0.5, "library": 0.9}  # each with its depth in the haystack
_EXAMPLE = "x = 1\nprint(x)"


def chat(*turns: str) -> list[Json]:
    """The user's and the assistant's turns, alternately."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def copying(text: str, form: Callable[[str], str] = str) -> list[Json]:
    """A request to repeat the text in some form. A worked example comes first, so that a small model knows the form."""
    example, text = form(_EXAMPLE), form(text)
    ask = "Repeat this exactly, and add nothing:\n\n"
    return chat(ask + example, example, ask + text)


def as_json(text: str) -> str:
    return json.dumps({"text": text})


def fenced(text: str) -> str:
    return f"```\n{text}\n```"


def editing(old: str, new: str, text: str) -> list[Json]:
    ask = "{}\n\nReplace every `{}` above with `{}`. Reply with the whole new text, and nothing else.".format
    return chat(ask(_EXAMPLE, "x", "y"), _EXAMPLE.replace("x", "y"), ask(text, old, new))


def extracting(question: str) -> list[Json]:
    ask = "{} Reply with one JSON object, and nothing else.".format
    example = "The cat is 3 years old. Give its species (a string) and age (a number)."
    return chat(ask(example), '{"species": "cat", "age": 3}', ask(question))


def saving(text: str) -> list[Json]:
    return chat(f"Use write_file to create copy.txt, holding exactly the text in this block:\n{fenced(text)}")


def recalling(room: str, characters: int) -> tuple[list[Json], str]:
    """A question about one of the comments hidden in that much source code, and its answer."""
    depths = {"kitchen": 0.3, **NEEDLES}  # the first is the worked example
    pins = {name: str(random.Random(f"{name}{characters}").randrange(10**4, 10**5)) for name in depths}
    ask, tell = "What is the PIN for the {} door?".format, "The PIN for the {} door is {}.".format
    blocks = prompts.source_code(characters).split("\n\n")
    for name, depth in depths.items():
        blocks.insert(int(depth * len(blocks)), f"# {tell(name, pins[name])}")
    turns = chat(ask("kitchen"), tell("kitchen", pins["kitchen"]), ask(room))
    return [{"role": "system", "content": "\n\n".join(blocks)}, *turns], pins[room]


def schema_of(value: object) -> Json:
    """The JSON Schema of values shaped like this one."""
    if isinstance(value, dict):
        fields = {name: schema_of(item) for name, item in value.items()}
        return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", int: "integer", bool: "boolean"}[type(value)]}


def response_format(value: Json) -> Json:
    schema = {"name": "answer", "strict": True, "schema": schema_of(value)}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


TOOLS = [
    {"type": "function", "function": tool | {"parameters": schema_of(tool["parameters"])}}
    for tool in MATERIAL["tools"]
]
