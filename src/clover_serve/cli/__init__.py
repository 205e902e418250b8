"""The `clover-serve` command.

A verb is a module with `add_parser(subparsers)`, which sets `run` to a function that takes the parsed
arguments and returns the exit status, or None for success. A verb imports heavy modules inside `run`, so
that `--help` answers at once.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from clover_serve import __version__
from clover_serve.cli import (
    bench,
    chat,
    convert,
    doctor,
    evaluate,
    import_gguf,
    launch,
    list_models,
    pull,
    report,
    rm,
    serve,
    tune_drafter,
)
from clover_serve.util.errors import CloverError

VERBS = [
    serve,
    chat,
    launch,
    bench,
    evaluate,
    doctor,
    report,
    pull,
    list_models,
    rm,
    convert,
    import_gguf,
    tune_drafter,
]
INTERRUPTED = 130  # the shell's status for a command ended by Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        words.insert(0, "serve")
    args = build_parser().parse_args(words or ["--help"])
    _show_log()
    try:
        return args.run(args) or 0
    except CloverError as error:
        print("clover-serve: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clover-serve",
        description="Run Clover-35B-A3B behind an OpenAI-compatible API.",
        epilog="`clover-serve --model clover` starts the server; `clover-serve serve -h` lists its flags.",
    )
    parser.add_argument("--version", action="version", version=f"clover-serve {__version__}")
    subparsers = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for verb in VERBS:
        verb.add_parser(subparsers)
    return parser


def _show_log() -> None:
    log = logging.getLogger("clover_serve")
    log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
