"""`clover-serve rm`: remove what the store holds."""

import argparse

from clover_serve.cli.options import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    summary = "remove what `list` shows, such as a download or `conversations`; never your own files"
    parser = subparsers.add_parser("rm", help=summary, description=summary)
    parser.add_argument("names", nargs="+", metavar="NAME", help="as `list` shows it")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.store.removal import remove

    for name in args.names:
        remove(name, print)
