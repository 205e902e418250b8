"""Sizes, free space and checksums."""

import hashlib
import os
import shutil
from pathlib import Path


def amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def free_space(path: Path) -> tuple[Path, int]:
    """The nearest folder that exists above an absolute path, and the bytes free there."""
    folder = next(folder for folder in path.parents if os.access(folder, os.F_OK))
    return folder, shutil.disk_usage(folder).free


def sha256(path: Path) -> str:
    with path.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()
