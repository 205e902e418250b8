"""The servers that the benchmark starts for itself, on loopback. Each is stopped however its block ends."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from clover_serve.bench.client import Client
from clover_serve.bench.mlx_lm_view import write_view
from clover_serve.core import Precision
from clover_serve.util.errors import CloverError

GRACE_SECONDS = 15


def clover_server(flags: Sequence[str]) -> AbstractContextManager[Client]:
    return _serving(
        "clover-serve", ["clover_serve", "serve", f"--config={os.devnull}", *flags], {"CLOVER_API_KEY": ""}
    )


@contextmanager
def mlx_lm_server(model: Path, dtype: Precision) -> Iterator[Client]:
    with tempfile.TemporaryDirectory(prefix="clover-bench-") as view:
        write_view(model, Path(view), dtype)
        # The only code in the view is ours, and offline mode keeps any other from being fetched.
        command = ["mlx_lm", "server", "--model", view, "--trust-remote-code", "--log-level", "WARNING"]
        with _serving("mlx-lm", command, {"HF_HUB_OFFLINE": "1"}) as client:
            client.model = "default_model"
            yield client


@contextmanager
def _serving(name: str, module: Sequence[str], env: dict[str, str]) -> Iterator[Client]:
    """Shows the server's start-up. Its later log would break the progress bar, and is shown on failure."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", *module, "--host", "127.0.0.1", "--port", str(port)]
    with (
        closing(Client(f"http://127.0.0.1:{port}")) as client,
        tempfile.NamedTemporaryFile() as sink,
        Path(sink.name).open(errors="replace", newline="") as log,
    ):
        process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=sink)
        try:
            ready = False
            while not ready:  # no deadline: a large model on a slow disk takes minutes
                time.sleep(0.2)
                ready, status = client.health() is not None, process.poll()
                print(log.read(), end="", file=sys.stderr, flush=True)
                if status is not None:
                    raise CloverError(f"{name} stopped before it was ready (status {status}); see above.")
            yield client
        except CloverError:
            sys.stderr.writelines(log.readlines()[-5:])
            raise
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.kill()
        process.wait()
