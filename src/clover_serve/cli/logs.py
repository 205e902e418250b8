"""`clover-serve logs`: what the servers in the background have logged."""

import argparse
import sys
import time
from contextlib import suppress
from pathlib import Path

from clover_serve.cli.options import Subparsers, positive_int
from clover_serve.util.errors import CloverError
from clover_serve.util.streams import discard_output


def add_parser(subparsers: Subparsers) -> None:
    summary = "show the log of the server in the background, running or not"
    parser = subparsers.add_parser("logs", help=summary, description=summary)
    parser.add_argument(
        "-n", "--lines", type=positive_int, default=200, metavar="N", help="the last N (default: 200)"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="then show new lines until Ctrl-C")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.cli.daemon.logfile import log_files, make_private

    older, current = log_files()
    make_private(older, current)
    if not (current.exists() or args.follow):
        raise CloverError(f"There is no log at {current} yet; `clover-serve start` begins one.")
    shown = _read(current)
    with suppress(BrokenPipeError):
        _show(b"".join((_read(older) + shown).splitlines(keepends=True)[-args.lines :]))
        while args.follow:
            time.sleep(0.5)
            text = _read(current)
            if text.startswith(shown):
                _show(text[len(shown) :])
            else:  # it was full, and has been moved
                _show(_read(older)[len(shown) :] + text)
            shown = text
        return
    discard_output(sys.stdout)  # the reader has all that it wants


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise CloverError(f"Cannot read {path} ({error.strerror}); check its permissions.") from error


def _show(text: bytes) -> None:
    print(text.decode(errors="replace"), end="", flush=True)
