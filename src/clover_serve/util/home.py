"""Where clover-serve keeps its own files."""

import errno
import logging
import os
import shutil
import sys
from functools import cache
from pathlib import Path

from .disk import folder_size
from .files import locked

log = logging.getLogger(__name__)


def clover_home() -> Path:
    """The folder for what can be made again: `CLOVER_HOME`, or one in the platform's cache. It may not exist yet."""
    return _home("Caches", "XDG_CACHE_HOME", ".cache")


def data_home() -> Path:
    """The folder for what cannot be made again. Cleaners empty a cache folder, and backups skip it."""
    return _home("Application Support", "XDG_DATA_HOME", ".local/share")


def _home(on_a_mac: str, variable: str, elsewhere: str) -> Path:
    if chosen := os.environ.get("CLOVER_HOME"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":
        return Path.home() / "Library" / on_a_mac / "clover-serve"
    return Path(os.environ.get(variable) or Path.home() / elsewhere) / "clover-serve"


def data_folder(name: str) -> Path:
    """A folder of `data_home`. What an earlier release kept under that name in the cache is moved there first."""
    return _migrated(clover_home().absolute() / name, data_home().absolute() / name)


def path_before_migration(path: Path) -> Path:
    """Where an earlier release kept a file of an import or a tuned drafter. The disk cache knows weights by that."""
    for name in ("imports",) if sys.platform == "darwin" else ("imports", "tuned"):
        if (
            path.is_relative_to(folder := (data_home() / name).resolve())
            and not (data_home() / name).is_symlink()
        ):
            return clover_home().resolve() / name / path.relative_to(folder)
    return path


@cache
def _migrated(old: Path, new: Path) -> Path:
    def is_due() -> bool:
        return old.is_dir() and old.resolve() != new.resolve()

    try:
        if is_due():
            with locked(
                old.with_name("migration.lock"), f"Waiting for another process to move {old}.", wait=True
            ):
                if is_due():
                    _move(old, new)
    except OSError as error:
        log.warning(
            "Cannot move %s to %s, where no cleaner would delete it: %s.", old, new, error.strerror or error
        )
        return new if new.exists() else old
    return new


def _move(old: Path, new: Path) -> None:
    """Leaves a link at `old`, as settings files and agents' sessions name paths below it."""
    new.parent.mkdir(parents=True, exist_ok=True)
    if not new.exists():
        if old.is_symlink():  # the user keeps it on another disk
            return new.symlink_to(old.resolve())
        _rename(old, new)
    else:
        for path in old.iterdir():
            _rename(path, new / (f"{path.name}-earlier" if (new / path.name).exists() else path.name))
        (old.unlink if old.is_symlink() else old.rmdir)()
    log.info("Moved %s to %s.", old, new)
    return old.symlink_to(new)


def _rename(old: Path, new: Path) -> None:
    """Works across disks too, where `new` appears only once the copy is whole."""
    try:
        old.rename(new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if not old.is_dir():
            shutil.move(old, new)
            return
        shutil.rmtree(copy := new.with_name(f"{new.name}.incomplete"), ignore_errors=True)
        if folder_size(old) > shutil.disk_usage(new.parent).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        shutil.copytree(old, copy, symlinks=True).rename(new)
        shutil.rmtree(old.rename(old.with_name(f"{old.name}.incomplete")))


def settings_file() -> Path:
    """It may not exist."""
    folder = clover_home() if os.environ.get("CLOVER_HOME") else xdg_config() / "clover-serve"
    return folder / "config.toml"


def xdg_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
