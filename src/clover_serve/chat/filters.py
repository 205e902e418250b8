"""Filters that hold back the end of a growing text until its meaning is known."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string to be completed, and never any part of that string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stop for stop in stops if stop)
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        if self.matched:
            return ""
        old, text = len(self._held), self._held + text
        places = ((text.find(stop, max(old + 1 - len(stop), 0)), stop) for stop in self._stops)
        if found := [(at + len(stop), at) for at, stop in places if at >= 0]:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        safe = next(at for at in range(len(text) + 1) if self._begins_one(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def holding(self, text: str) -> str | None:
        """The shortest stop string that has this text in it."""
        return min((stop for stop in self._stops if text in stop), key=len, default=None)

    def _begins_one(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)


class TrailingSpace:
    """Passes whitespace on only once more text follows it."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, text: str) -> str:
        text = self._held + text
        kept = text.rstrip()
        self._held = text[len(kept) :]
        return kept
