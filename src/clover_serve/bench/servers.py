"""The servers that the benchmark starts for itself, on loopback. Each is stopped however its block ends."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from clover_serve.bench.client import Client
from clover_serve.bench.mlx_lm_view import write_view
from clover_serve.core import Precision
from clover_serve.errors import CloverError

GRACE_SECONDS = 15


@contextmanager
def clover_server(flags: Sequence[str]) -> Iterator[Client]:
    """Its progress and its errors go straight to the user."""
    with _serving("clover-serve", ["clover_serve", "serve", *flags], {"CLOVER_API_KEY": ""}, None) as client:
        yield client


@contextmanager
def mlx_lm_server(model: Path, dtype: Precision) -> Iterator[Client]:
    """It logs every request, so its output is shown only after a failure."""
    with tempfile.TemporaryDirectory(prefix="clover-bench-") as view, tempfile.TemporaryFile() as log:
        write_view(model, Path(view), dtype)
        # The only code in the view is ours, and offline mode keeps any other from being fetched.
        command = ["mlx_lm", "server", "--model", view, "--trust-remote-code"]
        try:
            with _serving("mlx-lm", command, {"HF_HUB_OFFLINE": "1"}, log) as client:
                client.model = "default_model"
                yield client
        except CloverError:
            log.seek(0)
            print(*log.read().decode(errors="replace").splitlines()[-5:], sep="\n", file=sys.stderr)
            raise


@contextmanager
def _serving(
    name: str, module: Sequence[str], env: dict[str, str], log: IO[bytes] | None
) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", *module, "--host", "127.0.0.1", "--port", str(port)]
    with closing(Client(f"http://127.0.0.1:{port}")) as client:
        process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=log)
        try:
            while client.health() is None:  # no deadline: the model may be downloading
                if process.poll() is not None:
                    raise CloverError(
                        f"{name} stopped before it was ready (status {process.returncode}); see above."
                    )
                time.sleep(0.2)
            yield client
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.kill()
        process.wait()
