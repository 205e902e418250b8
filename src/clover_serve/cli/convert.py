"""`clover-serve convert`: a bf16 checkpoint to a quantized MLX pack."""

import argparse

from clover_serve.cli.options import Subparsers
from clover_serve.convert.recipe import RECIPES

WIDTHS = (3, 4, 5, 6, 8)


def add_parser(subparsers: Subparsers) -> None:
    summary = "quantize a bf16 checkpoint into an MLX pack"
    parser = subparsers.add_parser(
        "convert", help=summary, description=summary, epilog="If it is stopped, the same command carries on."
    )
    parser.add_argument("source", metavar="SRC", help="a folder, or a repository as OWNER/REPO[@REVISION]")
    parser.add_argument("out", metavar="OUT", help="the new folder")
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        default="published",
        help="published: 4 bits (the default); 24gb: 3-bit experts, for a Mac with 24 GB",
    )
    for flag, matrices in (
        ("--bits", "every matrix but the routers, which keep 8"),
        ("--expert-bits", "the routed experts"),
        ("--head-bits", "the output head"),
    ):
        parser.add_argument(flag, type=int, choices=WIDTHS, help=f"the width of {matrices}")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.convert.job import convert
    from clover_serve.store.checkpoints import fetch_checkpoint
    from clover_serve.util.disk import amount, as_path

    recipe = RECIPES[args.recipe].changed(args.bits, args.expert_bits, args.head_bits)
    folder, origin = fetch_checkpoint(args.source, as_path(args.out), recipe)
    summaries = convert(folder, as_path(args.out), recipe, origin)
    print(f"{'KIND':14}{'BITS':>5}{'SIZE':>11}{'RMS ERROR':>11}")
    for row in summaries:
        print(f"{row.kind:14}{row.bits:5}{amount(row.nbytes):>11}{row.error:11.2%}")
    print(f"Wrote {args.out}.")
