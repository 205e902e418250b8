"""A Lark grammar as it is being written, with the pieces that every reply's grammar shares."""

import json

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.layout import END_PARAMETER, VALUE_ENDS
from clover_serve.chat.grammar.schemas import TooComplexError
from clover_serve.chat.limits import MAX_GRAMMAR_BYTES
from clover_serve.chat.tokenizer import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL, Tokenizer
from clover_serve.util.errors import RequestError

# Room to indent, but not for a model that has lost its way to write spaces until the limit.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,40}"}}


def _untagged() -> str:
    """Text without `</parameter>`. With `~`, each mask would cost in proportion to a `maxLength` beside it."""
    after_bracket = ""
    for character in END_PARAMETER[:0:-1]:
        character = character.replace("/", r"\/")
        going_on = f"|{character}{after_bracket}" if after_bracket else ""
        after_bracket = f"([^<{character}][^<]*{going_on})?"
    return f"UNTAGGED: /[^<]*(<{after_bracket})*/"


UNTAGGED = _untagged()


class LarkRules:
    """One rule to a line. Each method adds rules, and returns the name that stands for them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._bytes = 0

        to_next, to_end = map(literal, VALUE_ENDS)
        for line in (
            "ANY: /(?s:.*)/",
            "TEXT: /(?s:.+)/",
            r"GAP: /\n{1,2}/",
            r'NEWLINE: "\n"',
            r"KEY: /[^<>\s]{1,64}>\n/",
            f"RAW: ANY & ~(ANY ({to_next} | {to_end}) ANY)",
            UNTAGGED,
            f"to_next[lazy]: RAW {to_next}",
            f"to_end[lazy]: RAW {to_end}",
            f"quoted: (RAW? {self._markup_without()})*",
        ):
            self.line(line)

    def new_name(self, prefix: str) -> str:
        """It is taken once a line has been added."""
        return f"{prefix}{len(self._lines)}"

    def line(self, line: str) -> None:
        self._lines.append(line)
        self._bytes += len(line)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise TooComplexError(f"the request's grammar is over {MAX_GRAMMAR_BYTES // 2**20} MiB")

    def add(self, body: str, *, lazy: bool = False) -> str:
        """A `lazy` rule is one terminal, which ends as soon as it matches."""
        if body not in self._names:
            self._names[body] = self.new_name("r")
            self.line(f"{self._names[body]}{'[lazy]' if lazy else ''}: {body}")
        return self._names[body]

    def token(self, control: str) -> str:
        """A control token is named by its id, which ordinary text can never match."""
        if (token := self._tokenizer.control_id(control)) is None:
            raise RequestError(f"This model has no {control} token, so its reply cannot be constrained.")
        return f"<[{token}]>"

    def text_without(self, control: str) -> str:
        return self.add(f"TEXT? ({self._markup_without(control)} TEXT?)*")

    def json(self, schema: JsonObject) -> str:
        return self.add(f"%json {json.dumps(schema | _JSON_OPTIONS, separators=(',', ':'))}")

    def grammar(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def _markup_without(self, left_out: str | None = None) -> str:
        """The control tokens that text may mention."""
        markup = [tag for tag in (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL) if tag != left_out]
        ids = [str(token) for tag in markup if (token := self._tokenizer.control_id(tag)) is not None]
        return f"<[{','.join(ids)}]>" if ids else "NEWLINE"


def literal(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode())
