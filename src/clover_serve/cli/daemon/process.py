"""Starting, sharing and stopping a server in a process of its own."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import psutil

from clover_serve.cli.daemon.records import ServerRecord, is_locked, lock, records_folder, running_servers
from clover_serve.util.errors import CloverError

T = TypeVar("T")

POLL_SECONDS = 0.1
STOP_SECONDS = 60  # time to write out the disk cache
EXIT_SECONDS = 10  # for the system to take back the memory of a process that has been killed


class HomeError(CloverError):
    """CLOVER_HOME cannot be written."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"Cannot write {error.filename} ({error.strerror}); set CLOVER_HOME elsewhere.")


def daemon_command(flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-m", "clover_serve", "serve", "--daemon", *flags]


def start_lock() -> BinaryIO:
    """Held to look for a server and start one, or to end a shared one, so that no two commands do so at once."""
    try:
        return lock(records_folder() / "start.lock", fcntl.LOCK_EX)
    except OSError as error:
        raise HomeError(error) from error


class NewServer:
    """A server that has just been started. Until it is ready, it shows its progress and its errors on our stderr."""

    def __init__(self, flags: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Returns once it listens. The caller holds the start lock."""
        self._process = subprocess.Popen(
            daemon_command(flags),
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of this terminal's Ctrl-C and hang-up
        )
        pid = self._process.pid
        try:
            self.record = self._await(lambda: next((r for r in running_servers() if r.pid == pid), None))
        except KeyboardInterrupt:
            self.cancel()
            raise

    def wait_until_ready(self) -> None:
        self._await(lambda: self.record.health().get("status") == "ok")

    def cancel(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _await(self, condition: Callable[[], T | None]) -> T:
        while not (result := condition()):
            with suppress(subprocess.TimeoutExpired):
                if (status := self._process.wait(POLL_SECONDS)) > 0:
                    raise SystemExit(status)  # it has said why
                cause = f"killed by {signal.Signals(-status).name}" if status else "stopped"
                raise CloverError(f"The server was {cause} before it was ready.")
        return result


def stop_server(record: ServerRecord) -> None:
    """Returns once its process has ended."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        process = psutil.Process(record.pid)  # from here on, psutil notices if the id is used again
        # A server in a container may share this folder, and its id means another process here.
        if any(_same_file(file.path, record.path) for file in process.open_files()):
            process.terminate()
            if not _ends(record, STOP_SECONDS):
                process.kill()
    if not _ends(record, EXIT_SECONDS):
        raise CloverError(
            f"The server at {record.url} cannot be stopped from here: it may be another user's, or in a container."
        )


def _same_file(first: str, second: Path) -> bool:
    """Paths cannot be compared as text, since a Mac's disk ignores their case."""
    try:
        return second.samefile(first)
    except OSError:
        return False


def _ends(record: ServerRecord, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while record in running_servers():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


@contextmanager
def using(record: ServerRecord) -> Iterator[None]:
    """Keep a shared server running, and stop it afterwards unless others use it. Enter with the start lock held."""
    try:
        with lock(record.users_path, fcntl.LOCK_SH):
            yield
    finally:
        with start_lock():
            if record in running_servers() and not is_locked(record.users_path, fcntl.LOCK_EX):
                stop_server(record)


def stop_when_unused(record: ServerRecord) -> None:
    """For a shared server itself, since a user that is killed cannot stop it."""

    def watch() -> None:
        while True:
            time.sleep(1)
            with start_lock():
                if not is_locked(record.users_path, fcntl.LOCK_EX):
                    os.kill(os.getpid(), signal.SIGTERM)
                    threading.Event().wait()  # with the lock, so that nobody joins a server that is stopping

    threading.Thread(target=watch, name="users", daemon=True).start()
