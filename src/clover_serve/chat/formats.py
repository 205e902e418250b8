"""The output formats that a request can hold its answer to. The reasoning before the answer stays free.

Each has the name of the request's field that set it, `param`, for messages.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonFormat:
    """JSON that fits a schema. If `strict`, a keyword that no grammar can enforce is refused at once."""

    schema: dict[str, Any]
    strict: bool = False
    param: str = "response_format"
    best_effort: bool = False  # an answer that breaks such a keyword is still given, and is not an error


@dataclass(frozen=True)
class ChoiceFormat:
    """Exactly one of the strings."""

    choices: tuple[str, ...]
    param: str = "guided_choice"


@dataclass(frozen=True)
class RegexFormat:
    """Text that a regular expression matches whole."""

    pattern: str
    param: str = "guided_regex"


@dataclass(frozen=True)
class GrammarFormat:
    """Text that a grammar derives: from `root` in llama.cpp's GBNF, or from `start` in Lark."""

    text: str
    param: str = "grammar"


TextFormat = ChoiceFormat | RegexFormat | GrammarFormat
OutputFormat = JsonFormat | TextFormat
