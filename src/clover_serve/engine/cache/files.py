"""The disk cache's two kinds of store: a nameless file that dies with the process, and a folder that outlasts it."""

import fcntl
import hashlib
import logging
import os
import plistlib
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write

log = logging.getLogger(__name__)

MAGIC = b"clover-cache\x00\x00\x00\x01"
"""The last byte is the format's version. Then come the SHA-256 of the name and the payload, and the payload."""

HEADER_BYTES = len(MAGIC) + 32
GIB = 2**30
SUFFIXES = (".point", ".rows", ".partial")
ABANDONED_SECONDS = 600
EXPIRY_SECONDS = 14 * 24 * 3600
CACHEDIR_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# clover-serve's disk cache. Backups may skip it.\n"
)

Pieces = Sequence[bytes | memoryview]


class Store(ABC):
    """Checksummed records under a size cap. The least recently used go first, and any fault costs only a miss."""

    persistent: bool

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warned = False

    def read(self, name: str) -> bytes | None:
        with suppress(OSError, KeyError):
            header, payload = self._get(name)
            if header == header_for(name, [payload]):
                return payload
            log.warning("Removed a damaged entry from the disk cache.")
            self._remove(name)
        return None

    def write(self, name: str, payload: Pieces) -> bool:
        """No fsync: after a power cut, the checksum finds what did not reach the disk."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (size := HEADER_BYTES + sum(map(len, payload))) > (cap := self.cap()):
                return False
            self._put(name, [header_for(name, payload), *payload], size, cap)
        except OSError as error:
            if not self._warned:
                log.warning("Could not write to the disk cache in %s (%s).", self.folder, error.strerror)
            self._warned = True
            return False
        self._warned = False
        return True

    def free_bytes(self) -> int:
        return shutil.disk_usage(
            next(each for each in (self.folder, *self.folder.parents) if each.exists())
        ).free

    @abstractmethod
    def cap(self) -> int:
        """The most that it may hold now."""

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def touch(self, names: Iterable[str]) -> None:
        """Mark as used, in this order."""

    @abstractmethod
    def _get(self, name: str) -> tuple[bytes, bytes]: ...

    @abstractmethod
    def _put(self, name: str, record: Pieces, size: int, cap: int) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...


class Span(NamedTuple):
    """A record's place in the spill file."""

    start: int
    end: int


class SpillFile(Store):
    """Records in one file that has no name, so that the system frees it however the process ends."""

    persistent = False

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._file: IO[bytes] | None = None
        self._extents: dict[str, Span] = {}  # the least recently used first
        self._lock = threading.Lock()  # for those. The engine's thread reads while the writer's writes

    def cap(self) -> int:
        """A quarter of the free space beyond 10 GiB, up to 32 GiB. A nearly full disk gives a fiftieth."""
        free = self.free_bytes() + (os.fstat(self._file.fileno()).st_size if self._file else 0)
        return min(max((free - 10 * GIB) // 4, free // 50), 32 * GIB)

    def names(self) -> set[str]:
        with self._lock:
            return set(self._extents)

    def touch(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in filter(self._extents.__contains__, names):
                self._extents[name] = self._extents.pop(name)

    def _get(self, name: str) -> tuple[bytes, bytes]:
        with self._lock:
            start, end = self._extents[name]
            assert self._file is not None
            descriptor, payload = self._file.fileno(), start + HEADER_BYTES
            return os.pread(descriptor, HEADER_BYTES, start), os.pread(descriptor, end - payload, payload)

    def _put(self, name: str, record: Pieces, size: int, cap: int) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if sys.platform == "darwin":  # the point is to free memory, not to move it to the file cache
                fcntl.fcntl(self._file, fcntl.F_NOCACHE, 1)
        with self._lock:
            self._extents = {
                key: each for key, each in self._extents.items() if each.end <= cap and key != name
            }
            while (start := first_gap(self._extents.values(), size)) + size > cap:
                del self._extents[next(iter(self._extents))]
            length = max((each.end for each in self._extents.values()), default=0)
        self._file.truncate(length)
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.seek(start)
            file.writelines(record)
        with self._lock:
            self._extents[name] = Span(start, start + size)

    def _remove(self, name: str) -> None:
        with self._lock:
            del self._extents[name]


def first_gap(extents: Iterable[Span], size: int) -> int:
    start = 0
    for extent in sorted(extents):
        if extent.start - start >= size:
            break
        start = extent.end
    return start


class CacheFolder(Store):
    """A file for each record. Several servers may share the folder."""

    persistent = True

    def __init__(self, folder: Path, most: int) -> None:
        super().__init__(folder)
        self.most = most
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            raise CloverError(
                f"The disk cache cannot use {folder} ({error.strerror}). Set CLOVER_HOME to a writable folder."
            ) from error
        with suppress(OSError):
            self._trim(most)

    def cap(self) -> int:
        """It leaves the disk its last 2 GiB, or half of what is free if that is less."""
        room = self.free_bytes() + sum(status.st_size for status in self._files().values())
        return min(self.most, max(room - 2 * GIB, room // 2))

    def names(self) -> set[str]:
        try:
            return {path.name for path in self.folder.iterdir() if path.suffix in SUFFIXES}
        except OSError:
            return set()

    def touch(self, names: Iterable[str]) -> None:
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.folder / name, ns=(now, now + index * 1000))

    def _get(self, name: str) -> tuple[bytes, bytes]:
        with (self.folder / name).open("rb", buffering=0) as file:
            return file.read(HEADER_BYTES), file.readall()

    def _put(self, name: str, record: Pieces, size: int, cap: int) -> None:
        self._trim(cap - size)
        with atomic_write(self.folder / name, mode=0o600) as file:
            file.writelines(record)

    def _remove(self, name: str) -> None:
        (self.folder / name).unlink()

    def _files(self) -> dict[str, os.stat_result]:
        files = {}
        for name in self.names():
            with suppress(OSError):
                files[name] = (self.folder / name).stat()
        return files

    def _trim(self, limit: int) -> None:
        """Files from before the folder was tagged expire as if they had been used then."""
        tagged, files = self._tag(), self._files()
        total = sum(status.st_size for status in files.values())
        for name, status in sorted(files.items(), key=lambda file: file[1].st_mtime_ns):
            abandoned = name.endswith(".partial") and status.st_mtime < time.time() - ABANDONED_SECONDS
            if total > limit or abandoned or max(status.st_mtime, tagged) < time.time() - EXPIRY_SECONDS:
                total -= status.st_size
                with suppress(OSError):
                    self._remove(name)

    def _tag(self) -> float:
        """Keep the folder out of backups, and return since when it has been. Time Machine reads an attribute."""
        if not (tag := self.folder / "CACHEDIR.TAG").exists():
            with atomic_write(tag, mode=0o600) as file:
                file.write(CACHEDIR_TAG.encode())
            if sys.platform == "darwin":
                key = "com.apple.metadata:com_apple_backup_excludeItem"
                value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY).hex()
                subprocess.run(["/usr/bin/xattr", "-wx", key, value, self.folder], close_fds=False)
        return tag.stat().st_mtime


def header_for(name: str, payload: Pieces) -> bytes:
    digest = hashlib.sha256(name.encode())
    for piece in payload:
        digest.update(piece)
    return MAGIC + digest.digest()
