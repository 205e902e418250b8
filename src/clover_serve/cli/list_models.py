"""Not yet a verb."""

from clover_serve.cli.options import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    pass
