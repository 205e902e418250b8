"""Fill in the middle: the prompt that Qwen's code models were trained on, and the parser of its reply."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clover_serve.chat.deltas import Content, Delta
from clover_serve.chat.limits import check_characters
from clover_serve.chat.parser import Ending, PlainParser
from clover_serve.chat.template import Prompt
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.util.errors import RequestError

PREFIX, SUFFIX, MIDDLE = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
REPOSITORY, FILE = "<|repo_name|>", "<|file_sep|>"
ENDS = (PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE, "<|fim_pad|>")
"""Any of these ends the insertion. None is a stop id."""

CUT_STEP = 256
"""An overlong prefix loses its start in steps of this many tokens, so that a keystroke seldom moves the cut."""

_LINE_START = re.compile(r"\n([ \t]*)(?=\S)")


class SourceFile(NamedTuple):
    """Text from elsewhere in the project, which the model may draw on."""

    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A gap in a text, for the model to fill."""

    prefix: str
    suffix: str
    files: Sequence[SourceFile] | None = None  # the oldest first. None: the text belongs to no project
    least_indent: int = 0  # a line that is indented less ends the insertion
    seconds: float | None = None  # this long after the first token, the next line break ends it


def can_infill(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.control_id(control) is not None for control in (PREFIX, SUFFIX, MIDDLE))


def infill_prompt(gap: Infill, tokenizer: Tokenizer, context: int, room: int | None) -> tuple[Prompt, bool]:
    """The prompt, and whether it was cut to fit `room` tokens. The texts yield no control tokens.

    Typing changes the cursor's line, and the suffix after it must then be computed again. So there is a restore
    position before that line, and one before this file, for when the cursor jumps.
    """

    def encode(text: str, control: str = "") -> list[int]:
        known = tokenizer.control_id(control) is not None
        return tokenizer.encode_quoted((control if known else "") + tokenizer.quote(text), context)

    if gap.suffix and not can_infill(tokenizer):
        message = f"This model cannot fill in the middle: its tokenizer has no {SUFFIX}. Send no suffix."
        raise RequestError(message, param="suffix", code="unsupported_value")
    check_characters(len(gap.prefix) + len(gap.suffix) + sum(len(n) + len(t) for n, t in gap.files or ()))
    prefix, suffix = encode(gap.prefix), encode(gap.suffix)
    files = [encode(f"{name}\n{text}", FILE) for name, text in gap.files or ()]
    project, heading = [], []
    if gap.files is not None and tokenizer.control_id(FILE) is not None:
        project, heading = (
            encode("myproject\n", REPOSITORY),
            encode("filename\n", FILE),
        )  # llama-server's names
    opening, parting, closing = (encode("", control) for control in (PREFIX, SUFFIX, MIDDLE))

    frame = sum(map(len, (project, heading, opening, parting, closing)))
    cut = room is not None and frame + sum(map(len, (prefix, suffix, *files))) > room
    if cut and room is not None:
        files, prefix, suffix = _fitted(files, prefix, suffix, max(room - frame, 0))

    before = [*project, *(token for file in files for token in file)]
    head = [*before, *heading, *opening]
    line = next((at for at in reversed(range(len(prefix))) if b"\n" in tokenizer.spelling(prefix[at])), 0)
    positions = {len(before) if files else 0, len(head) + line if line else 0} - {0}
    return Prompt((*head, *prefix, *parting, *suffix, *closing), False, tuple(sorted(positions))), cut


def _fitted(
    files: list[list[int]], prefix: list[int], suffix: list[int], room: int
) -> tuple[list[list[int]], list[int], list[int]]:
    """The text around the cursor comes first, three parts before it to one after. The newest files get the rest."""
    suffix = suffix[: max(room // 4, room - len(prefix))]
    step = max(min(CUT_STEP, room // 8), 1)
    excess = max(len(prefix) + len(suffix) - room, 0)
    prefix = prefix[excess + -excess % step :]
    room -= len(prefix) + len(suffix)
    kept = []
    for file in reversed(files):
        if (room := room - len(file)) < 0:
            break
        kept.append(file)
    return kept[::-1], prefix, suffix


class InfillParser(PlainParser):
    """The parser of an insertion, which also ends where its block does, or when the editor will wait no longer."""

    def __init__(self, gap: Infill, stop: Sequence[str] = ()) -> None:
        super().__init__((*stop, *ENDS))
        self._gap = gap
        self._first_token: float | None = None
        self._held = ""  # from a line break on, until the next line's indentation is known

    def add(self, text: str, *, spelled: bool = False) -> list[Delta]:
        now = time.monotonic()
        self._first_token = self._first_token or now
        late = self._gap.seconds is not None and now - self._first_token > self._gap.seconds
        return self._settled(self.stops.add(text), "stop" if self.stops.matched else None, late)

    def finish(self, *, cut: bool) -> list[Delta]:
        return self._settled(self.stops.flush(), "length" if cut else "stop")

    def _settled(self, new: str, ending: Ending | None, late: bool = False) -> list[Delta]:
        text, self._held = self._held + new, ""
        outdented = (line for line in _LINE_START.finditer(text) if len(line[1]) < self._gap.least_indent)
        if line := next(outdented, None):
            text, ending = text[: line.start()], "stop"
        elif late and "\n" in new:
            text, ending = text[: text.rindex("\n")], "length"
        elif not ending and text[(last := text.rfind("\n")) :].isspace() and last >= 0:
            text, self._held = text[:last], text[last:]
        self.ending = ending
        return [Content(text)] if text else []
