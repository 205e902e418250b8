"""Pi: an extension adds the provider for one run."""

import json
from collections.abc import Sequence
from pathlib import Path

from clover_serve.clients.agents.base import KEY_VARIABLE, Agent, AgentCommand, ServerDetails


def provider(server: ServerDetails, key: str) -> dict[str, object]:
    model = {
        "id": server.model,
        "name": server.name,
        "reasoning": True,
        "input": server.inputs,
        "contextWindow": server.context,
        "maxTokens": server.max_output,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "compat": {"thinkingFormat": "qwen-chat-template"},  # without it, `--thinking off` sends nothing
    }
    return {"baseUrl": f"{server.url}/v1", "api": "openai-completions", "apiKey": key, "models": [model]}


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    extension = Path(__file__).with_suffix(".js")
    return AgentCommand(
        ["-e", str(extension), "--provider", "clover", "--model", server.model, *arguments],
        {"CLOVER_PI_PROVIDER": json.dumps(provider(server, f"${KEY_VARIABLE}"))},
    )


AGENT = Agent("pi", "Pi", "npm install -g @earendil-works/pi-coding-agent", prepare)
