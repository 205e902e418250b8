"""Plots the sweeps: one panel for each measure, one line for each subject."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from clover_serve.bench.report import Report
from clover_serve.util.errors import CloverError

# (test, metric, title, what varies)
PANELS = (
    ("context", "decode_tps", "Decode", "prompt tokens"),
    ("context", "prefill_tps", "Prefill", "prompt tokens"),
    ("concurrency", "total_tps", "All requests together", "requests at once"),
    ("concurrency", "decode_tps", "Decode, each request", "requests at once"),
)


def draw(report: Report) -> Figure:
    panels = [panel for panel in PANELS if any(row.test == panel[0] for row in report.rows)]
    subjects = list(dict.fromkeys(row.subject for row in report.rows))
    figure = Figure(figsize=(11, 2 * len(panels) + 0.6), dpi=130, layout="constrained")
    figure.suptitle(", ".join(str(report.about[key]) for key in ("model", "machine") if key in report.about))
    lines = {}
    for axes, (test, metric, title, varied) in zip(
        figure.subplots(len(panels) // 2, 2).flat, panels, strict=True
    ):
        rows = [row for row in report.rows if row.test == test and metric in row.runs]
        for index, subject in enumerate(subjects):
            points = [
                (row.size, statistics.median(row.runs[metric])) for row in rows if row.subject == subject
            ]
            if points:
                style = {"color": f"C{index}", "marker": "osD^vP"[index % 6]}
                lines[subject] = axes.plot(*zip(*sorted(points), strict=True), **style)[0]
        sizes = sorted({row.size for row in rows})
        axes.set(title=title, xlabel=varied, ylabel="tokens per second")
        if sizes:
            axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
    figure.legend(
        lines.values(), lines.keys(), loc="outside lower center", ncols=len(subjects), frameon=False
    )
    return figure


def save(report: Report, path: Path) -> None:
    try:
        draw(report).savefig(path)
    except OSError as error:
        raise CloverError(f"Cannot write {path} ({error.strerror}). Give --plot another place.") from error
