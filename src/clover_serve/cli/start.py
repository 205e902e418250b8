"""`clover-serve start`: run the server in the background."""

import argparse
from typing import TYPE_CHECKING

from clover_serve.cli.options import Subparsers
from clover_serve.cli.server_flags import add_serving_flags, settings_of
from clover_serve.util.errors import CloverError

if TYPE_CHECKING:
    from clover_serve.cli.daemon.process import NewServer
    from clover_serve.cli.daemon.records import ServerRecord

AT_LOGIN = "--at-login"


def add_parser(subparsers: Subparsers) -> None:
    summary = "run the server in the background, and return once it is ready"
    parser = subparsers.add_parser("start", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(AT_LOGIN, action="store_true", help="also start it, with these flags, at every login")
    add_serving_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.cli.daemon.login import check_access, install_job
    from clover_serve.cli.daemon.process import NewServer, daemon_command, lasting_server, start_lock

    flags = [word for word in args.words[1:] if word != AT_LOGIN]
    if args.at_login:
        check_access(daemon_command(flags), map(str, vars(args).values()))
    with start_lock():
        new = None
        if server := lasting_server(args.port):
            _require_same(server, settings_of(args))
        else:
            new = NewServer(flags)
            server = new.record
    announce(server, new)
    if args.at_login:
        print(f"It will start at every login, from {install_job(daemon_command(flags))}")


def announce(server: "ServerRecord", new: "NewServer | None") -> None:
    """Wait until the server is ready, and say where it is. Ctrl-C ends one that is `new`."""
    from clover_serve.clients.connection import Connection

    if new:
        try:
            new.wait_until_ready()
        except KeyboardInterrupt:
            new.cancel()
            raise
    connection = Connection(server.url, None)
    connection.wait_for_model()
    connection.close()
    print(f"{'Serving' if new else 'Already serving'} {connection.served.model} at {server.url}/v1")
    print(f"Chat with it at {server.url}/\nSee also `clover-serve status`, `logs` and `stop`.")
    if advice := server.upgrade_advice(server.health()):
        print(advice)


def _require_same(server: "ServerRecord", settings: dict[str, str]) -> None:
    """An older version's server does not know every flag, so only those that it knows are compared."""
    if server.kind != "background" or settings | server.settings != server.settings | settings:
        how = "with other settings" if server.kind == "background" else "for a terminal"
        raise CloverError(
            f"A server is already running at {server.url}, {how}; end it with `clover-serve stop`, "
            f"or pick another --port. {server.upgrade_advice(server.health()) or ''}"
        )
