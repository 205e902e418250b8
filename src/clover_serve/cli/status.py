"""`clover-serve status`: which servers are running on this machine, and what they are doing."""

import argparse
import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from clover_serve.cli.options import Subparsers, port_number

if TYPE_CHECKING:
    from clover_serve.cli.daemon.records import ServerRecord

_KINDS = {"foreground": "in a terminal", "background": "in the background", "shared": "for chat or launch"}


def add_parser(subparsers: Subparsers) -> None:
    summary = "show the running servers; the exit status is 0 only if there is one"
    parser = subparsers.add_parser("status", help=summary, description=summary)
    parser.add_argument("--port", type=port_number, help="only the one on this port")
    parser.add_argument("--json", action="store_true", help="print JSON, with what /health and /stats say")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from clover_serve.cli.daemon.login import job_files
    from clover_serve.cli.daemon.records import running_servers

    servers = [_report(server) for server in running_servers(args.port)]
    at_login = job_files()[0].exists()
    if args.json:
        print(json.dumps({"running": bool(servers), "at_login": at_login, "servers": servers}, indent=2))
    else:
        print("\n".join(map(_described, servers)) or "No server is running.")
        if at_login:
            print("A server starts at login." + ("" if servers else _login_hint()))
    return 0 if servers else 1


def _report(server: "ServerRecord") -> dict[str, Any]:
    health = server.health()
    stats = server.stats() if health else {}
    return {
        "state": "not answering",
        **health,
        **{name: stats[name] for name in ("running", "queued", "recent", "unload_seconds") if name in stats},
        "url": server.url,
        "pid": server.pid,
        "kind": server.kind,
        "upgrade": server.upgrade_advice(health),
    }


def _described(server: dict[str, Any]) -> str:
    from clover_serve.util.disk import amount

    busy = server["state"] == "ready" and bool(server.get("running") or server.get("queued"))
    facts = ["busy" if busy else server["state"], f"process {server['pid']} {_KINDS[server['kind']]}"]
    rows = {}
    if "model" in server:
        facts.insert(1, f"context {server['context']}")
        memory = server["memory"]
        rows["Memory"] = f"{amount(memory['current_bytes'])} (peak {amount(memory['peak_bytes'])})"
    if "recent" in server:
        rows = (
            _work(server) | rows | {"Unload": _unloading(server, busy), "Live": f"{server['url']}/activity"}
        )
    lines = [f"{server.get('model', 'A server')} at {server['url']}/v1: {', '.join(facts)}"]
    lines += [f"  {name:9} {text}" for name, text in rows.items()]
    return "\n".join([*lines, *filter(None, [server["upgrade"]])])


def _work(server: dict[str, Any]) -> dict[str, str]:
    recent = server["recent"]
    cached, prompts = recent["cached_tokens"], recent["prompt_tokens"]
    speeds = [
        f"{recent[name]:{style}} {unit}"
        for name, style, unit in (
            ("decode_rate", ".1f", "tok/s decoding"),
            ("tokens_per_cycle", ".2f", "tokens a cycle"),
            ("prefill_rate", ",.0f", "tok/s prefill"),
        )
        if recent[name] is not None
    ]
    return {
        "Requests": f"{server['running']} running, {server['queued']} queued",
        "Prompts": f"{cached / (prompts or 1):.0%} cached ({cached:,} of {prompts:,} recent tokens)",
        "Speed": ", ".join(speeds) or "no reply yet",
    }


def _unloading(server: dict[str, Any], busy: bool) -> str:
    if server["state"] == "asleep":
        return "done; the next request loads the model again"
    if server["unload_seconds"] is None:
        return "never"
    minutes, seconds = divmod(round(server["unload_seconds"]), 60)
    time = f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    return f"{time} after the last request ends" if busy else f"in {time}"


def _login_hint() -> str:
    """Where to learn why the job's server is not running."""
    from clover_serve.cli.daemon.login import job_log

    if sys.platform != "darwin":
        return " If it failed, see `clover-serve logs` and `journalctl --user -u clover-serve`."
    with suppress(OSError, IndexError):
        return f" The last line of {job_log()} is:\n{job_log().read_text(errors='replace').splitlines()[-1]}"
    return ""
