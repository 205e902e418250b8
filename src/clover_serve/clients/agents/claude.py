"""Claude Code: its gateway variables point it at the Messages API.

The `env` of its settings files wins over the environment, and could send the user's code to another server. So the
variables are also given as `--settings`, which wins over the user's and the project's files.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from clover_serve.clients.agents.base import Agent, AgentCommand, ServerDetails
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

MANAGED_FOLDERS = Path("/Library/Application Support/ClaudeCode"), Path("/etc/claude-code")
CLOUDS = [f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")]


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    route = {"ANTHROPIC_BASE_URL": server.url, **dict.fromkeys(CLOUDS, "")}
    env = {
        **route,
        **server.proxy_exception,
        "ANTHROPIC_API_KEY": "",  # the user's key to Anthropic is not for this server
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.max_output),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a fingerprint at the head of the prompt defeats the cache
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    for settings in _settings_not_overridden(arguments):
        for name, wanted in route.items():
            value = str(settings.section("env").get(name, wanted))
            if value.rstrip("/") != wanted and (wanted or value.lower() not in ("0", "false")):
                raise CloverError(
                    f"{settings.source} sets {name}, which could send your code to another server, "
                    "so Claude Code was not started. Remove that setting."
                )
    only_in_env = {
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # newer versions then take no route or key from settings
        **dict.fromkeys(CLOUDS),
    }
    flags = ["--model", server.model, "--settings", json.dumps({"env": env})]
    return AgentCommand([*flags, *arguments], env | only_in_env)


def _settings_not_overridden(arguments: Sequence[str]) -> Iterator[JsonFields]:
    """An administrator's settings win over ours. A `--settings` of the user's replaces ours, so then all count."""
    words = [part for word in arguments for part in re.split(r"(?<=^--settings)=", word)]
    own = [value for flag, value in pairwise(words) if flag == "--settings"]
    paths = [folder / "managed-settings.json" for folder in MANAGED_FOLDERS]
    paths += [path for folder in MANAGED_FOLDERS for path in folder.glob("managed-settings.d/*.json")]
    for value in own:
        if value.lstrip().startswith("{"):
            yield JsonFields.parse(value.encode(), "--settings")
        else:
            paths.append(Path(value).expanduser())
    if own:
        paths.append(Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json"))
        for folder in (Path.cwd(), *Path.cwd().parents):
            paths += folder.glob(".claude/settings*.json")
    yield from map(JsonFields.read_optional, paths)


AGENT = Agent("claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", prepare)
