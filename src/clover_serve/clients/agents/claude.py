"""Claude Code: its gateway variables point it at the Messages API."""

from collections.abc import Sequence

from clover_serve.clients.agents.base import Agent, AgentCommand, ServerDetails


def prepare(server: ServerDetails, arguments: Sequence[str]) -> AgentCommand:
    env = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "ANTHROPIC_API_KEY": "",  # the user's key to Anthropic is not for this server
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("HAIKU", "SONNET", "OPUS")},
        **{f"CLAUDE_CODE_USE_{cloud}": None for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.max_output),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a fingerprint at the head of the prompt defeats the cache
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return AgentCommand(["--model", server.model, *arguments], env)


AGENT = Agent("claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", prepare)
