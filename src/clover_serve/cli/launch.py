"""`clover-serve launch`: run a coding agent on the server."""

import argparse

from clover_serve.cli.attach import attached, server_flags
from clover_serve.cli.options import Subparsers
from clover_serve.clients.agents import AGENTS


def add_parser(subparsers: Subparsers) -> None:
    summary = "run a coding agent on this model, starting the server if need be"
    parser = subparsers.add_parser("launch", help=summary, description=summary)
    agents = parser.add_subparsers(title="agents", metavar="AGENT", required=True)
    flags = server_flags()
    for agent in AGENTS:
        one = agents.add_parser(
            agent.command,
            help=agent.title,
            usage="%(prog)s [FLAGS] [-- ARGUMENTS]",
            description=f"Run {agent.title} on this model. Its own settings are left as they are.",
            parents=[flags],
        )
        one.add_argument("arguments", nargs="*", metavar="ARGUMENTS", help=f"for {agent.title}, after `--`")
        one.set_defaults(run=run, agent=agent)


def run(args: argparse.Namespace) -> int:
    from clover_serve.clients.launcher import find_program, run_agent

    program = find_program(args.agent)  # first: a missing agent should not cost a download
    with attached(args) as connection:
        return run_agent(args.agent, program, connection.details, args.arguments)
