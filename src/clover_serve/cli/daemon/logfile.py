"""The log of the servers in the background: one file with times, and the one before it."""

import logging
import os
import sys
import threading
from contextlib import suppress
from io import TextIOWrapper
from logging.handlers import WatchedFileHandler
from pathlib import Path

from clover_serve.util.home import clover_home

MAX_BYTES = 2**20


def log_files() -> tuple[Path, Path]:
    """The older one, and the one being written."""
    return clover_home() / "server.log.1", clover_home() / "server.log"


def open_private(path: str, flags: int) -> int:
    """An opener for `open`, whose new files only this user can read."""
    return os.open(path, flags, 0o600)


def make_private(*paths: Path) -> None:
    """Take away other users' rights to those of these files and folders that exist."""
    for path in paths:
        with suppress(OSError):
            if (mode := path.stat().st_mode) & 0o077:
                path.chmod(mode & 0o700)


class LogFile(WatchedFileHandler):
    """A rotating log that several processes can share: whichever finds it full moves it, and the others follow."""

    def __init__(self) -> None:
        """Raises OSError."""
        self._older, self._path = log_files()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        make_private(*log_files())
        super().__init__(self._path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._detached = False

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding=self.encoding, errors=self.errors, opener=open_private)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk, or a deleted folder, must not fail a request
            if self._path.exists() and self._path.stat().st_size >= MAX_BYTES:
                make_private(self._path.replace(self._older))
            super().emit(record)
            if self._detached and self.stream:
                os.dup2(self.stream.fileno(), 2)  # for what native code says as it crashes

    def detach(self) -> None:
        """Let go of the terminal that has shown the start. Progress bars now go nowhere, and all else comes here."""
        assert self.stream
        log = logging.getLogger("clover_serve")
        log.handlers.clear()
        logging.captureWarnings(True)
        threading.excepthook = lambda fault: log.error("A thread failed.", exc_info=fault.exc_value)
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
        os.dup2(self.stream.fileno(), 2)
        self._detached = True
