"""From the words of a command to its arguments: flags over the environment, and both over the settings file."""

import argparse
import os
import sys
from collections.abc import Sequence

from clover_serve import __version__
from clover_serve.cli import (
    bench,
    chat,
    convert,
    doctor,
    evaluate,
    import_gguf,
    launch,
    list_models,
    logs,
    pull,
    report,
    restart,
    rm,
    serve,
    start,
    status,
    stop,
    tune_drafter,
)
from clover_serve.cli.other_servers import advice_for
from clover_serve.store.names import NAMED_MODELS, is_gguf

VERBS = [
    serve,
    start,
    stop,
    restart,
    status,
    logs,
    chat,
    launch,
    bench,
    evaluate,
    doctor,
    report,
    pull,
    list_models,
    rm,
    convert,
    import_gguf,
    tune_drafter,
]
_SERVING = ("serve", "start")
_ATTACHING = ("chat", "launch")
_VARIABLES = {"api_key": "CLOVER_API_KEY", "decode": "NI_CLOVER_DECODE"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clover-serve",
        description="Run Clover-35B-A3B behind an OpenAI-compatible API.",
        epilog="`clover-serve clover` starts the server; `clover-serve serve -h` lists its flags.",
    )
    parser.add_argument("--version", action="version", version=f"clover-serve {__version__}")
    subparsers = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for verb in VERBS:
        verb.add_parser(subparsers)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if not (words := list(argv)):
        print(f"{build_parser().format_help()}\n{_what_fits()}")
        raise SystemExit(0)
    if _leaves_out_serve(words[0]):
        words.insert(0, "serve")
    verb, parser = words[0], build_parser()
    if verb in (*_SERVING, *_ATTACHING) and (advice := advice_for(words)):
        print("clover-serve: error: these flags are other servers':", *advice, sep="\n  ", file=sys.stderr)
        raise SystemExit(2)
    args = parser.parse_args(words)
    if verb in _SERVING and args.model and args.model_word:
        parser.error(f"the model is given twice, as {args.model} and {args.model_word}")
    if verb in (*_SERVING, *_ATTACHING):
        at = 2 if verb == "launch" else 1
        # The last of two flags wins, so the file's go first.
        args = parser.parse_args([*words[:at], *_flags_from_file(args, verb), *words[at:]])
    if verb in _SERVING:
        args.model, args.words = args.model_word or args.model, words
        if not args.model and not getattr(args, "shared", False):
            print(f"{_what_fits()}\n", file=sys.stderr)
            parser.error(
                f"name a model, as in `clover-serve {verb} clover`, with --model, or in the settings file"
            )
    return args


def _what_fits() -> str:
    from clover_serve.store.fitting import Budget, fits, table

    return "\n".join(table(fits(Budget.here())))


def _leaves_out_serve(first: str) -> bool:
    if first.startswith("-"):
        return first not in ("-h", "--help", "--version")
    return first.lower() in NAMED_MODELS or "/" in first or ":" in first or is_gguf(first)


def _flags_from_file(args: argparse.Namespace, verb: str) -> list[str]:
    from clover_serve.cli.settings import read_settings

    settings = read_settings(args.config)
    if verb in _ATTACHING:  # a server that they start reads the rest for itself
        settings = {name: settings[name] for name in ("port", "api_key") if name in settings and not args.url}
    overridden = {name for name, variable in _VARIABLES.items() if os.environ.get(variable)}
    overridden |= {name for name, value in vars(args).items() if value and isinstance(value, list)}
    return [word for name, words in settings.items() if name not in overridden for word in words]
