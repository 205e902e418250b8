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
from typing import BinaryIO, NamedTuple, TypeVar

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
    """Held to look for a server and start one, or to stop one, so that no two commands do so at once."""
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
            env=env,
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


class Invocation(NamedTuple):
    """How a server was started."""

    flags: list[str]
    env: dict[str, str]
    folder: Path


def invocation_of(record: ServerRecord) -> Invocation:
    """Read from the server's process, so that its key is never written to a file."""
    with suppress(psutil.Error, ValueError):
        # Without its variables, the server might come back without its key.
        if (process := _process_of(record)) and (env := process.environ()):
            words = process.cmdline()
            first = words.index("--daemon")
            start = words.index("serve") + 1 if "serve" in words[:first] else _after_program(words)
            folder = Path(process.cwd())
            flags = words[start:first] + words[first + 1 :]
            # The new server runs this command's code, wherever the old one found its own.
            env = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
            env |= {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
            return Invocation(flags, env, folder if folder.is_dir() else Path.home())
    raise CloverError(
        f"Cannot tell how the server at {record.url} was started; use `clover-serve stop`, and then `start`."
    )


def _after_program(words: list[str]) -> int:
    """Where the flags begin in a command that leaves out the verb, as a job of the user's own may."""
    return [Path(word).name.replace("_", "-") for word in words].index("clover-serve") + 1


def lasting_server(port: int) -> ServerRecord | None:
    """The server on this port. One that is stopping is waited for, and does not count."""
    for record in running_servers(port):
        deadline = time.monotonic() + STOP_SECONDS
        while record.health().get("status", "stopping") == "stopping":
            if _ends(record, POLL_SECONDS):
                return None
            if time.monotonic() > deadline:
                raise CloverError(
                    f"The server at {record.url} does not answer; end it with `clover-serve stop`."
                )
        return record
    return None


def stop_server(record: ServerRecord) -> None:
    """Returns once its process has ended."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        if process := _process_of(record):
            process.terminate()
            if not _ends(record, STOP_SECONDS):
                process.kill()
    if not _ends(record, EXIT_SECONDS):
        raise CloverError(
            f"The server at {record.url} cannot be stopped from here: it may be another user's, or in a container."
        )


def _process_of(record: ServerRecord) -> psutil.Process | None:
    """None for a server in a container that shares this folder, whose id means another process here."""
    process = psutil.Process(record.pid)  # from here on, psutil notices if the id is used again
    return process if any(_same_file(file.path, record.path) for file in process.open_files()) else None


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
