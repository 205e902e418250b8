"""Atomic writes, file locks, and the decoding of text files."""

import json
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from .errors import CloverError

log = logging.getLogger(__name__)


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole. Only a kill leaves its `.partial` behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, busy: str, wait: bool = False) -> Iterator[None]:
    """A lock that ends with its process. If another holds it, `busy` is raised, or logged before the wait."""
    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise CloverError(busy) from None
        log.warning("%s", busy)
        held = lock.acquire()
    with held:
        yield


def as_text(data: bytes, errors: str = "strict") -> str:
    """A text file's contents, in UTF-8, UTF-16 or UTF-32."""
    return data.decode(json.detect_encoding(data), errors)
