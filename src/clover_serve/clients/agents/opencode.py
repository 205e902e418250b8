"""opencode: settings in the environment are merged over the user's."""

import json
import os
from collections.abc import Sequence

from clover_serve.clients.agents.base import KEY_VARIABLE, Agent, AgentCommand, ServerDetails, merged
from clover_serve.util.errors import CloverError

_VARIABLE = "OPENCODE_CONFIG_CONTENT"


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    model = {
        "name": server.name,
        "reasoning": True,
        "tool_call": True,
        "temperature": True,
        "limit": {"context": server.context, "output": server.max_output},
    }
    if server.images:
        model |= {"attachment": True, "modalities": {"input": server.inputs, "output": ["text"]}}
    # Each conversation starts with a request for its title, which is not worth thinking about.
    quick = model | {
        "name": f"{server.name}, not thinking",
        "reasoning": False,
        "options": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    if server.switch_models:
        quick["id"] = server.model
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{server.url}/v1"},
        "models": {server.model: model, f"{server.model}-quick": quick},
    }
    settings = {
        "model": f"clover/{server.model}",
        "small_model": f"clover/{server.model}-quick",
        "enabled_providers": ["clover"],
        "provider": {"clover": provider},
    }
    try:
        own = json.loads(os.environ.get(_VARIABLE) or "{}")
    except ValueError as error:
        raise CloverError(f"{_VARIABLE} is not plain JSON ({error}); correct it, or unset it.") from error
    return AgentCommand(arguments, {_VARIABLE: json.dumps(merged(own, settings))})


AGENT = Agent("opencode", "opencode", "npm install -g opencode-ai", prepare)
