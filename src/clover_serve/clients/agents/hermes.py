"""Hermes Agent: a profile of its own, whose settings read the server's details from the environment."""

from collections.abc import Sequence

from clover_serve.clients.agents.base import (
    KEY_VARIABLE,
    Agent,
    AgentCommand,
    ServerDetails,
    own_folder,
)
from clover_serve.util.errors import CloverError

_LEAST_CONTEXT = 64_000
_SETTINGS = f"""\
# Written once by `clover-serve launch hermes`. Add what you like, and leave `model` as it is.
model:
  provider: custom
  default: ${{CLOVER_MODEL}}
  base_url: ${{CLOVER_BASE_URL}}
  api_key: ${{{KEY_VARIABLE}}}
  context_length: ${{CLOVER_CONTEXT}}
"""


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    if server.context < _LEAST_CONTEXT:
        raise CloverError(
            f"Hermes needs a context of {_LEAST_CONTEXT} tokens, and the server has {server.context}; "
            "start it with a larger --context, and with --kv-bits 8 if that does not fit."
        )
    folder = own_folder("hermes")
    if not (settings := folder / "config.yaml").exists():
        settings.write_text(_SETTINGS, encoding="utf-8")
    env = {
        "HERMES_HOME": str(folder),
        "CLOVER_BASE_URL": f"{server.url}/v1",
        "CLOVER_MODEL": server.model,
        "CLOVER_CONTEXT": str(server.context),
        "CUSTOM_BASE_URL": None,  # it would win over the settings
    }
    return AgentCommand(arguments, env)


AGENT = Agent("hermes", "Hermes Agent", "pip install hermes-agent", prepare)
