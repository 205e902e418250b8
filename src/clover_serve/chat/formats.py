"""The output formats that a request can hold its answer to. The reasoning before the answer stays free.

Each has the name of the request's field that set it, `param`, for messages.
"""

from dataclasses import dataclass

from clover_serve.chat.conversation import JsonObject


@dataclass(frozen=True)
class JsonFormat:
    """JSON that fits a schema. A keyword that cannot be enforced is loosened, or refused if `strict`."""

    schema: JsonObject
    strict: bool = False
    param: str = "response_format"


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
