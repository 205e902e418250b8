"""`clover-serve restart`: stop a server in the background, and start it again as it was started."""

import argparse
from contextlib import chdir

from clover_serve.cli.options import Subparsers, port_number
from clover_serve.cli.start import announce
from clover_serve.util.errors import CloverError


def add_parser(subparsers: Subparsers) -> None:
    summary = "restart the server in the background, with the installed version and today's settings file"
    parser = subparsers.add_parser("restart", help=summary, description=summary)
    parser.add_argument("--port", type=port_number, help="which one, if several are running")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.cli.daemon.process import NewServer, invocation_of, start_lock, stop_server
    from clover_serve.cli.daemon.records import running_servers
    from clover_serve.cli.parsing import parse

    with start_lock():
        servers = [server for server in running_servers(args.port) if server.kind == "background"]
        if not servers:
            where = f" on port {args.port}" if args.port else ""
            raise CloverError(f"No server is running in the background{where}; use `clover-serve start`.")
        if len(servers) > 1:
            ports = ", ".join(str(server.port) for server in servers)
            raise CloverError(f"Servers are running on ports {ports}; choose one with --port.")
        [server] = servers
        flags, env, folder = invocation_of(server)
        with chdir(folder):
            # First, so that a mistake in the settings file does not cost the running server.
            if not parse(["serve", *flags]).port:
                flags.append(f"--port={server.port}")
            stop_server(server)
            new = NewServer(flags, env)
    announce(new.record, new)
