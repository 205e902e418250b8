"""OpenClaw: a profile of its own, run locally. The user's profile may belong to a running gateway."""

import json
from collections.abc import Sequence

from clover_serve.clients.agents.base import (
    KEY_VARIABLE,
    Agent,
    AgentCommand,
    ServerDetails,
    merged,
    own_folder,
)
from clover_serve.clients.agents.pi import provider
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home, data_folder
from clover_serve.util.json_fields import parse_json


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    folder = own_folder("openclaw")
    path = folder / "openclaw.json"
    try:
        own = _with_moved_paths(parse_json(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise CloverError(f"{path} is not plain JSON ({error}); correct it, or remove it.") from error
    settings = {
        "agents": {"defaults": {"model": {"primary": f"clover/{server.model}"}}},
        "models": {"providers": {"clover": provider(server, f"${{{KEY_VARIABLE}}}")}},  # it is built on Pi
    }
    defaults = {"agents": {"defaults": {"workspace": str(folder / "workspace")}}}
    with atomic_write(path) as file:
        file.write(json.dumps(merged(merged(defaults, own), settings), indent=2).encode())
    env = {"OPENCLAW_STATE_DIR": str(folder), "OPENCLAW_CONFIG_PATH": str(path)}
    return AgentCommand(arguments or ["tui", "--local"], env)


def _with_moved_paths(settings: object) -> object:
    """Settings that an earlier release wrote name the workspace by its place in the cache folder."""
    old, new = (json.dumps(f"{home}/")[:-1] for home in (clover_home() / "agents", data_folder("agents")))
    return json.loads(json.dumps(settings).replace(old, new))


AGENT = Agent("openclaw", "OpenClaw", "npm install -g openclaw", prepare)
