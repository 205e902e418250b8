"""Reads parts of a folder's safetensors files, many at once, for as long as the model is served."""

import fcntl
import json
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clover_serve.util.errors import CloverError
from clover_serve.weights.files import checked_header
from .cache import Bytes

THREADS = 16
"""An SSD reaches its speed only with many reads in flight. The threads wait, so the cores do not matter."""


class OpenFile:
    """A safetensors file held open for positioned reads, which notices if it is changed or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._fault(f"cannot be opened ({error.strerror})") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = version(os.fstat(self._descriptor))
        with suppress(OSError):  # only advice
            if sys.platform == "darwin":
                # Memory is short here, and a prompt would sweep the whole pack through what others have of it.
                fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)
            else:
                # Linux caches files in memory that nobody wants. But an expert's neighbour is of no use.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def tensors(self) -> Iterator[tuple[str, "Extent"]]:
        header = checked_header(self.path)
        self.check()
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                start, end = (8 + len(header) + offset for offset in entry["data_offsets"])
                yield name, Extent(self, start, end - start, entry["dtype"], tuple(entry["shape"]))

    def read(self, start: int, into: Bytes) -> None:
        try:
            while into.size:
                if not (count := os.preadv(self._descriptor, [into.data], start)):
                    raise self._fault("was cut short")
                start, into = start + count, into[count:]
        except OSError as error:
            raise self._fault(f"cannot be read ({error.strerror})") from None

    def check(self) -> None:
        """What has been read so far is the model that was loaded, or this raises."""
        try:
            if version(self.path.stat()) != self._version:
                raise self._fault("has changed")
        except OSError as error:
            raise self._fault(f"cannot be found ({error.strerror})") from None

    def _fault(self, cause: str) -> CloverError:
        return CloverError(
            f"{self.path} {cause}, and experts are read from it while serving. Restore it, and restart the server."
        )


def version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Extent(NamedTuple):
    """A tensor in a file, or a part of one."""

    file: OpenFile
    start: int
    nbytes: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    def part(self, index: int, shape: tuple[int, ...], count: int) -> "Extent":
        size = self.nbytes // count
        return Extent(self.file, self.start + index * size, size, self.dtype, shape)


Read = tuple[Extent, Bytes]


class ReaderPool:
    """A pool of threads that read extents. They touch no MLX array, only memory."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "read")

    def read(self, reads: Sequence[Read]) -> None:
        """Even if it raises, no read is still going on."""
        largest_first = sorted(reads, key=lambda read: -read[0].nbytes)
        shares = [largest_first[thread::THREADS] for thread in range(min(THREADS, len(reads)))]
        for share in wait([self._pool.submit(read_in_turn, share) for share in shares]).done:
            share.result()
        for file in {extent.file for extent, _ in reads}:
            file.check()


def read_in_turn(reads: Sequence[Read]) -> None:
    for extent, into in reads:
        extent.file.read(extent.start, into)
