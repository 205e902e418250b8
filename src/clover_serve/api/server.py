"""Runs uvicorn on its own thread, which leaves the main thread to load the model and take signals."""

import asyncio
import logging
import resource
import socket
import threading
from contextlib import suppress
from typing import Self

import uvicorn
from fastapi import FastAPI

from clover_serve.api.address import base_url
from clover_serve.api.deadlines import TimedProtocol
from clover_serve.util.errors import CloverError

_GRACE_SECONDS = 2
_OPEN_FILES = 10240
"""Each connection takes one. macOS starts a process with 256, fewer than may run and wait, and allows this many."""


class HttpServer:
    """A uvicorn server that runs for as long as its `with` block."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=TimedProtocol,
            ws="none",  # the guards see only HTTP
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self.url = base_url(listener).removesuffix("/v1")
        self._server = uvicorn.Server(config)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), name="http", daemon=True)

    def __enter__(self) -> Self:
        _allow_open_files(_OPEN_FILES)
        logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()

    def wait(self) -> None:
        """Block until a signal interrupts the caller."""
        # A signal may be delivered to another thread, and Python handles it only when this one wakes.
        while not self._stopped.wait(0.5):
            pass
        raise CloverError("The HTTP server stopped unexpectedly; see the log above, and start it again.")

    def _run(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            self._stopped.set()


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Stopping cuts off clients that have stalled. uvicorn says so in a line, so their tracebacks add nothing."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
