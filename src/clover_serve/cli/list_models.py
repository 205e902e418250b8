"""`clover-serve list`: what the store holds."""

import argparse

from clover_serve.cli.options import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    summary = "show what the store holds, and the models that other programs already have"
    subparsers.add_parser("list", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.store.inventory import entries
    from clover_serve.util.disk import amount

    rows = [("SIZE", "STATE", "KIND", "NAME")]
    rows += [
        (amount(entry.size) if entry.size else "-", entry.state, entry.kind, entry.name)
        for entry in entries()
    ]
    width = max(len(state) for _, state, _, _ in rows)
    for size, state, kind, name in rows:
        print(f"{size:>8}  {state:{width}}  {kind:13}  {name}")
