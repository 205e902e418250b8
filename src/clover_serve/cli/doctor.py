"""`clover-serve doctor`: report on this machine and the kernels."""

import argparse
import logging
from pathlib import Path

from clover_serve.cli.options import Subparsers, add_kernel_flags
from clover_serve.core import EngineOptions
from clover_serve.weights.catalogue import CATALOGUE


def add_parser(subparsers: Subparsers) -> None:
    summary = "show which models fit this machine, and check every kernel, with no download"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument(
        "--model",
        choices=[name for name, row in CATALOGUE.items() if row.pack.shape],
        metavar="NAME",
        help="check the kernels at this named model's shapes (default: the best that fits)",
    )
    add_kernel_flags(parser.add_argument_group("kernels"))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from clover_serve.bench.doctor import Doctor

    logging.getLogger("clover_serve").setLevel(logging.WARNING)
    disabled = tuple(args.disable_kernel)
    doctor = Doctor(
        EngineOptions(Path(), kernels=args.kernels, disabled_kernels=disabled, wire_memory=False), args.model
    )
    for line in doctor.report():
        print(line, flush=True)
    return 0 if doctor.healthy else 1
