"""`clover-serve convert`: a bf16 checkpoint or a wider pack to a quantized MLX pack."""

import argparse
from functools import partial

from clover_serve.cli.options import Subparsers
from clover_serve.convert.recipe import RECIPES

WIDTHS = (3, 4, 5, 6, 8)


def add_parser(subparsers: Subparsers) -> None:
    summary = "quantize a bf16 checkpoint, or an MLX pack further, into a new pack"
    parser = subparsers.add_parser(
        "convert", help=summary, description=summary, epilog="If it is stopped, the same command carries on."
    )
    for name, metavar, meaning in (
        ("source", "SRC", "a name from `list`, a folder, or a repository as OWNER/REPO[@REVISION]"),
        ("out", "OUT", "the new folder"),
    ):
        parser.add_argument(name, metavar=metavar, help=meaning).required = False  # `run` checks
    parser.add_argument(
        "--calibrate",
        nargs="*",
        action="extend",
        metavar="FILE",
        help="round so as to keep the model's outputs on these texts or chats, or on built-in text: "
        "a better pack of the same size, which takes longer to make",
    )
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        default="published",
        help="published: 4 bits (the default); quality: a wider head and embedding; "
        "24gb: 3-bit experts, for a Mac with 24 GB",
    )
    for flag, matrices in (
        ("--bits", "every matrix but the routers, which keep 8"),
        ("--expert-bits", "the routed experts"),
        ("--head-bits", "the output head"),
        ("--embedding-bits", "the embedding"),
    ):
        parser.add_argument(flag, type=int, choices=WIDTHS, help=f"the width of {matrices}")
    parser.set_defaults(run=partial(run, parser))


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.source is None and len(args.calibrate or ()) >= 2:  # `--calibrate SRC OUT` took them for files
        *args.calibrate, args.source, args.out = args.calibrate
    if args.out is None:
        parser.error("SRC and OUT are required")

    from clover_serve.convert.job import convert
    from clover_serve.store.checkpoints import fetch_checkpoint
    from clover_serve.training.calibration import calibration_documents, tokenize_passages
    from clover_serve.util.disk import amount, as_path

    recipe = RECIPES[args.recipe].changed(args.bits, args.expert_bits, args.head_bits, args.embedding_bits)
    # Faulty files are found before the download.
    documents = [] if args.calibrate is None else calibration_documents(list(map(as_path, args.calibrate)))
    folder, origin = fetch_checkpoint(args.source, as_path(args.out), recipe)
    passages = tokenize_passages(folder, documents) if documents else []
    summaries = convert(folder, as_path(args.out), recipe, origin, passages)
    print(f"{'KIND':14}{'BITS':>5}{'SIZE':>11}{'RMS ERROR':>11}")
    for row in summaries:
        print(f"{row.kind:14}{row.bits:5}{amount(row.nbytes):>11}{row.error:11.2%}")
    if passages:
        print("These are the weights' errors. Calibration lets them rise, so that the outputs' errors fall.")
    print(f"Wrote {args.out}.")
