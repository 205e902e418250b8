"""`clover-serve start`: run the server in the background."""

import argparse

from clover_serve.cli.options import Subparsers
from clover_serve.cli.server_flags import add_serving_flags, settings_of
from clover_serve.util.errors import CloverError

AT_LOGIN = "--at-login"


def add_parser(subparsers: Subparsers) -> None:
    summary = "run the server in the background, and return once it is ready"
    parser = subparsers.add_parser("start", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(AT_LOGIN, action="store_true", help="also start it, with these flags, at every login")
    add_serving_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.cli.daemon.login import install_job
    from clover_serve.cli.daemon.process import NewServer, daemon_command, start_lock
    from clover_serve.cli.daemon.records import running_servers
    from clover_serve.clients.connection import Connection

    flags = [word for word in args.words[1:] if word != AT_LOGIN]
    with start_lock():
        running = running_servers(args.port)
        new = None if running else NewServer(flags)
    if new:
        try:
            new.wait_until_ready()
        except KeyboardInterrupt:
            new.cancel()
            raise
    elif running[0].kind != "background" or running[0].settings != settings_of(args):
        how = "with other settings" if running[0].kind == "background" else "for a terminal"
        raise CloverError(
            f"A server is already running at {running[0].url}, {how}; "
            "end it with `clover-serve stop`, or pick another --port."
        )
    url = (new.record if new else running[0]).url
    connection = Connection(url, args.api_key)
    connection.wait_until_ready()
    connection.close()
    print(f"{'Serving' if new else 'Already serving'} {connection.served.model} at {url}/v1")
    print(f"Chat with it at {url}/\nSee also `clover-serve status`, `logs` and `stop`.")
    if args.at_login:
        print(f"It will start at every login, from {install_job(daemon_command(flags))}")
