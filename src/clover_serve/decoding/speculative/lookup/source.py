"""The place that a reply copies from."""

from bisect import bisect_right

from .forms import Form, common_suffix

MARKERS = {b" ", b"-"}
"""Those of a patch's lines that come from the file."""


class CopySource:
    """A reader of the history from some place on, which rewrites it in the reply's form.

    With no form, it reads the text as it is.
    """

    def __init__(self, text: bytearray, start: int, form: Form | None) -> None:
        self.text, self.form = text, form
        self._rewritten = bytearray()
        self._copied = 0  # how much of that the reply has written
        self._lines = 0
        self._places, self._offsets = [start], [0]  # where each piece starts, in the text and rewritten

    @property
    def place(self) -> int:
        """How far in the text the reply has come."""
        piece = bisect_right(self._offsets, self._copied) - 1
        return min(self._places[piece] + self._copied - self._offsets[piece], self._places[-1])

    def peek(self, size: int) -> bytes:
        """What the reply will write next if it goes on copying. It is shorter if the source ends."""
        end, form, place = self._copied + size, self.form, self._places[-1]
        if form is None:
            self._add(self.text[place : place + max(end - len(self._rewritten), 0)], None)
        else:
            pieces = form.pieces
            while len(self._rewritten) < end and (piece := pieces.match(self.text, self._places[-1])):
                self._lines += piece["line"] is not None
                self._add(form.rewrite(piece, self._lines), piece.end())
        return bytes(self._rewritten[self._copied : end])

    def follow(self, written: bytes) -> int:
        """Move on over what the reply wrote. Returns how much of it was a copy."""
        expected = self.peek(len(written))
        same = len(written) if expected == written else common_suffix(expected[::-1], written[::-1])
        self._copied += same
        form, swapped = self.form, {expected[same : same + 1], written[same : same + 1]} == MARKERS
        if not (swapped and form and self._rewritten.endswith(form.newline, 0, self._copied)):
            return same
        # The patch goes on with the same line, under the other marker. Rewrite from its line break on.
        piece = bisect_right(self._offsets, self._copied - 1)
        del self._rewritten[self._offsets[piece - 1] :], self._offsets[piece:], self._places[piece:]
        self.form = form.marked(written[same : same + 1])
        return same + self.follow(written[same:]) if self.peek(1) == written[same : same + 1] else same

    def _add(self, rewritten: bytes | bytearray, end: int | None) -> None:
        self._rewritten += rewritten
        self._offsets.append(len(self._rewritten))
        self._places.append(self._places[-1] + len(rewritten) if end is None else end)
