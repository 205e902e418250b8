"""The embedding model, which runs beside the chat model in a process of its own."""

import importlib.util
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from clover_serve.util.errors import CloverError, RequestError, UnavailableError

WORKER = (sys.executable, "-P", str(Path(__file__).with_name("embedding_worker.py")))


class Embeddings(NamedTuple):
    """Vectors of unit length, and how many tokens were read to make them."""

    vectors: list[str]  # each as little-endian float32, in base64
    tokens: int


class Embedder:
    """A sentence-transformers model. Any thread may call it, and calls take turns."""

    def __init__(self, name: str) -> None:
        if importlib.util.find_spec("sentence_transformers") is None:
            raise CloverError(
                "--embedding-model needs an extra: install clover-serve again, as '.[embeddings]'."
            )
        self.name = name
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None
        self._dimensions = 0

    def start(self) -> None:
        """Download the model if need be, and load it. Raises CloverError."""
        with self._lock:
            self._running()

    def close(self) -> None:
        if worker := self._worker:
            worker.kill()
            worker.wait()

    def embed(self, texts: Sequence[str], *, truncate: bool, dimensions: int | None = None) -> Embeddings:
        with self._lock:
            worker = self._running()
            if dimensions and dimensions > self._dimensions:
                raise RequestError(f"dimensions must be at most {self._dimensions}.", param="dimensions")
            well_formed = [text.encode(errors="replace").decode() for text in texts]
            assert worker.stdin
            with suppress(OSError):  # it has ended, which the read will show
                question = {"texts": well_formed, "truncate": truncate, "dimensions": dimensions}
                print(json.dumps(question), file=worker.stdin, flush=True)
            answer = _answer_of(worker)
        if overlong := answer.get("overlong"):
            fault = "input[{}] is too long: {} tokens > {} maximum".format(*overlong)
            raise RequestError(fault, param="input", code="context_length_exceeded")
        return Embeddings(**answer)

    def _running(self) -> "subprocess.Popen[str]":
        """The worker, started again if it has ended."""
        if self._worker is None or self._worker.poll() is not None:
            # In a session of its own, so that Ctrl-C reaches only the server.
            self._worker = subprocess.Popen(
                [*WORKER, self.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            if error := (ready := _answer_of(self._worker)).get("error"):
                self._worker.wait()
                raise CloverError(f"The embedding model {self.name} could not be loaded: {error}")
            self._dimensions = ready["dimensions"]
        return self._worker


def _answer_of(worker: "subprocess.Popen[str]") -> Any:
    assert worker.stdout
    if not (line := worker.stdout.readline()):
        worker.wait()
        raise UnavailableError("The embedding model stopped; try again.")
    return json.loads(line)
