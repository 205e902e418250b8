"""`clover-serve report`: run `doctor`, `eval` and `bench`, and print what they found, fit to be posted."""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from clover_serve.cli.bench import DEFAULT_MODEL
from clover_serve.cli.options import Subparsers, add_engine_flags, engine_flags

LOG_LINES = 30
URL = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s'\"]+")
FOLDERS = re.compile(r"(?<![\w./])(?:~|\.\.?)?/(?:[^/\s'\"]+/)+")


def add_parser(subparsers: Subparsers) -> None:
    summary = "run doctor, eval and bench, and print one report with no personal data"
    parser = subparsers.add_parser("report", help=summary, description=summary, conflict_handler="resolve")
    parser.add_argument("--quick", action="store_true", help="the short forms of eval and bench")
    add_engine_flags(parser)
    parser.add_argument(  # replaces the engine's flag
        "--model", default=DEFAULT_MODEL, metavar="NAME|FOLDER|REPO", help=f"default: {DEFAULT_MODEL}"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    flags = engine_flags(args)
    for_kernels = [flag for flag in flags if flag.startswith(("--kernels", "--disable-kernel"))]
    flags += [f"--model={args.model}", f"--decode={args.decode}", *["--quick"] * args.quick]
    given = [Path(name) for name in (args.model, args.drafter, args.mmproj, args.chat_template_file) if name]
    sections, failed = [], False
    try:
        for verb, words in (("doctor", for_kernels), ("eval", flags), ("bench", flags)):
            print(f"Running {verb}.", file=sys.stderr, flush=True)
            status, text = _run_verb(verb, words)
            failed |= bool(status)
            ending = f" (failed, status {status})" if status else ""
            sections.append(f"### {verb}{ending}\n\n```\n{anonymized(text, given)}\n```\n")
    finally:  # all at once, so that no progress bar or unfiltered log lies between the sections
        print("", "## clover-serve report\n", *sections, sep="\n", flush=True)
    return int(failed)


def anonymized(text: str, given: Sequence[Path] = ()) -> str:
    """The text without URLs, or the folders of any path: those can name a user, a host or an employer."""
    from clover_serve.util.home import clover_home

    # A pattern cannot tell where a path with spaces ends, so those that are known go first.
    known = [Path.home(), Path.cwd(), clover_home(), Path(sys.prefix)]
    known += [
        form.parent for path in given if path.exists() for form in (path.absolute(), path.resolve(), path)
    ]
    text = URL.sub("URL", text)
    for folder in sorted({str(path) for path in known} - {"/", "."}, key=len, reverse=True):
        text = re.sub(
            rf"(?<![\w./]){re.escape(folder)}(?![\w-])" if "/" in folder else f"{re.escape(folder)}(?=/)",
            "/_",
            text,
        )
    return FOLDERS.sub(".../", text).replace("/_", "...")


def _run_verb(verb: str, words: Sequence[str]) -> tuple[int, str]:
    """Its status, and its output followed by the end of its log. The log is also shown as it comes."""
    command, log = [sys.executable, "-P", "-m", "clover_serve", verb, *words], b""
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, bufsize=0) as process:
            assert process.stderr
            try:
                while received := process.stderr.read(4096):
                    log += received
                    sys.stderr.buffer.write(received)
                    sys.stderr.flush()
            except KeyboardInterrupt:
                process.terminate()
                process.communicate()
                raise
        output.seek(0)
        printed = output.read().decode(errors="replace").rstrip()
    # What a terminal would be left showing, less the progress bars.
    shown = (line.rpartition("\r")[2].rstrip() for line in log.decode(errors="replace").split("\n"))
    lines = [line for line in shown if line and "%|" not in line][-LOG_LINES:]
    return process.returncode, "\n".join([printed, *(["", "Log:", *lines] if lines else [])]).strip()
