"""The types that describe a coding agent, and the helpers that the agents' files share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clover_serve.util.home import data_folder
from clover_serve.util.http import LOOPBACK

# Always set for the agent. Settings name it, which keeps the key out of files and of `ps`.
KEY_VARIABLE = "CLOVER_API_KEY"


@dataclass(frozen=True)
class ServerDetails:
    """What an agent must be told of the server and its model."""

    url: str  # without /v1
    key: str
    name: str
    context: int
    images: bool = False
    switch_models: bool = False

    @property
    def model(self) -> str:
        """The name to ask for. Where any will do, a fixed one lets a saved session go on after a change of model."""
        return self.name if self.switch_models else "clover-serve"  # which is no stored model's name

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.images else ["text"]

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free, so a small context must not go to it whole."""
        return min(32768, self.context // 4)

    @property
    def proxy_exception(self) -> dict[str, str]:
        """The variables that keep an agent from sending its prompts for a local server through HTTP_PROXY."""
        host = urlsplit(self.url).hostname or ""
        if host not in LOOPBACK:
            return {}
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        hosts = listed if listed == "*" else ",".join(filter(None, (listed, host)))
        return {"NO_PROXY": hosts, "no_proxy": hosts}


@dataclass(frozen=True)
class AgentCommand:
    """The arguments and the environment that point an agent at the server."""

    arguments: Sequence[str]
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable


@dataclass(frozen=True)
class Agent:
    """A coding agent that `launch` can run."""

    command: str
    title: str
    install: str
    prepare: Callable[[ServerDetails, Sequence[str]], AgentCommand]  # given the user's own arguments


def own_folder(command: str) -> Path:
    """For an agent that takes its provider only from a settings file: a profile beside the user's own."""
    folder = data_folder("agents") / "v1" / command
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def merged(base: Any, changes: Any) -> Any:
    """JSON objects are merged key by key, and any other value is replaced."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}
