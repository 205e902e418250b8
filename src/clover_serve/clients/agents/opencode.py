"""opencode: settings in the environment are merged over the user's."""

import json
import os
from collections.abc import Sequence

from clover_serve.clients.agents.base import KEY_VARIABLE, MODEL, Agent, AgentCommand, ServerDetails, merged
from clover_serve.util.errors import CloverError

_VARIABLE = "OPENCODE_CONFIG_CONTENT"


def prepare(target: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    model = {
        "name": target.name,
        "reasoning": True,
        "tool_call": True,
        "temperature": True,
        "limit": {"context": target.context, "output": target.max_output},
    }
    if target.images:
        model |= {"attachment": True, "modalities": {"input": target.inputs, "output": ["text"]}}
    # Each conversation starts with a request for its title, which is not worth thinking about.
    quick = model | {
        "name": f"{target.name}, not thinking",
        "reasoning": False,
        "options": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{target.url}/v1"},
        "models": {MODEL: model, f"{MODEL}-quick": quick},
    }
    settings = {
        "model": f"clover/{MODEL}",
        "small_model": f"clover/{MODEL}-quick",
        "enabled_providers": ["clover"],
        "provider": {"clover": provider},
    }
    try:
        own = json.loads(os.environ.get(_VARIABLE) or "{}")
    except ValueError as error:
        raise CloverError(f"{_VARIABLE} is not plain JSON ({error}); correct it, or unset it.") from error
    return AgentCommand(arguments, {_VARIABLE: json.dumps(merged(own, settings))})


AGENT = Agent("opencode", "opencode", "npm install -g opencode-ai", prepare)
