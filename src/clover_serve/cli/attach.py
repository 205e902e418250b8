"""What `chat` and `launch` share: the flags that name a server, and starting one if nothing runs there."""

import argparse
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from clover_serve.cli.options import add_engine_flags, engine_flags, port_number
from clover_serve.cli.server_flags import add_config_flag, add_key_flag
from clover_serve.util.errors import CloverError

if TYPE_CHECKING:
    from clover_serve.cli.daemon.records import ServerRecord
    from clover_serve.clients.connection import Connection


def server_flags() -> argparse.ArgumentParser:
    """A parent for the verb's parser."""
    parser = argparse.ArgumentParser(add_help=False, parents=[_model_flags()])
    flags = parser.add_argument_group("server")
    place = flags.add_mutually_exclusive_group()
    place.add_argument(
        "--port",
        type=port_number,
        default=8080,
        help="use the server on this port, or else run one there while it is used (default: 8080)",
    )
    place.add_argument("--url", help="use the server that is running at this address")
    add_key_flag(flags, "the server's key")
    add_config_flag(flags)
    return parser


def _model_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    add_engine_flags(parser)
    parser.add_argument(
        "--model",
        help="what to serve if no server is running (default: clover if it is stored, else the best that fits)",
    )
    return parser


@contextmanager
def attached(args: argparse.Namespace, per_request: Collection[str] = ()) -> Iterator["Connection"]:
    """A ready server. `per_request` names the model's flags that the caller applies by itself."""
    from clover_serve.cli.daemon.process import HomeError, NewServer, start_lock, using
    from clover_serve.clients.connection import Connection

    with ExitStack() as stack:
        connection = stack.enter_context(
            closing(Connection(args.url or f"http://127.0.0.1:{args.port}", args.api_key))
        )
        new = None
        with ExitStack() as turn:
            with suppress(HomeError):  # a server that is running can still be used
                turn.enter_context(start_lock())
            record = _record_of(connection.root)
            if not (record or args.url or (args.port and connection.listening())):
                print("Starting a server. It stops when its last chat or agent quits.", file=sys.stderr)
                new = NewServer(_serve_flags(args), os.environ | {"CLOVER_API_KEY": args.api_key or ""})
                record = new.record
            if record and record.kind == "shared":
                stack.enter_context(using(record))
        if record and not args.url:
            connection = stack.enter_context(closing(Connection(record.url, args.api_key)))
        if new:
            new.wait_until_ready()
        connection.wait_until_ready()
        if not new:
            _apply_flags(args, connection, record.settings if record else {}, per_request)
        yield connection


def _record_of(url: str) -> "ServerRecord | None":
    from clover_serve.cli.daemon.records import running_servers
    from clover_serve.util.http import LOOPBACK

    address = urlsplit(url)
    local = address.hostname in LOOPBACK and address.port
    return next(iter(running_servers(address.port)), None) if local else None


def _serve_flags(args: argparse.Namespace) -> list[str]:
    """The key is not among them, since other users can see a process's flags."""
    chosen = {"model": args.model, "config": args.config, "decode": args.decode != "auto" and args.decode}
    flags = [f"--{name}={value}" for name, value in chosen.items() if value]
    return ["--shared", "--host=127.0.0.1", f"--port={args.port}", *flags, *engine_flags(args)]


def _apply_flags(
    args: argparse.Namespace, connection: "Connection", settings: Mapping[str, str], allowed: Collection[str]
) -> None:
    """A flag for loading a model does nothing to one that is loaded, so it is refused unless it already holds."""
    served = connection.served
    satisfied = {
        "model": served.switch_models or served.model in (args.model, Path(args.model or "").name),
        "context": served.context == args.context,
        "decode": served.decode == args.decode,
    }
    for name, default in vars(_model_flags().parse_args([])).items():
        value = getattr(args, name)
        if not (
            value == default or satisfied.get(name) or settings.get(name) == repr(value) or name in allowed
        ):
            raise CloverError(
                f"{connection.root} already serves {served.model}, so --{name.replace('_', '-')} would have "
                "no effect; leave it out, or start a second server with another --port."
            )
    if served.switch_models and args.model not in (None, served.model):
        connection.switch_to(args.model)
