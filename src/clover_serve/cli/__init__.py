"""The `clover-serve` command.

A verb is a module with `add_parser(subparsers)`, which sets `run` to a function that takes the parsed
arguments and returns the exit status, or None for success. A verb imports heavy modules inside `run`, so
that `--help` answers at once.
"""

import sys
from collections.abc import Sequence

from clover_serve.util.errors import CloverError
from clover_serve.util.streams import discard_output

INTERRUPTED = 130  # the shell's status for a command ended by Ctrl-C
READER_GONE = 141  # and for one whose output is no longer read, as after `| head`


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from clover_serve.cli.parsing import parse  # here, so that Ctrl-C during the imports is caught too

        args = parse(sys.argv[1:] if argv is None else argv)
        _show_log()
        status = args.run(args) or 0
        print(end="", flush=True)  # so that a broken pipe shows here, and not at exit
        return status
    except CloverError as error:
        print("clover-serve: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard_output(sys.stdout)
        return READER_GONE


def _show_log() -> None:
    import logging

    log = logging.getLogger("clover_serve")
    log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
