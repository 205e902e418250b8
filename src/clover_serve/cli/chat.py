"""`clover-serve chat`: talk to the model in the terminal."""

import argparse

from clover_serve.cli.attach import attached, server_flags
from clover_serve.cli.options import Subparsers, positive_int


def add_parser(subparsers: Subparsers) -> None:
    summary = "chat in the terminal, starting the server if need be"
    parser = subparsers.add_parser("chat", help=summary, description=summary, parents=[server_flags()])
    parser.add_argument("message", nargs="?", help="answer this and exit; piped input is added to it")
    parser.add_argument("--stdin", action="store_true", help="wait for piped input, however long it takes")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="NAME",
        help="go on with a saved conversation (default: the latest)",
    )
    parser.add_argument("--no-think", action="store_true", help="answer without reasoning first")
    parser.add_argument("--temperature", type=float, help="default: the model's own")
    parser.add_argument("--max-tokens", type=positive_int, metavar="TOKENS", help="the limit on each reply")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from clover_serve.clients.terminal import Chat
    from clover_serve.clients.terminal_history import ChatHistory
    from clover_serve.clients.terminal_input import opening_message

    history = ChatHistory() if args.resume is None else ChatHistory.load(args.resume)
    if args.system is not None:
        history.system = args.system
    message = opening_message(args.message, args.stdin)
    settings = {
        "decode": None if args.decode == "auto" else args.decode,
        "reasoning_effort": "none" if args.no_think else None,
        "temperature": args.temperature,
        "max_tokens": args.max_tokens,
    }
    with attached(args, per_request=["decode"]) as connection:
        chat = Chat(connection, history, settings)
        if message is None:
            chat.converse()
        else:
            chat.ask(message)
