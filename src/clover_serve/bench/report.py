"""The results, and their forms as a table and as JSON."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Literal

from clover_serve.bench.client import Json

Test = Literal["sampled", "greedy", "edit", "prefill", "follow-up", "context", "concurrency", "agent"]

TITLES: dict[Test, str] = {
    "sampled": "decode, T 0.6",
    "greedy": "decode, greedy",
    "edit": "edit, T 0.6",
    "prefill": "prefill {:,}",
    "follow-up": "follow-up at {:,}",
    "context": "decode at {:,}",
    "concurrency": "{} at once",
    "agent": "agent turns, {} at once",
}
# metric: (heading, decimals, whether the table has room for its range)
COLUMNS = {
    "decode_tps": ("decode tok/s", 1, True),
    "total_tps": ("total tok/s", 1, False),
    "prefill_tps": ("prefill tok/s", 1, False),
    "first_token_s": ("first token s", 3, True),
    "cached_percent": ("cached %", 1, False),
    "tokens_per_cycle": ("tok/cycle", 2, False),
    "ms_per_cycle": ("ms/cycle", 1, False),
    "peak_gb": ("peak GB", 2, False),
}


@dataclass
class Row:
    """One test of one subject: a mode of ours, or another server. Each metric has a value for each run."""

    subject: str
    test: Test
    size: int = 0  # prompt tokens asked for; for `concurrency` and `agent`, requests
    runs: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, **metrics: float) -> None:
        for name, value in metrics.items():
            self.runs.setdefault(name, []).append(value)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class Report:
    """All the rows of a benchmark."""

    about: Json  # the machine, versions and settings
    rows: list[Row] = field(default_factory=list)

    def json(self) -> Json:
        rows = [asdict(row) | {"summary": {k: _summary(v) for k, v in row.runs.items()}} for row in self.rows]
        return {"about": self.about, "results": rows}

    def table(self) -> str:
        metrics = [name for name in COLUMNS if any(name in row.runs for row in self.rows)]
        notes = list(dict.fromkeys(note for row in self.rows for note in row.notes))
        cells = [["", "test", *(COLUMNS[name][0] for name in metrics), ""]]
        for row in self.rows:
            footnote_numbers = "".join(f"[{notes.index(note) + 1}]" for note in row.notes)
            title = TITLES[row.test].format(row.size)
            cells.append([row.subject, title, *(_cell(row, name) for name in metrics), footnote_numbers])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        aligns = "<<" + ">" * len(metrics) + "<"
        lines = [
            "  ".join(
                f"{cell:{align}{width}}" for cell, align, width in zip(line, aligns, widths, strict=True)
            )
            for line in cells
        ]
        heading = [f"{name}: {value}" for name, value in self.about.items()]
        footnotes = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
        return "\n\n".join("\n".join(map(str.rstrip, part)) for part in (heading, lines, footnotes) if part)


def _summary(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _cell(row: Row, metric: str) -> str:
    if not (values := row.runs.get(metric)):
        return ""
    _, decimals, ranged = COLUMNS[metric]
    median, low, high = (f"{value:,.{decimals}f}" for value in _summary(values).values())
    return f"{median} ({low}-{high})" if ranged and len(values) > 1 else median
