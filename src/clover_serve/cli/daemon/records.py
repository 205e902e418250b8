"""The records by which servers on this machine are found.

Every server keeps a file in CLOVER_HOME/servers, and holds a lock on it until its process ends, however it ends.
A record that is not locked is stale: it is deleted, and its process id is never used.
"""

import fcntl
import json
import os
import re
import time
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, BinaryIO, Literal
from urllib.parse import urlsplit

from clover_serve import __version__
from clover_serve.cli.daemon.logfile import log_files, make_private, open_private
from clover_serve.util.errors import CloverError
from clover_serve.util.home import clover_home

FORMAT = 1
_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class ServerRecord:
    """A running server. A `shared` one was started by `chat` or `launch`, and ends with its last user."""

    pid: int
    url: str  # without /v1
    kind: Literal["foreground", "background", "shared"]
    settings: dict[str, str]  # its flags' values, only to be compared

    @property
    def port(self) -> int | None:
        return urlsplit(self.url).port

    @property
    def path(self) -> Path:
        return records_folder() / f"{self.pid}.json"

    @property
    def users_path(self) -> Path:
        """Each user of a shared server holds a shared lock on this."""
        return self.path.with_suffix(".users")

    def publish(self) -> None:
        """Write this process's record, and lock it for life. Raises OSError."""
        partial = self.path.with_suffix(".partial")
        with lock(partial, fcntl.LOCK_EX) as file:
            file.truncate(0)
            file.write(json.dumps({"format": FORMAT, **asdict(self)}).encode())
            os.dup(file.fileno())  # never closed, so the lock lasts
        partial.replace(self.path)

    def health(self) -> dict[str, Any]:
        """What /health says, or nothing if it does not answer."""
        return self._get("/health", {})

    def stats(self) -> dict[str, Any]:
        """What /stats says, or nothing. It takes the key's digest, which only this private record holds."""
        stats = self._get("/stats", {"x-api-key": self.settings.get("api_key", "")})
        return {} if "error" in stats else stats

    def upgrade_advice(self, health: dict[str, Any]) -> str | None:
        """What to tell the user, if this command's code is newer than the server's."""
        if "version" not in health or (running := _numbers(health["version"])) > _numbers(__version__):
            return None
        how = "run `clover-serve restart`" if self.kind == "background" else "start the server again"
        if running < _numbers(__version__):
            return f"It runs version {health['version']}, and the newer {__version__} is installed; {how}."
        with suppress(OSError):  # an install from git may keep the version's number
            installed = max(path.stat().st_mtime for path in _PACKAGE.rglob("*.py"))
            if self.path.stat().st_mtime < installed <= time.time():
                return f"A newer version has been installed since it started; {how}."
        return None

    def _get(self, path: str, headers: dict[str, str]) -> dict[str, Any]:
        with (
            suppress(OSError, HTTPException, ValueError),
            closing(HTTPConnection(urlsplit(self.url).netloc, timeout=10)) as connection,
        ):
            connection.request("GET", path, headers=headers)
            return dict(json.load(connection.getresponse()))
        return {}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def records_folder() -> Path:
    return clover_home() / "servers"


def running_servers(port: int | None = None) -> list[ServerRecord]:
    """All of them, or those on one port."""
    make_private(records_folder(), *log_files())  # earlier versions let other users read them
    records = filter(None, map(_read, sorted(records_folder().glob("*.json"))))
    return [record for record in records if port in (None, record.port)]


def lock(path: Path, mode: int) -> BinaryIO:
    """A private file, open and locked until it is closed. Raises OSError."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    file = open(path, "ab", opener=open_private)  # noqa: SIM115
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def is_locked(path: Path, against: int) -> bool:
    """Whether a lock of this mode would have to wait."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, against | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read(path: Path) -> ServerRecord | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        if not is_locked(path, fcntl.LOCK_SH):
            path.with_suffix(".users").unlink(missing_ok=True)
            path.unlink()
            return None
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise CloverError(f"A newer clover-serve is running, and wrote {path}. Use that version.")
        return ServerRecord(int(path.stem), values["url"], values["kind"], values["settings"])
    return None
