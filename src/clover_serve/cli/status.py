"""`clover-serve status`: which servers are running on this machine."""

import argparse
import json
from typing import Any

from clover_serve.cli.options import Subparsers, port_number

_KINDS = {"foreground": "in a terminal", "background": "in the background", "shared": "for chat or launch"}


def add_parser(subparsers: Subparsers) -> None:
    summary = "show the running servers; the exit status is 0 only if there is one"
    parser = subparsers.add_parser("status", help=summary, description=summary)
    parser.add_argument("--port", type=port_number, help="only the one on this port")
    parser.add_argument("--json", action="store_true", help="print JSON, with all that /health says")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from clover_serve.cli.daemon.login import job_files
    from clover_serve.cli.daemon.records import running_servers

    servers = [
        {
            "state": "not answering",
            **server.health(),
            "url": server.url,
            "pid": server.pid,
            "kind": server.kind,
        }
        for server in running_servers(args.port)
    ]
    at_login = job_files()[0].exists()
    if args.json:
        print(json.dumps({"running": bool(servers), "at_login": at_login, "servers": servers}, indent=2))
    else:
        print("\n".join(map(_line, servers)) or "No server is running.")
        if at_login:
            print("A server starts at login.")
    return 0 if servers else 1


def _line(server: dict[str, Any]) -> str:
    from clover_serve.util.disk import amount

    facts = [server["state"], f"process {server['pid']} {_KINDS[server['kind']]}"]
    if "model" in server:
        facts[1:1] = [
            f"context {server['context']}",
            f"{amount(server['memory']['current_bytes'])} of memory",
        ]
    return f"{server.get('model', 'A server')} at {server['url']}/v1: {', '.join(facts)}"
