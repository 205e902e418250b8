"""What becomes of a keyword that cannot be enforced: it is loosened and logged, or in a strict schema refused."""

import time
from dataclasses import dataclass, field

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.schemas import SchemaError, TooComplexError
from clover_serve.chat.limits import MAX_GRAMMAR_SECONDS

INEXACT = "x-inexact"
"""Marks a part that allows more than the client's did, and so must not be negated. llguidance ignores it."""


def grammar_deadline() -> float:
    return time.thread_time() + MAX_GRAMMAR_SECONDS


@dataclass
class Leniency:
    """One schema's strictness, the keywords that it has lost, and how long its grammar may take to write."""

    strict: bool
    deadline: float = field(default_factory=grammar_deadline)
    loosened: list[str] = field(default_factory=list)  # each keyword, with its place and the cause

    def loosen(self, keyword: str, path: str, cause: str) -> None:
        """Raises SchemaError if the schema is strict."""
        if self.strict:
            raise SchemaError(f"{keyword} at {path:.200}: {cause}")
        self.loosened.append(f"{keyword} at {path:.200} ({cause})")

    def drop(self, part: JsonObject, keyword: str, path: str, cause: str) -> None:
        """Loosen a keyword, and take it out of this part of a simplified schema."""
        self.loosen(keyword, path, cause)
        part.pop(keyword, None)
        part[INEXACT] = True
        if keyword in ("properties", "patternProperties"):  # or what they name would count as additional
            part.pop("additionalProperties", None)
        elif keyword == "prefixItems":
            part.pop("items", None)

    def check_time(self) -> None:
        if time.thread_time() > self.deadline:
            raise TooComplexError(f"the request's grammar takes over {MAX_GRAMMAR_SECONDS} s to write")
