"""Looks ahead in a text that is still arriving.

A question that the text so far cannot settle yields, and is resumed when there is more. A parser built from
these questions reads like one that has the whole text, and gives the same answer however it is split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

MAX_NAME = 256


class Scanner:
    """A buffer of unread text. Offsets count from the start of `text`, so they last until the next `take`."""

    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet taken
        self.ended = False
        self.at_line_start = True
        self.num_taken = 0
        self._spelled: set[int] = set()  # where, in the whole text, an ordinary token wrote a `<`

    def feed(self, text: str, *, spelled: bool) -> None:
        if spelled and "<" in text:
            start = self.num_taken + len(self.text)
            self._spelled.update(start + at for at, character in enumerate(text) if character == "<")
        self.text += text

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.num_taken += len(taken)
        if taken:
            self.at_line_start = taken.endswith("\n")
        return taken

    def take_until_tag(self, sink: Callable[[str], object]) -> Waiting[bool]:
        """Hand text to `sink` as it arrives, up to the next `<`. False if the text ends first."""
        while True:
            at = self.text.find("<")
            if taken := self.take(at if at >= 0 else len(self.text)):
                sink(taken)
            if at >= 0 or self.ended:
                return at >= 0
            yield

    def take_space(self) -> Waiting[None]:
        self.take((yield from self.after_space(0)))

    def after_space(self, at: int) -> Waiting[int]:
        while True:
            while at < len(self.text) and self.text[at].isspace():
                at += 1
            if at < len(self.text) or self.ended:
                return at
            yield

    def after(self, literal: str, at: int) -> Waiting[int]:
        """The offset after `literal` if it stands at `at`, else 0."""
        while not self.text.startswith(literal, at):
            if self.ended or not literal.startswith(self.text[at : at + len(literal)]):
                return 0
            yield
        return at + len(literal)

    def after_control(self, control: str, at: int) -> Waiting[int]:
        """As `after`, for a control token. Its spelling in ordinary tokens is a quotation."""
        end = yield from self.after(control, at)
        return 0 if self.num_taken + at in self._spelled else end

    def named_tag(self, opening: str, at: int) -> Waiting[tuple[str, int] | None]:
        """The name in a tag such as `<function=NAME>` at `at`, and the offset after the tag."""
        if not (start := (yield from self.after(opening, at))):
            return None
        for end in range(start, start + MAX_NAME):
            while end == len(self.text):
                if self.ended:
                    return None
                yield
            if self.text[end] in "<>\n":
                name = self.text[start:end].strip()
                return (name, end + 1) if name and self.text[end] == ">" else None
        return None

    def closing_tag(self, at: int) -> Waiting[tuple[str, int] | None]:
        """The name in a tag such as `</NAME>` at `at`, and the offset after the tag."""
        return (yield from self.named_tag("</", at))

    def after_object(self, at: int) -> Waiting[int]:
        """The offset after the JSON object that opens at `at`, as far as its brackets tell, else 0."""
        if not (yield from self.after("{", at)):
            return 0
        depth, quoted = 0, False
        while True:
            while at >= len(self.text):
                if self.ended:
                    return 0
                yield
            character = self.text[at]
            at += 2 if character == "\\" else 1
            if character == '"':
                quoted = not quoted
            elif not quoted:
                depth += (character == "{") - (character == "}")
                if character == "<" or not depth:
                    return 0 if depth else at

    def find_control(self, control: str) -> Waiting[int]:
        """The offset of the first `control` token, or of the end if there is none."""
        searched = 0
        while (at := self.text.find(control, searched)) < 0 or self.num_taken + at in self._spelled:
            if at >= 0:
                searched = at + 1
            elif self.ended:
                return len(self.text)
            else:
                searched = max(searched, len(self.text) - len(control))
                yield
        return at

    def ends_at(self, at: int) -> Waiting[bool]:
        """Whether nothing but whitespace follows `at`."""
        return (yield from self.after_space(at)) >= len(self.text)
