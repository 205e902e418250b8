"""`clover-serve bench`: measure a server through HTTP, and print the figures."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from clover_serve import __version__
from clover_serve.cli.options import Subparsers, add_engine_flags, child_flags, engine_flags, positive_int
from clover_serve.core import Mode
from clover_serve.util.errors import CloverError

if TYPE_CHECKING:
    from clover_serve.bench.report import Report

DEFAULT_MODEL = "clover"
AGENTS = (1, 4)
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_parser(subparsers: Subparsers) -> None:
    summary = "measure prefill, decoding and memory in each mode"
    parser = subparsers.add_parser("bench", help=summary, description=summary, conflict_handler="resolve")
    parser.add_argument("--quick", action="store_true", help="one short run of each test")
    parser.add_argument("--json", action="store_true", help="print every run as JSON, instead of the table")
    parser.add_argument("--modes", type=_modes, default=(), metavar="MODE,...", help="default: all on offer")
    for flag, sizes, what in (
        ("--context-sweep", "1024,4096,16384,32768", "after prompts of these lengths"),
        ("--concurrency-sweep", "1,2,4,8", "this many requests at once"),
    ):
        explanation = f"also decode {what} (alone: {sizes})"
        parser.add_argument(
            flag, type=_sizes, nargs="?", const=sizes, default=(), metavar="N,...", help=explanation
        )
    parser.add_argument(
        "--agents",
        type=_agents,
        metavar="N,...|none",
        help="play agents' turns, this many at once (default: 1,4; with --quick, none)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the sweeps in a .png, .svg or .pdf")
    parser.add_argument("--compare", action="store_true", help="then measure mlx-lm on the same weights")
    add_server_flags(parser)
    parser.set_defaults(run=run)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that name a running server, or describe one to start. The parser must resolve conflicts."""
    parser.add_argument("--url", help="measure this OpenAI-compatible server instead of starting one")
    parser.add_argument("--api-key", metavar="KEY", help="the key for --url")
    add_engine_flags(parser)
    parser.add_argument(  # replaces the engine's flag
        "--model",
        metavar="NAME|FOLDER|REPO",
        help=f"the model to load (default: {DEFAULT_MODEL}), or with --url the name to ask for",
    )


def run(args: argparse.Namespace) -> None:
    from clover_serve.bench.report import Report

    _check(args)
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the server is stopped too
        signal.signal(stop, signal.default_int_handler)
    report = Report({"bench": f"clover-serve {__version__}{', quick' if args.quick else ''}"})
    try:
        _measure(args, report)
    finally:
        if any(
            row.runs or row.notes for row in report.rows
        ):  # a late failure does not cost the earlier figures
            print(json.dumps(report.json(), indent=2) if args.json else report.table(), flush=True)
    if args.plot:
        from clover_serve.bench import plot

        plot.save(report, args.plot)
    if not any(row.runs for row in report.rows):
        raise CloverError("Nothing could be measured; the notes say why.")


def this_machine() -> str:
    from clover_serve.util import machine

    return f"{machine.chip()}, {machine.total_memory() / 2**30:.0f} GiB"


def _measure(args: argparse.Namespace, report: "Report") -> None:
    from clover_serve.bench import protocol, servers
    from clover_serve.bench.client import Client
    from clover_serve.bench.mlx_lm_view import require_runnable
    from clover_serve.store.resolve import resolve

    plan = protocol.QUICK if args.quick else protocol.BenchPlan()
    agents = args.agents if args.agents is not None else () if args.quick else AGENTS
    plan = replace(plan, contexts=args.context_sweep, concurrency=args.concurrency_sweep, agents=agents)
    modes = args.modes or (() if args.decode == "auto" else (args.decode,))
    if args.url is not None:
        with closing(Client(args.url, args.api_key, args.model)) as client:
            protocol.measure(client, plan, report, "server", modes)
        return

    model = DEFAULT_MODEL if args.model is None else args.model
    resolved = resolve(model, args.drafter)
    if args.compare:
        require_runnable(resolved.model, args.dtype)
    report.about |= {
        "machine": this_machine(),
        "model": resolved.name,
        "drafter": _drafter(resolved.drafter),
        "server flags": " ".join(engine_flags(argparse.Namespace(**vars(args) | {"drafter": None})))
        or "none",
    }
    with servers.clover_server(child_flags(args, resolved)) as client:
        protocol.measure(client, plan, report, "clover-serve", modes)
    if args.compare:
        report.about["compared with"] = f"mlx-lm {importlib.metadata.version('mlx-lm')}"
        with servers.mlx_lm_server(resolved.model, args.dtype) as client:
            protocol.measure(client, plan, report, "mlx-lm")


def _check(args: argparse.Namespace) -> None:
    """Whatever would fail at the end fails before the measuring starts."""
    if args.url is not None and (unusable := engine_flags(args) + ["--compare"] * args.compare):
        raise CloverError(
            f"{unusable[0]} applies to a server that bench starts. Leave out either it or --url."
        )
    if args.api_key and args.url is None:
        raise CloverError("--api-key is for another server. Give --url too, or leave it out.")
    if args.plot:
        if not (args.context_sweep or args.concurrency_sweep):
            raise CloverError("--plot draws sweeps. Add --context-sweep or --concurrency-sweep.")
        if args.plot.suffix not in PLOT_SUFFIXES or not os.access(args.plot.parent, os.W_OK):
            raise CloverError(f"Cannot write {args.plot}. Give a .png, .svg or .pdf in a folder that exists.")
    for wanted, flag, package in ((args.plot, "--plot", "matplotlib"), (args.compare, "--compare", "mlx_lm")):
        if wanted and not importlib.util.find_spec(package):
            raise CloverError(
                f"{flag} needs {package}. Use `scripts/serve bench`, or install the `bench` extra."
            )


def _modes(text: str) -> tuple[str, ...]:
    modes = tuple(dict.fromkeys(text.split(",")))
    if not set(modes) <= set(get_args(Mode)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of modes from {','.join(get_args(Mode))}")
    return modes


def _drafter(folder: Path | None) -> str:
    """Its kind, and not its path: people post these reports."""
    from clover_serve.util.json_fields import JsonFields

    if folder is None:
        return "none beside the model"
    config = JsonFields.read(folder / "config.json")
    return ", ".join(map(str, config.get("architectures") or [config.get("model_type")]))


def _agents(text: str) -> tuple[int, ...]:
    return () if text == "none" else _sizes(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({positive_int(size) for size in text.split(",")}))
