"""A folder of checksummed files under a size cap. Any fault in it costs only a miss."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write

log = logging.getLogger(__name__)

MAGIC = b"clover-cache\x00\x00\x00\x01"
"""The last byte is the format's version. Then come the SHA-256 of the name and the payload, and the payload."""

HEADER_BYTES = len(MAGIC) + 32
SUFFIXES = (".point", ".rows", ".partial")
ABANDONED_SECONDS = 600


class FileCache:
    """An LRU cache of files, written one at a time on a thread of its own. Several servers may share the folder."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.folder, self.cap = folder, cap
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            raise CloverError(
                f"The disk cache cannot use {folder} ({error.strerror}). Set CLOVER_HOME to a writable folder."
            ) from error
        self._writer = ThreadPoolExecutor(1, "disk-cache")
        self._writing: Future[None] = self._writer.submit(self._trim, cap)
        self._warned = False

    @property
    def busy(self) -> bool:
        return not self._writing.done()

    def wait(self) -> None:
        self._writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def names(self) -> set[str]:
        try:
            return {path.name for path in self.folder.iterdir()}
        except OSError:
            return set()

    def read(self, name: str) -> bytes | None:
        path = self.folder / name
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                header, payload = file.read(HEADER_BYTES), file.readall()
            if header == header_for(name, payload):
                return payload
            log.warning("Removed a damaged entry from the disk cache.")
            path.unlink()
        return None

    def write(self, name: str, payload: memoryview) -> None:
        self._writing = self._writer.submit(self._write, name, payload)

    def touch(self, names: Iterable[str]) -> None:
        """Mark as used, in this order. The least recently used go first."""
        names = list(names)
        self._writing = self._writer.submit(self._touch, names)

    def _touch(self, names: list[str]) -> None:
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.folder / name, ns=(now, now + index * 1000))

    def _write(self, name: str, payload: memoryview) -> None:
        """No fsync: after a power cut, the checksum finds what did not reach the disk."""
        if (size := HEADER_BYTES + len(payload)) > self.cap:
            return
        self._trim(self.cap - size)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self.folder / name, mode=0o600) as file:
                file.writelines([header_for(name, payload), payload])
            self._warned = False
        except OSError as error:
            if not self._warned:
                log.warning("Could not write to the disk cache in %s (%s).", self.folder, error.strerror)
            self._warned = True

    def _trim(self, limit: int) -> None:
        files = []
        for path in (self.folder / name for name in self.names() if name.endswith(SUFFIXES)):
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ".partial" and status.st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()
                else:
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= limit:
                return
            with suppress(OSError):
                path.unlink()
            total -= size


def header_for(name: str, payload: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(payload)
    return MAGIC + digest.digest()
