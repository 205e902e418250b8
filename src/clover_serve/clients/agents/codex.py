"""Codex: each `-c` overrides one of the user's settings for this run. It speaks only the Responses API."""

import json
from collections.abc import Sequence

from clover_serve.clients.agents.base import KEY_VARIABLE, Agent, AgentCommand, ServerDetails


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    settings = {
        "model": server.model,
        "model_provider": "clover",
        "model_context_window": server.context,
        "model_providers.clover.name": "clover-serve",
        "model_providers.clover.base_url": f"{server.url}/v1",
        "model_providers.clover.wire_api": "responses",
        "model_providers.clover.env_key": KEY_VARIABLE,
        "web_search": "disabled",  # it runs on OpenAI's servers
        "show_raw_agent_reasoning": True,
    }
    # The values are TOML, which spells these as JSON does.
    flags = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
    return AgentCommand([*flags, *arguments])


AGENT = Agent("codex", "Codex", "npm install -g @openai/codex", prepare)
