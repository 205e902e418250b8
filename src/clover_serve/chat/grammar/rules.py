"""A Lark grammar as it is being written."""

import json
from itertools import count

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.limits import MAX_GRAMMAR_BYTES
from clover_serve.chat.grammar.schemas import TooComplexError
from clover_serve.chat.grammar.trials import NO_FORCING

ANY = "/(?s:.*)/"
TEXT = "/(?s:.+)/"


class LarkRules:
    """The rules of one grammar, one to a line."""

    def __init__(self) -> None:
        self.has_patterns = False  # some terminal is a client's own
        self._lines: dict[str, None] = {}
        self._names: dict[str, str] = {}  # by body
        self._numbers = count()
        self._bytes = 0

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, *lines: str) -> None:
        """Add these lines, unless the grammar has them already."""
        self._bytes += sum(len(line) for line in lines if line not in self._lines)
        self._lines |= dict.fromkeys(lines)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise TooComplexError(f"the request's grammar is over {MAX_GRAMMAR_BYTES // 2**20} MiB")

    def add(self, body: str, *, lazy: bool = False, terminal: bool = False) -> str:
        """The name of a rule with this body. A `lazy` rule is one terminal, which ends as soon as it matches."""
        if body not in self._names:
            self._names[body] = self.new_name("T" if terminal else "r")
            self.define(f"{self._names[body]}{'[lazy]' if lazy else ''}: {body}")
        return self._names[body]

    def grammar(self, start: str) -> str:
        """Dictated text is best written in its usual tokens, so forcing stays on where it is safe."""
        return "\n".join([*self._lines, f"start: {start}", NO_FORCING if self.has_patterns else ""])


def literal(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode())


def scalar_rule(schema: JsonObject) -> str:
    """The body of a rule for a string, number or constant in JSON, which llguidance writes from its schema."""
    return (
        f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}}, separators=(',', ':'))}"
    )
