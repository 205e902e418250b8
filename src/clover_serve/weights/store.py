"""From what the user typed after `--model` and `--drafter` to folders on disk.

A finished download leaves a receipt under `CLOVER_HOME` that lists its files and their sizes. While the files
match it, a start needs no network; without it, a snapshot is never taken for whole.
"""

import json
import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from clover_serve import machine
from clover_serve.errors import CloverError
from clover_serve.home import clover_home
from clover_serve.weights import hub

log = logging.getLogger(__name__)

# name: (model, its drafter)
NAMED_MODELS = {
    "clover": (
        "kapitsaprime/Clover-35B-A3B-Preview-MLX-4bit@5eb76824edaad168c420621feb9c6cb6648e47bf",
        "incoai/Qwen3.6-35B-A3B-DFlash2@51ef7b6923ad6c14cb1bb41c37a9041446496ab6",
    ),
}
REPOSITORY = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\S+))?")
WORKING_MEMORY = 10**9  # the least that a server needs beside its weights


@dataclass(frozen=True)
class Resolved:
    """A model and its drafter, on disk. `name` is what the API calls the model."""

    name: str
    model: Path
    drafter: Path | None


@dataclass(frozen=True)
class _Download:
    source: str
    snapshot: hub.Snapshot


def resolve(model: str, drafter: str | None) -> Resolved:
    """Find or download a model and its drafter.

    `model` is a name from NAMED_MODELS, a folder, or `OWNER/REPO[@REVISION]`. `drafter` is a folder, a
    repository, "none", or None for the name's own. Whatever can be refused is refused before any download.
    """
    source, default_drafter = NAMED_MODELS.get(model, (model, None))
    target = _locate(source, "model")
    chosen = None if drafter in (None, "none") else _locate(str(drafter), "drafter")
    if isinstance(target, _Download):
        _check_memory(target.snapshot)
    _check_disk(target, chosen)

    model_folder = _obtain(target)
    drafter_folder = _obtain(chosen) if chosen else None
    if drafter is None and default_drafter:
        try:
            drafter_folder = _obtain(_locate(default_drafter, "drafter"))
        except CloverError as error:
            log.warning("Going on without the drafter, so replies will be slower. %s", error)
    is_folder = model not in NAMED_MODELS and model_folder == _as_path(model)
    return Resolved(model_folder.name if is_folder else model, model_folder, drafter_folder)


def _locate(source: str, role: str) -> Path | _Download:
    """The folder, if it is here and whole; otherwise what there is to fetch."""
    if source.lower().endswith(".gguf"):
        raise CloverError(f"{source}: GGUF files are not supported yet. Give an MLX pack as the {role}.")
    path = _as_path(source)
    if source and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if not os.path.isfile(path / "config.json"):  # noqa: PTH113
            raise CloverError(f"{source} is not a folder with a config.json. Give the {role}'s own folder.")
        return path
    if not (match := REPOSITORY.fullmatch(source)):
        names = ", ".join(f"`{name}`" for name in (NAMED_MODELS if role == "model" else ["none"]))
        raise CloverError(
            f"There is no {role} or folder called '{source}'. "
            f"Give {names}, a folder, or a Hugging Face repository as OWNER/NAME."
        )
    return _downloaded(source) or _Download(source, hub.look_up(match["repo"], match["revision"] or "main"))


def _as_path(source: str) -> Path:
    """Absolute, with links kept: a link's name is the one that the user chose."""
    return Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111


def _obtain(located: Path | _Download) -> Path:
    if isinstance(located, Path):
        return located
    _check_disk(located)
    hub.download(located.snapshot)
    _write_receipt(located)
    return located.snapshot.folder


def _check_memory(snapshot: hub.Snapshot) -> None:
    needed, total = snapshot.size + WORKING_MEMORY, machine.total_memory()
    if needed > total:
        raise CloverError(
            f"{snapshot.repo} needs at least {_amount(needed)} of memory and this machine has "
            f"{_amount(total)}, so it was not downloaded. Choose a smaller pack."
        )


def _check_disk(*located: Path | _Download | None) -> None:
    snapshots = [item.snapshot for item in located if isinstance(item, _Download)]
    if not (needed := sum(snapshot.bytes_missing for snapshot in snapshots)):
        return
    disk = next(folder for folder in snapshots[0].folder.parents if os.access(folder, os.F_OK))
    if (free := shutil.disk_usage(disk).free) < needed:
        raise CloverError(
            f"Downloading {snapshots[0].repo} needs {_amount(needed)} of disk space and {disk} has "
            f"{_amount(free)} free. Free some, or set HF_HUB_CACHE to a folder on a larger disk."
        )


def _amount(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _receipt(source: str) -> Path:
    return clover_home() / "downloads" / f"{quote(source, safe='@')}.json"


def _write_receipt(download: _Download) -> None:
    path, snapshot = _receipt(download.source), download.snapshot
    sizes = {file.link.name: file.size for file in snapshot.files}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"folder": os.fspath(snapshot.folder), "sizes": sizes}))
    except OSError as error:
        log.warning("The next start will need the network (%s). Set CLOVER_HOME to a writable folder.", error)


def _downloaded(source: str) -> Path | None:
    try:
        receipt = json.loads(_receipt(source).read_text())
        folder = Path(receipt["folder"])
        whole = all((folder / name).stat().st_size == size for name, size in receipt["sizes"].items())
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return folder if whole else None
