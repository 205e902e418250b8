"""`clover-serve tune-drafter`: fit the drafter to the model's own replies."""

import argparse
import math
import shlex
import signal
from pathlib import Path
from typing import get_args

from clover_serve.cli.options import Subparsers, add_kernel_flags, positive_int
from clover_serve.core import EngineOptions, Precision


def add_parser(subparsers: Subparsers) -> None:
    summary = "train the drafter on the model's own replies, and install it if it drafts better"
    parser = subparsers.add_parser("tune-drafter", help=summary, description=summary)
    flags = parser.add_argument_group("model")
    flags.add_argument("--model", required=True, metavar="NAME|FOLDER|REPO", help="as for `serve`")
    flags.add_argument(
        "--drafter", metavar="FOLDER|REPO", help="the DFlash2 drafter to tune (default: the model's own)"
    )
    add_kernel_flags(flags)
    flags.add_argument(
        "--dtype", choices=get_args(Precision), default="auto", help="the type to compute in (default: auto)"
    )
    flags = parser.add_argument_group("training")
    flags.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="prompts or conversations, as JSON Lines or plain text (default: a built-in set)",
    )
    flags.add_argument(
        "--max-tokens", type=positive_int, default=1024, metavar="N", help="of each reply (default: 1024)"
    )
    flags.add_argument(
        "--epochs", type=_positive, default=3.0, metavar="N", help="passes over the replies (default: 3)"
    )
    flags.add_argument("--rank", type=_rank, default=32, metavar="N", help="of the adapters (default: 32)")
    flags.add_argument(
        "--learning-rate",
        type=_positive,
        metavar="RATE",
        help="relative to each tensor's size (default: 4 / the hidden size, so 0.002 for Clover)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.store.resolve import resolve
    from clover_serve.training.builtin import builtin_entries
    from clover_serve.training.data import read_entries
    from clover_serve.training.fit import Recipe
    from clover_serve.training.tune import tune
    from clover_serve.util.machine import SleepGuard

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that training is saved
    # The data comes first: a bad line should not cost a download.
    entries = (
        [entry for path in args.data for entry in read_entries(path)] if args.data else builtin_entries()
    )
    resolved = resolve(args.model, args.drafter)
    options = EngineOptions(
        resolved.model,
        resolved.drafter,
        kernels=args.kernels,
        dtype=args.dtype,
        disabled_kernels=tuple(args.disable_kernel),
    )
    with SleepGuard():
        outcome = tune(options, entries, Recipe(args.epochs, args.rank, args.learning_rate), args.max_tokens)
    print(
        f"Tokens per cycle on {outcome.prompts} prompts kept out of training: "
        f"{outcome.before:.2f} before, {outcome.after:.2f} after ({outcome.after / outcome.before - 1:+.1%})."
    )
    if outcome.installed is None:
        print("That is no better, so nothing was installed. Try more prompts, or another --learning-rate.")
        return
    drafter = ["--drafter", str(outcome.installed)] if args.drafter else []
    print(f"Installed in {outcome.installed}. To serve with it:")
    print(" ", shlex.join(["clover-serve", "--model", args.model, *drafter]))


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _rank(text: str) -> int:
    if positive_int(text) > 256:
        raise argparse.ArgumentTypeError(f"{text!r} is more than 256")
    return int(text)
