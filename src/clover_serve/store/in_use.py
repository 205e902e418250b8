"""Keeps `rm` from deleting a model that a process serves.

The server holds a shared lock on each of the model's folders, and `rm` needs an exclusive one. The lock is on the
folder itself, so it needs no file, holds whatever name led there, and ends with its process.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from clover_serve.util.errors import CloverError


class InUse:
    """A claim on some folders. It lasts until `release` is called, or until nothing refers to it."""

    def __init__(self, *folders: Path | None) -> None:
        with ExitStack() as locks:
            for folder in filter(None, folders):
                _lock(locks, folder, fcntl.LOCK_SH)
            self.release = weakref.finalize(self, locks.pop_all().close)


class InUseError(CloverError):
    """A folder that was to be removed is being served."""


@contextmanager
def unused(name: str, *folders: Path) -> Iterator[None]:
    """Refuses if any of the folders is claimed, and otherwise holds new claims back."""
    with ExitStack() as locks:
        if not all(_lock(locks, folder, fcntl.LOCK_EX | fcntl.LOCK_NB) for folder in folders):
            raise InUseError(
                f"{name} is being served, so it was not removed. Stop its server first; "
                "`clover-serve status` shows the servers."
            )
        yield


def _lock(locks: ExitStack, folder: Path, how: int) -> bool:
    """False if another holds it."""
    with suppress(OSError):  # it is missing, or its file system has no locks
        locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, how)
        except BlockingIOError:
            return False
    return True
