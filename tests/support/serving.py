"""Starts the real `clover-serve` command on a free port.

with serve("--model", CLOVER_MINI / "hf") as server:
    server.client.chat.completions.create(...)
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai

COMMAND = (sys.executable, "-m", "clover_serve")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    """The first true result of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {condition}")
        time.sleep(0.02)
    return result


class Endpoint:
    """A server's address, with the official client and a plain one."""

    def __init__(self, base_url, api_key="none"):
        self.base_url = base_url
        self.client = openai.OpenAI(
            base_url=base_url,
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.http = httpx2.Client(base_url=base_url.removesuffix("/v1"), trust_env=False, timeout=600)

    def close(self):
        self.client.close()
        self.http.close()


class Command:
    """A running command. Its output goes to files, so that it never blocks on a full pipe."""

    def __init__(self, arguments, env, folder):
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                env={**os.environ, "CLOVER_API_KEY": "", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def base_url(self):
        """The URL that the command printed once it was ready, or None so far."""
        if printed := re.search(r"(http://\S+/v1)\n", self.stdout):
            return printed[1]
        assert self.process.poll() is None, f"the server exited:\n{self.stderr}"
        return None


@contextmanager
def launch(*arguments, env=None):
    """The command, just started. It is ended on the way out."""
    with tempfile.TemporaryDirectory() as folder:
        command = Command(arguments, env, Path(folder))
        try:
            yield command
        finally:
            command.process.terminate()
            try:
                command.process.wait(30)
            finally:
                command.process.kill()


@contextmanager
def serve(*arguments, env=None, api_key="none", seconds=600):
    """A ready server, as an Endpoint whose `command` has the process and its output."""
    with launch(*arguments, "--port", 0, env=env) as command:
        endpoint = Endpoint(wait_for(command.base_url, seconds), api_key)
        endpoint.command = command
        try:
            yield endpoint
        finally:
            endpoint.close()
