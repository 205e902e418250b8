"""`clover-serve stop`: end a server on this machine."""

import argparse
from contextlib import ExitStack, suppress

from clover_serve.cli.options import Subparsers, port_number
from clover_serve.util.errors import CloverError


def add_parser(subparsers: Subparsers) -> None:
    summary = "stop the server, and return once its memory is free"
    parser = subparsers.add_parser("stop", help=summary, description=summary)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--port", type=port_number, help="which one, if several are running")
    which.add_argument("--all", action="store_true", help="every one")
    parser.add_argument("--not-at-login", action="store_true", help="also undo `start --at-login`")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.cli.daemon.login import remove_job
    from clover_serve.cli.daemon.process import HomeError, start_lock, stop_server
    from clover_serve.cli.daemon.records import running_servers

    servers = running_servers(args.port)
    if len(servers) > 1 and not (args.all or args.port):
        ports = ", ".join(str(server.port) for server in servers)
        raise CloverError(f"Servers are running on ports {ports}; choose one with --port, or give --all.")
    if args.not_at_login and remove_job():
        print("It will no longer start at login.")
    for server in servers:
        with ExitStack() as turn:
            with suppress(HomeError):
                turn.enter_context(start_lock())  # so that a `start` waits
            stop_server(server)
        print(f"Stopped the server at {server.url}")
    if not servers:
        print(f"No server is running{f' on port {args.port}' if args.port else ''}.")
