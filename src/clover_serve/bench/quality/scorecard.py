"""The scores, and their forms as a table and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from clover_serve.bench.client import Json
from clover_serve.bench.quality import CheckName

Status = Literal["ok", "suspect", "measured", "skipped"]  # measured: it has no bound to meet


@dataclass(frozen=True)
class Score:
    """One row of the table."""

    check: CheckName
    name: str
    status: Status
    result: str  # the figures in words, or why it was skipped
    expected: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    misses: list[str] = field(default_factory=list)  # the replies that were wrong


@dataclass
class Scorecard:
    """All the scores of an evaluation."""

    about: Json  # the machine, versions and settings
    scores: list[Score] = field(default_factory=list)
    perplexity: float | None = None  # of the prose and the code together

    @property
    def suspect(self) -> list[str]:
        return [f"{score.check} ({score.name})" for score in self.scores if score.status == "suspect"]

    def json(self) -> Json:
        results = [asdict(score) for score in self.scores]
        return {
            "about": self.about,
            "perplexity": self.perplexity,
            "suspect": self.suspect,
            "results": results,
        }

    def table(self) -> str:
        rows = [("check", "", "status", "expected", "result")]
        rows += [
            (s.check, s.name, s.status.replace("suspect", "SUSPECT"), s.expected, s.result)
            for s in self.scores
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        heading = [f"{name}: {value}" for name, value in self.about.items()]
        return "\n".join([*heading, "", *lines, "", self._conclusion()])

    def _conclusion(self) -> str:
        if self.suspect:
            return (
                f"Suspect: {', '.join(self.suspect)}.\nA toy model misses these bounds anyway. "
                "For a real one, run again with --kernels reference: if that cures it, a kernel is at fault."
            )
        bounded = sum(score.status == "ok" for score in self.scores)
        return (
            f"Nothing is suspect: {bounded} of {bounded} bounds were met."
            if bounded
            else "No bound was tested."
        )
