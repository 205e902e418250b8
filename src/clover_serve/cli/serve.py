"""`clover-serve serve`: listen, load the model, and answer until told to stop."""

import argparse
import logging
import os
import signal
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from clover_serve.cli.options import Subparsers, add_engine_flags, engine_options

if TYPE_CHECKING:
    from clover_serve.api.service import Served

log = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    summary = "serve a model over HTTP (the default verb)"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    add_engine_flags(parser)
    flags = parser.add_argument_group("network")
    flags.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    flags.add_argument("--port", type=_port, default=8080, help="0 picks a free port (default: 8080)")
    flags.add_argument(
        "--api-key",
        default=os.environ.get("CLOVER_API_KEY"),
        metavar="KEY",
        help="require this key of every client (default: $CLOVER_API_KEY)",
    )
    flags.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback without a key, for anyone who can reach the port",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _serve(args)


def _serve(args: argparse.Namespace) -> None:
    from clover_serve.api.address import base_url, listen

    # The port comes first: a taken one should not cost a download, and /health answers during the load.
    with listen(args.host, args.port, allow_remote=bool(args.api_key) or args.allow_unauthenticated) as port:
        from clover_serve.api.app import create_app
        from clover_serve.api.server import HttpServer
        from clover_serve.api.service import Service

        service = Service()
        with HttpServer(create_app(service, api_key=args.api_key), port) as server:
            served = _load_or_quit(args)
            with closing(served.engine):
                service.served = served
                print(f"Serving {served.name} at {base_url(port)}", flush=True)
                server.wait()


def _load_or_quit(args: argparse.Namespace) -> "Served":
    try:
        return _load(args)
    except KeyboardInterrupt:
        # An ordinary exit would wait for the threads that download and load. Downloads resume next time.
        print("Stopped before the model was ready.", file=sys.stderr, flush=True)
        os._exit(0)


def _load(args: argparse.Namespace) -> "Served":
    from clover_serve.api.service import Served
    from clover_serve.chat.template import ChatTemplate
    from clover_serve.chat.tokenizer import Tokenizer
    from clover_serve.engine import Engine
    from clover_serve.weights.store import resolve

    resolved = resolve(args.model, args.drafter)
    tokenizer = Tokenizer.load(resolved.model)
    template = ChatTemplate.load(resolved.model, tokenizer)
    if template is None:
        log.warning("%s has no chat template, so only /v1/completions will answer.", resolved.name)
    engine = Engine(engine_options(args, resolved.model, resolved.drafter))
    engine.start()
    return Served(resolved.name, engine, tokenizer, template)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
