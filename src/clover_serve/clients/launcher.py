"""The launcher, which runs an agent in the foreground, as the shell would have."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence

from clover_serve.clients.agents.base import KEY_VARIABLE, Agent, ServerDetails
from clover_serve.util.errors import CloverError


def find_program(agent: Agent) -> str:
    if not (program := shutil.which(agent.command)):
        raise CloverError(
            f"`{agent.command}` is not on the PATH; install {agent.title} with `{agent.install}`."
        )
    return program


def run_agent(agent: Agent, program: str, server: ServerDetails, arguments: Sequence[str]) -> int:
    """Returns the agent's exit status."""
    try:
        launch = agent.prepare(server, arguments)
        wanted = {**os.environ, **server.proxy_exception, KEY_VARIABLE: server.key, **launch.env}
        env = {name: value for name, value in wanted.items() if value is not None}
        process = subprocess.Popen([program, *launch.arguments], env=env)
    except OSError as error:
        raise CloverError(
            f"Cannot start {agent.title} ({error}); check that file, its folder and their permissions."
        ) from error
    status = _wait(process)
    return status if status >= 0 else 128 - status


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """The terminal sends Ctrl-C to the agent too, which decides what it means. Other signals are passed on."""

    def handle(number: int, _frame: object) -> None:
        if number != signal.SIGINT:
            process.send_signal(number)

    before = {
        number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
