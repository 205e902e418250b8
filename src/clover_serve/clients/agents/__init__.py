"""How each agent is pointed at the server. A new agent is a file here, and an entry in this list."""

from clover_serve.clients.agents import claude, codex, hermes, openclaw, opencode, pi

AGENTS = [module.AGENT for module in (pi, opencode, codex, claude, hermes, openclaw)]
