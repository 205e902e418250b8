"""`clover-serve pull`: download a model ahead of serving it, or check one that is here."""

import argparse
from functools import partial

from clover_serve.cli.options import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    summary = "download a model and its drafter, and verify their checksums"
    parser = subparsers.add_parser("pull", help=summary, description=summary)
    parser.add_argument(
        "model", metavar="MODEL", help="a name from `list`, or anything else that --model takes"
    )
    parser.add_argument(
        "--drafter", metavar="REPO|none", help="the draft model (default: the one that fits the model)"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only say what would be fetched and whether it fits"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.store.resolve import pull

    pull(args.model, args.drafter, partial(print, flush=True), args.dry_run)
