"""`clover-serve import`: turn a GGUF file into a pack."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from clover_serve.cli.options import Subparsers

if TYPE_CHECKING:
    from clover_serve.convert.gguf import ImportChoice

ANSWERS: "dict[str, ImportChoice]" = {
    "": "default",
    "default": "default",
    "4": 4,
    "5": 5,
    "6": 6,
    "8": 8,
    "exact": "exact",
}


def add_parser(subparsers: Subparsers) -> None:
    summary = "turn a GGUF file of a model or a drafter into an MLX pack"
    parser = subparsers.add_parser("import", help=summary, description=summary)
    parser.add_argument(
        "file",
        metavar="FILE.gguf",
        help="the file, any part of a split one, or its name in `list`",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder (default: where `--model FILE.gguf` finds it)"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--bits",
        type=int,
        choices=(4, 5, 6, 8),
        dest="choice",
        help="the width for types that MLX cannot hold, and for matrices left in floats; `import` shows the cost",
    )
    choice.add_argument(
        "--exact", action="store_const", const="exact", dest="choice", help="lose nothing, whatever the size"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.convert.gguf import Import
    from clover_serve.store.external import find_external
    from clover_serve.store.imports import (
        import_manifest,
        imported,
        listed_name,
        mend_tokenizer,
        missing_template,
    )
    from clover_serve.store.names import named_model, short_form
    from clover_serve.store.ollama import tensor_manifest
    from clover_serve.store.receipts import Receipt
    from clover_serve.util.disk import as_path
    from clover_serve.util.errors import CloverError

    path, out = as_path(args.file), args.out and args.out.expanduser()
    if not os.path.exists(path):  # noqa: PTH110
        source = named_model(short_form(args.file)).pack.source
        if (receipt := Receipt.read(source)) and receipt.whole:
            path = receipt.entry
        elif external := find_external(source, "model"):
            path = external.path
    if manifest := tensor_manifest(path):
        if isinstance(args.choice, int):
            raise CloverError(f"{args.file} is in MLX's formats, and is imported as it is. Leave out --bits.")
        pack = import_manifest(manifest, out) if out else imported(path)
    else:
        job = Import.open(path, listed_name(path))
        print(job.menu(), file=sys.stderr)
        asking = job.requantized_types and sys.stdin.isatty() and sys.stderr.isatty()
        pack = job.write(args.choice or (ask() if asking else "default"), out)
    mend_tokenizer(pack)
    missing_template(pack)  # now, so that a start needs no network
    print(pack)


def ask() -> "ImportChoice":
    while True:
        print(
            "Choose 4, 5, 6, 8 or exact, or press Enter for the default: ",
            end="",
            file=sys.stderr,
            flush=True,
        )
        if not (line := sys.stdin.readline()):
            raise KeyboardInterrupt
        if (answer := line.strip().lower().removeprefix("--").removeprefix("bits ")) in ANSWERS:
            return ANSWERS[answer]
