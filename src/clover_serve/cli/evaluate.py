"""`clover-serve eval`: score a model's answers, and print the table."""

import argparse
import json
import signal
from contextlib import closing
from typing import TYPE_CHECKING, cast, get_args

from clover_serve import __version__
from clover_serve.bench.quality import CheckName
from clover_serve.cli.bench import DEFAULT_MODEL, add_server_flags, this_machine
from clover_serve.cli.options import Subparsers, child_flags, engine_flags, engine_options
from clover_serve.util.errors import CloverError

if TYPE_CHECKING:
    from clover_serve.bench.client import Client, Json
    from clover_serve.bench.quality.scorecard import Scorecard

CHECKS: tuple[CheckName, ...] = get_args(CheckName)


def add_parser(subparsers: Subparsers) -> None:
    summary = "score a model's answers, to tell whether it is run rightly"
    parser = subparsers.add_parser("eval", help=summary, description=summary, conflict_handler="resolve")
    parser.add_argument("--quick", action="store_true", help="a few cases of each check")
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with the wrong replies, not the table"
    )
    parser.add_argument(
        "--only",
        type=_checks,
        action="extend",
        metavar="NAME,...",
        help=f"run only these checks, of {', '.join(CHECKS)}; may be repeated",
    )
    add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.bench.quality.material import MATERIAL
    from clover_serve.bench.quality.scorecard import Scorecard

    if args.api_key and args.url is None:
        raise CloverError("--api-key is for another server. Give --url too, or leave it out.")
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the server is stopped too
        signal.signal(stop, signal.default_int_handler)
    title = f"clover-serve {__version__}, material {MATERIAL['version']}{', quick' if args.quick else ''}"
    card = Scorecard({"eval": title})
    try:
        (_score_model if args.url is None else _score_url)(args, args.only or CHECKS, card)
    finally:
        if card.scores:  # a late failure does not cost the earlier scores
            print(json.dumps(card.json(), indent=2) if args.json else card.table(), flush=True)


def _score_model(args: argparse.Namespace, checks: tuple[CheckName, ...], card: "Scorecard") -> None:
    from clover_serve.bench import servers
    from clover_serve.bench.quality.checks import Evaluator
    from clover_serve.bench.quality.perplexity import TEXTS, add_perplexity
    from clover_serve.bench.quality.scoring import score_in_subprocess
    from clover_serve.store.resolve import resolve

    resolved = resolve(DEFAULT_MODEL if args.model is None else args.model, args.drafter)
    card.about |= {"machine": this_machine(), "model": resolved.name}
    flags = engine_flags(argparse.Namespace(**vars(args) | {"drafter": None}))
    flags += [f"--decode={args.decode}"] * (args.decode != "auto")
    card.about["flags"] = " ".join(flags) or "none"
    if "perplexity" in checks:
        options = engine_options(args, resolved.model, resolved.drafter, resolved.drafter_by_shape)
        add_perplexity(card, *score_in_subprocess(options, TEXTS))
    if set(checks) != {"perplexity"}:
        with servers.clover_server(child_flags(args, resolved)) as client:
            Evaluator(client, *_describe(client, card), {}, args.quick).run(checks, card)


def _score_url(args: argparse.Namespace, checks: tuple[CheckName, ...], card: "Scorecard") -> None:
    from clover_serve.bench.client import Client
    from clover_serve.bench.quality.checks import Evaluator

    if unusable := engine_flags(argparse.Namespace(**vars(args) | {"controls": None})):
        raise CloverError(
            f"{unusable[0]} applies to a server that eval starts. Leave out either it or --url."
        )
    chosen = {"controls": args.controls, "decode": args.decode}
    settings = {name: value for name, value in chosen.items() if value not in (None, "auto")}
    with closing(Client(args.url, args.api_key, args.model)) as client:
        health, context = _describe(client, card)
        if settings and not health:
            raise CloverError(
                f"--{min(settings)} is for clover-serve, which {client.url} is not. Leave it out."
            )
        if "decode" in settings and args.decode not in health["modes"]:
            raise CloverError(
                f"This server offers no mode {args.decode}. Choose from {', '.join(health['modes'])}."
            )
        card.about |= settings
        if "perplexity" in checks:
            _echoed_perplexity(client, context, card)
        Evaluator(client, health, context, settings, args.quick).run(checks, card)


def _describe(client: "Client", card: "Scorecard") -> tuple["Json", int | None]:
    """clover-serve's `/health`, which is empty for any other server, and the context if it is stated."""
    health = client.health() or {}
    health = health if health.get("modes") else {}
    context = health.get("context")
    if client.model is None:
        listed = client.first_model()
        client.model, context = listed["id"], context or listed.get("max_model_len")
    card.about.setdefault("model", client.model)
    if health:
        card.about["engine"] = "{kernels} kernels, {dtype}, {device}, context {context:,}".format(**health)
    return health, context


def _echoed_perplexity(client: "Client", context: int | None, card: "Scorecard") -> None:
    from clover_serve.bench.quality.perplexity import TEXTS, add_perplexity
    from clover_serve.bench.quality.scorecard import Score

    prose, code, twice = map(client.prompt_logprobs, TEXTS)
    if prose and code:
        add_perplexity(card, (prose, code, twice), context)
    else:
        card.scores.append(
            Score("perplexity", "all", "skipped", "the server does not echo a prompt's logprobs")
        )


def _checks(text: str) -> list[CheckName]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(CHECKS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of checks from {','.join(CHECKS)}")
    return cast(list[CheckName], names)
