"""What `chat` and `launch` share: the flags that name a server, and starting it if nothing runs there."""

import argparse
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING

from clover_serve.cli.options import add_engine_flags
from clover_serve.cli.serve import add_key_flag, port_number, serving
from clover_serve.util.errors import CloverError
from clover_serve.util.home import clover_home

if TYPE_CHECKING:
    from clover_serve.clients.connection import Connection

_LOOPBACK = {"host": "127.0.0.1", "allow_unauthenticated": False, "allow_host": (), "allow_origin": ()}


def server_flags() -> argparse.ArgumentParser:
    """A parent for the verb's parser."""
    parser = argparse.ArgumentParser(add_help=False, parents=[_model_flags()])
    flags = parser.add_argument_group("server")
    place = flags.add_mutually_exclusive_group()
    place.add_argument(
        "--port",
        type=port_number,
        default=8080,
        help="use the server on this port, or else run one there until you quit (default: 8080)",
    )
    place.add_argument("--url", help="use the server that is running at this address")
    add_key_flag(flags, "the server's key")
    return parser


def _model_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    add_engine_flags(parser)
    parser.add_argument("--model", help="what to serve if no server is running (default: clover)")
    return parser


@contextmanager
def attached(args: argparse.Namespace, per_request: Collection[str] = ()) -> Iterator["Connection"]:
    """A ready server. `per_request` names the model's flags that the caller applies by itself."""
    from clover_serve.clients.connection import Connection

    with ExitStack() as stack:
        url = args.url or f"http://127.0.0.1:{args.port}"
        connection = stack.enter_context(closing(Connection(url, args.api_key)))
        if args.url or (args.port and connection.listening()):
            connection.wait_until_ready()
            _refuse_unused_flags(args, connection, per_request)
        else:
            flags = vars(args) | _LOOPBACK | {"model": args.model or "clover"}
            print(f"Starting a server for {flags['model']}. It stops when you quit.", file=sys.stderr)
            server, _ = stack.enter_context(serving(argparse.Namespace(**flags)))
            stack.enter_context(_log_kept_in(clover_home() / "server.log"))
            connection = stack.enter_context(closing(Connection(server.url, args.api_key)))
            connection.wait_until_ready()
        yield connection


def _refuse_unused_flags(
    args: argparse.Namespace, connection: "Connection", allowed: Collection[str]
) -> None:
    """A flag for loading a model does nothing to one that is loaded."""
    served = connection.served
    satisfied = {
        "model": served.model in (args.model, Path(args.model or "").name),
        "context": served.context == args.context,
        "decode": served.decode == args.decode,
    }
    for name, default in vars(_model_flags().parse_args([])).items():
        if getattr(args, name) != default and not satisfied.get(name) and name not in allowed:
            raise CloverError(
                f"{connection.root} already serves {served.model}, so --{name.replace('_', '-')} would have "
                "no effect; leave it out, or start a second server with another --port."
            )


@contextmanager
def _log_kept_in(path: Path) -> Iterator[None]:
    """The terminal now belongs to the chat or the agent, and a log line would tear its screen."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = RotatingFileHandler(path, maxBytes=2**20, backupCount=1, encoding="utf-8")
    except OSError as error:
        raise CloverError(f"Cannot write {path} ({error.strerror}); set CLOVER_HOME elsewhere.") from error
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    print(f"The server's log goes on in {path}", file=sys.stderr)
    ours, root = logging.getLogger("clover_serve"), logging.getLogger()
    shown, ours.handlers = ours.handlers, []
    root.addHandler(file)
    try:
        yield
    finally:
        root.removeHandler(file)
        ours.handlers = shown
        file.close()
