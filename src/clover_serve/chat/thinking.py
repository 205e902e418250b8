"""Levels of reasoning effort, and what a request asks of the reasoning."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

OFF, ON = ("none", "off", "disabled", "false"), ("on", "enabled", "true")

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}
"""Most models know no levels of effort, so a low level limits their reasoning to this many tokens."""


@dataclass(frozen=True)
class Thinking:
    """What is asked of the reasoning. None leaves the choice to the next source of defaults."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # the most tokens. -1: no limit

    @classmethod
    def at(cls, level: bool | str | None, budget: int | None = None) -> "Thinking":
        """From a switch, or a level of effort."""
        if not isinstance(level, str):
            return cls(level, None, budget)
        if level in OFF:
            return cls(False, "none", budget)
        return cls(True, None if level in ON else level, budget)

    def over(self, other: "Thinking") -> "Thinking":
        """These choices, with the gaps filled from `other`."""
        return Thinking(
            **vars(other) | {name: value for name, value in vars(self).items() if value is not None}
        )

    def limit(self, known_efforts: Collection[str] = ()) -> int | None:
        """The most tokens of reasoning. A level that the model itself knows needs no limit."""
        if self.budget is not None:
            return None if self.budget == -1 else self.budget
        return None if self.effort in known_efforts else EFFORT_BUDGETS.get(self.effort or "")


def nearest_effort(effort: str, known: Collection[Effort]) -> Effort:
    """The lowest known level that is at least `effort`, or else the highest."""
    levels = [level for level in EFFORTS if level in known]
    enough = EFFORTS[EFFORTS.index(effort) :] if effort in EFFORTS else ()
    return next((level for level in levels if level in enough), levels[-1])
