"""Markdown's fenced code blocks, found in a reply as it grows."""

import re

from clover_serve.core import Fences

MOST_MARKS = 126
LONGEST_LINE = 256
"""Only this many of a line's first bytes decide whether it is a fence."""

_RUN = re.compile(rb"[ \t>]*(?:[-*+] +|\d+[.)] +)?(`{2,}|~{2,})(.*)")  # it may stand in a quote or a list


class FenceTracker:
    """Follows a reply's tokens, and knows whether the next one is in fenced code.

    `inside` changes only with one of the `marks`, or with a token that is added while `undecided` holds.
    A verify accepts no draft past either, and so runs freely through the code itself.
    """

    def __init__(self, fences: Fences, prefill: bytes) -> None:
        self.marks, self._spelling = frozenset(fences.marks[:MOST_MARKS]), fences.spelling
        self.undecided = False  # the line so far may yet turn out to open or close a block
        self._line = b""
        self._fence = b""  # the run that opened the block
        self._on_opening_line = False
        self._read(prefill, watched=True)

    @property
    def inside(self) -> bool:
        return bool(self._fence)

    def add(self, token: int) -> None:
        self._read(self._spelling(token), watched=self.undecided or token in self.marks)

    def _read(self, text: bytes, watched: bool) -> None:
        *whole, unfinished = (self._line + text).split(b"\n")
        for line in whole:
            if watched:
                self._judge(line, whole=True)
            self._on_opening_line = False
        self._line = unfinished[:LONGEST_LINE]
        if watched:
            self._judge(unfinished, whole=False)

    def _judge(self, line: bytes, whole: bool) -> None:
        """A block opens with its run of three, and closes with the end of a line that holds only such a run."""
        match = _RUN.fullmatch(line)
        run, rest = match.groups() if match else (b"", b"")
        if self._on_opening_line or not self._fence:
            self._on_opening_line = len(run) >= 3 and b"``" not in rest  # ```this``` is inline code
            self._fence = run if self._on_opening_line else b""
            self.undecided = len(run) == 2 and not rest
        else:
            self.undecided = bool(run) and not rest.strip()
            if whole and self.undecided and run.startswith(self._fence):
                self._fence = b""
