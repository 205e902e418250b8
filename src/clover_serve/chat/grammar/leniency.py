"""What becomes of a keyword that no grammar can enforce: it is left out, or in a strict schema refused."""

from dataclasses import dataclass, field

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.limits import MAX_GRAMMAR_SECONDS
from clover_serve.chat.grammar.probes import processor_time
from clover_serve.chat.grammar.schemas import SchemaError, TooComplexError

INEXACT = "x-inexact"
"""Marks a part that allows more than the client's did, and so must not be negated."""


def grammar_deadline() -> float:
    return processor_time() + MAX_GRAMMAR_SECONDS


@dataclass
class Leniency:
    """One schema's strictness, the keywords that it has lost, and how long its grammar may take to write."""

    strict: bool
    deadline: float = field(default_factory=grammar_deadline)
    loosened: set[str] = field(default_factory=set)  # names alone, so the log may show them

    def loosen(self, keyword: str, path: str, cause: str) -> None:
        """Leave a keyword out. Raises SchemaError if the schema is strict."""
        if self.strict:
            raise SchemaError(f"{keyword} at {path:.200}: {cause}")
        self.loosened.add(keyword)

    def drop(self, part: JsonObject, keyword: str, path: str, cause: str) -> None:
        """Loosen a keyword, and take it out of this part of a simplified schema."""
        self.loosen(keyword, path, cause)
        part.pop(keyword, None)
        part[INEXACT] = True
        if keyword in ("properties", "patternProperties"):  # or what they name would count as additional
            part["additionalProperties"] = True
        elif keyword == "prefixItems":
            part.pop("items", None)

    def check_time(self) -> None:
        if processor_time() > self.deadline:
            raise TooComplexError(f"the request's grammar takes over {MAX_GRAMMAR_SECONDS} s to write")
