"""`clover-serve serve`: listen, load the model, and answer until told to stop."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from clover_serve.cli.options import Subparsers, add_engine_flags, engine_options

if TYPE_CHECKING:
    from clover_serve.api.server import HttpServer
    from clover_serve.frontend.model import LoadedModel


def add_parser(subparsers: Subparsers) -> None:
    summary = "serve a model over HTTP (the default verb)"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    add_engine_flags(parser)
    flags = parser.add_argument_group("network")
    flags.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    flags.add_argument("--port", type=port_number, default=8080, help="0 picks a free port (default: 8080)")
    add_key_flag(flags, "require this key of every client")
    flags.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback without a key, for anyone who can reach the port",
    )
    flags.add_argument(
        "--allow-host",
        type=_host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="also answer to this host name, such as a proxy's; may be repeated",
    )
    flags.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages from this site call the server, such as http://localhost:3000; may be repeated",
    )
    parser.set_defaults(run=run)


def add_key_flag(flags: argparse._ArgumentGroup, meaning: str) -> None:
    flags.add_argument(
        "--api-key",
        type=_key,
        default=os.environ.get("CLOVER_API_KEY"),
        metavar="KEY",
        help=f"{meaning} (default: $CLOVER_API_KEY)",
    )


def run(args: argparse.Namespace) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(args) as (server, name):
        print(f"Serving {name} at {server.url}/v1\nChat with it at {server.url}/", flush=True)
        server.wait()


@contextmanager
def serving(args: argparse.Namespace) -> Iterator[tuple["HttpServer", str]]:
    """A server that is ready, and its model's name. It runs on threads of its own."""
    from clover_serve.api.address import listen, own_names

    # The port comes first: a taken one should not cost a download, and /health answers during the load.
    with listen(args.host, args.port, allow_remote=bool(args.api_key) or args.allow_unauthenticated) as port:
        from clover_serve.api.app import create_app
        from clover_serve.api.server import HttpServer
        from clover_serve.frontend.manager import ModelManager

        manager = ModelManager()
        hosts = [*own_names(args.host, port), *args.allow_host]
        app = create_app(
            manager, api_key=args.api_key, hosts=hosts, origins=args.allow_origin, decode=args.decode
        )
        with HttpServer(app, port) as server, closing(manager):
            yield server, manager.open(lambda: _load_or_quit(args)).name


def _load_or_quit(args: argparse.Namespace) -> "LoadedModel":
    try:
        return _load(args)
    except KeyboardInterrupt:
        # An ordinary exit would wait for the threads that download and load. Downloads resume next time.
        print("Stopped before the model was ready.", file=sys.stderr, flush=True)
        os._exit(0)


def _load(args: argparse.Namespace) -> "LoadedModel":
    from clover_serve.frontend.loading import load_model
    from clover_serve.store.resolve import resolve

    resolved = resolve(args.model, args.drafter, wired=not args.no_wired_memory)
    return load_model(resolved.name, engine_options(args, resolved.model, resolved.drafter))


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _key(text: str) -> str:
    if not re.fullmatch("[!-~]*", text):  # clients drop or mangle anything else in a header
        raise argparse.ArgumentTypeError(
            "the key, here or in CLOVER_API_KEY, may hold only ASCII letters, digits and punctuation"
        )
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_.-]+", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a host name; give one like mac.example, with no port"
        )
    return text


def _origin(text: str) -> str:
    """As a browser would spell it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?", origin):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an origin; give one like http://localhost:3000, with no path or wildcard"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
