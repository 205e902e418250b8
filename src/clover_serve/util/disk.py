"""Sizes, free space and checksums."""

import hashlib
import os
import re
import shutil
from pathlib import Path

LICENCE_FILE = re.compile(r"(LICEN[CS]E|NOTICE|ATTRIBUTIONS)(\.md|\.txt)?")
SAMPLES, SAMPLE_BYTES = 256, 16_384
"""A larger file is known by this many evenly spaced parts, as reading 20 GB twice would double the start."""


def amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def free_space(path: Path) -> tuple[Path, int]:
    """The nearest folder that exists above an absolute path, and the bytes free there."""
    folder = next(folder for folder in path.parents if os.access(folder, os.F_OK))
    return folder, shutil.disk_usage(folder).free


def sha256(path: Path) -> str:
    with path.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


def file_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def folder_size(folder: Path) -> int:
    return sum(file_size(path) or 0 for path in folder.rglob("*") if not path.is_dir())


def as_path(typed: str) -> Path:
    """Absolute, with links kept: a link's name is the one that the user chose."""
    return Path(os.path.abspath(os.path.expanduser(typed)))  # noqa: PTH100, PTH111


def same_disk(first: Path, second: Path) -> bool:
    return len({free_space(path.absolute())[0].stat().st_dev for path in (first, second)}) == 1


def fingerprint(source: Path) -> str:
    """A short hash of a folder's config and weights, or of a single file."""
    paths = (
        [source / "config.json", *sorted(source.glob("[!.]*.safetensors"))] if source.is_dir() else [source]
    )
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
