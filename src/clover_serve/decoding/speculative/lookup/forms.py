"""Forms: how the same lines are written in two places, such as a numbered listing and a patch.

A form is found by setting a line of the reply beside the line that it copies. What stands before their common
text is the source's margin and the reply's prefix: `12: ` and `-` for `12: x = 1` and `-x = 1`.
"""

import re
from functools import lru_cache
from itertools import product
from typing import NamedTuple

LOOK_BACK = 256
"""Bytes in which a line's start is sought."""

ESCAPES = {b'"': rb"\"", b"\\": rb"\\", b"\t": rb"\t", b"\r": rb"\r", b"\n": rb"\n"}
UNESCAPES = {escape: byte for byte, escape in ESCAPES.items()}

_LEVELS = ((b"    ", b"\t"), (b"\t", b"    "))
_ESCAPE = re.compile(rb'\\["\\trn]')
_LINE_IN_STRING = re.compile(rb'.*((?:\\r)?\\n|[:\[,] ?")((?:[^"\\]|\\[^n])*+)\Z', re.DOTALL)
_LETTER = re.compile(rb"[A-Za-z]")
_NUMBER = re.compile(rb" *\d+")
_MARGIN_PART = re.compile(rb"( *\d+)|(^ |[-+:])|([ \t](?=[ \t]*\Z))|.", re.DOTALL)


class Form(NamedTuple):
    """A way to rewrite the source's lines as the reply writes them."""

    margin: bytes = b""  # a pattern for what starts a line of the source, and is dropped
    prefix: bytes = b""  # what starts a line of the reply
    newline: bytes = b"\n"  # as the reply writes it
    from_string: bool = False  # whether the source is inside a JSON string
    to_string: bool = False  # whether the reply is
    levels: tuple[bytes, bytes] = (b"", b"")  # a level of indentation in each, if only one indents with tabs

    def rewrite(self, piece: re.Match[bytes], line: int) -> bytes:
        """One of the source's `pieces`, which lies this many line breaks on."""
        text = piece[0]
        if piece.lastgroup is None:
            return text
        if piece.lastgroup == "special":
            text = UNESCAPES.get(text, text)
            return ESCAPES.get(text, text) if self.to_string else text
        prefix = self.prefix
        if number := _NUMBER.search(prefix):
            prefix = prefix.replace(number[0], b"%*d" % (len(number[0]), int(number[0]) + line), 1)
        elif piece["blank"] is not None:  # a blank line keeps a patch's marker, but no indentation
            prefix = prefix.rstrip() if len(prefix) > 1 else prefix + piece["blank"]
        if piece["indent"]:
            prefix += piece["indent"].replace(rb"\t", b"\t").replace(*self.levels)
        return self.newline + (prefix.replace(b"\t", rb"\t") if self.to_string else prefix)

    def marked(self, marker: bytes) -> "Form":
        """The form of a patch's lines that have another marker. A space for one may have come from the source."""
        margin = self.margin if self.prefix else self.margin + b" ?"
        return self._replace(margin=margin, prefix=marker + self.prefix[1:])

    @property
    def pieces(self) -> re.Pattern[bytes]:
        """Splits the source into line breaks with their margins, characters that JSON escapes, and the rest."""
        return _pieces(self.margin, self.levels[0], self.from_string)


@lru_cache(256)
def _pieces(margin: bytes, level: bytes, in_string: bool) -> re.Pattern[bytes]:
    newline, special = (rb"(?:\\r)?\\n", rb'\\["\\t]') if in_string else (rb"\r?\n", rb'["\\\t]')
    start = rb"(?:%b)?(?P<indent>(?:%b)*)" % (margin, level)
    start = start.replace(b"\t", rb"(?:\\t)") if in_string else start
    line = rb"(?P<line>%b)%b(?P<blank> ?(?=%b))?" % (newline, start, newline)
    return re.compile(rb'[^\r\n"\\\t]{1,128}|%b|(?P<special>%b)|[^"]' % (line, special))


class Line(NamedTuple):
    """The start of a line, read as plain text or as part of a JSON string."""

    text: bytes
    newline: bytes  # the break before it, as written
    in_string: bool


def readings(text: bytearray, end: int) -> list[Line]:
    """The ways to read the line that reaches `end`."""
    before, _, line = bytes(text[max(end - LOOK_BACK, 0) : end]).rpartition(b"\n")
    lines = [Line(line, b"\r\n" if before.endswith(b"\r") else b"\n", False)]
    if (b'"' in line or b"\\" in line) and (found := _LINE_IN_STRING.match(line)):
        crlf = line.endswith(rb"\r\n", 0, found.end(1))
        plain = _ESCAPE.sub(lambda escape: UNESCAPES[escape[0]], found[2])
        lines.append(Line(plain, rb"\r\n" if crlf else rb"\n", True))
    return lines


def find_form(text: bytearray, source: int, reply: int) -> Form | None:
    """The form in which the line that reaches `source` became the one that reaches `reply`, if there is one."""
    best, most = None, 0
    for theirs, ours in product(readings(text, source), readings(text, reply)):
        common = common_suffix(theirs.text, ours.text)
        margin, prefix = theirs.text[:-common], ours.text[:-common]
        if common <= most or _LETTER.search(prefix):
            continue
        # Letters are part of the line itself, unless a number comes with them and the next line starts alike.
        if _LETTER.search(margin) and not (_NUMBER.search(margin) and _recurs(margin, text, source, theirs)):
            continue
        margin, prefix, levels = _split_levels(margin, prefix)
        best = Form(_pattern(margin), prefix, ours.newline, theirs.in_string, ours.in_string, levels)
        most = common
    return best


def _split_levels(margin: bytes, prefix: bytes) -> tuple[bytes, bytes, tuple[bytes, bytes]]:
    """If one ends in tabs and the other in as many levels of spaces: both without those, and a level of each."""
    for levels in _LEVELS if b"\t" in margin[-1:] + prefix[-1:] else ():
        theirs, ours = levels
        rest = margin
        while rest.endswith(theirs) and prefix.endswith(ours) and not rest[:-1][-1:].isdigit():
            rest, prefix = rest.removesuffix(theirs), prefix.removesuffix(ours)
        if rest != margin:
            return rest, prefix, levels
    return margin, prefix, (b"", b"")


def _recurs(margin: bytes, text: bytearray, start: int, line: Line) -> bool:
    """Whether the next line has this margin too, apart from its digits and separators."""
    end = text.find(line.newline, start, start + LOOK_BACK)
    following = end + len(line.newline)
    return end >= 0 and _shape(text[following : following + LOOK_BACK]).startswith(_shape(margin))


def _shape(text: bytes | bytearray) -> bytes | bytearray:
    return text.translate(None, b"0123456789-+: ")


def _pattern(margin: bytes) -> bytes:
    """A pattern for margins like this one: with any number, any marker or separator, and less indentation."""
    return b"".join(
        rb" *+\d++" if part[1] else b"[-+: ]" if part[2] else part[3] + b"?" if part[3] else _literal(part[0])
        for part in _MARGIN_PART.finditer(margin)
    )


def _literal(byte: bytes) -> bytes:
    return byte if byte == b"\t" else re.escape(byte)


def common_suffix(a: bytes | bytearray, b: bytes | bytearray) -> int:
    """How many bytes both end with."""
    size = min(len(a), len(b))
    differing = int.from_bytes(a[len(a) - size :], "little") ^ int.from_bytes(b[len(b) - size :], "little")
    return size - (differing.bit_length() + 7) // 8
