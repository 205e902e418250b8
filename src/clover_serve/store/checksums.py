"""The checksums that a model's publisher lists, in conversion.json and SHA256SUMS."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from clover_serve.util.disk import sha256
from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text
from clover_serve.util.json_fields import JsonFields, parse_json, read_small
from .names import is_weights

log = logging.getLogger(__name__)

SHA256 = re.compile(r"[0-9a-f]{64}")
SUMS_LINE = re.compile(r"^([0-9a-fA-F]{64}) [ *]?(?:\./)?([^\r\n]+)", re.MULTILINE)


def listed(folder: Path) -> dict[str, str]:
    """SHA-256 by file name. Other tools also write a conversion.json, so one of another form lists nothing."""
    sums = {}
    if (folder / "SHA256SUMS").is_file():
        text = as_text(read_small(folder / "SHA256SUMS"), errors="replace")
        sums = {name: digest.lower() for digest, name in SUMS_LINE.findall(text)}
    with suppress(CloverError):
        files = JsonFields.read(folder / "conversion.json").get("files")
        for name, entry in files.items() if isinstance(files, dict) else ():
            if isinstance(entry, dict) and SHA256.fullmatch(str(entry.get("sha256"))):
                sums[name] = entry["sha256"]
    return sums


def check_listing(repo: str, folder: Path, hashes: Mapping[str, str]) -> None:
    """Large files are checked against the Hub's hashes as they arrive, so the list need only agree with those."""
    for name, digest in listed(folder).items():
        if is_weights(name) and SHA256.fullmatch(hashes.get(name, "")) and digest != hashes[name]:
            raise CloverError(
                f"{repo} lists a checksum for {name} that is not the file's, so it was not downloaded. "
                "Choose another revision, or tell its publisher."
            )


def damaged(folder: Path, names: Iterable[str], hashes: Mapping[str, str]) -> list[str]:
    """Those of the files that are not what the publisher uploaded. `hashes` are the Hub's, if it is the source."""
    wrong, sums = [], listed(folder)
    for name in names:
        hub_hash, path = hashes.get(name, ""), folder / name
        expected = hub_hash if SHA256.fullmatch(hub_hash) else sums.get(name)
        try:
            if expected is None or sha256(path) == expected:
                continue
        except OSError as error:
            raise CloverError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
        if not is_weights(name) and hub_hash == _git_hash(path):
            log.warning("The publisher changed %s after listing its checksum. It is as the Hub has it.", name)
        else:
            wrong.append(name)
    return wrong


def is_readable(path: Path) -> bool:
    """Whether it is a small file that is still text, and JSON if so named. A change in such a file is an edit."""
    if not is_weights(path.name):
        with suppress(CloverError, ValueError):
            data = read_small(path)
            if path.suffix == ".json":
                parse_json(data)
            return bool(as_text(data))
    return False


def is_as_published(path: Path, hub_hash: str) -> bool:
    return hub_hash == (sha256(path) if SHA256.fullmatch(hub_hash) else _git_hash(path))


def _git_hash(path: Path) -> str:
    data = read_small(path)
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
