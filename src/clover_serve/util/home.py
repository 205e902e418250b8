"""Where clover-serve keeps its own files."""

import os
import sys
from pathlib import Path


def clover_home() -> Path:
    """`CLOVER_HOME`, or a folder in the platform's cache. It may not exist yet."""
    if chosen := os.environ.get("CLOVER_HOME"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":
        cache = Path.home() / "Library" / "Caches"
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "clover-serve"


def data_home() -> Path:
    """For what cannot be downloaded again. On a Mac, cleaners empty the cache folder and backups skip it."""
    if sys.platform == "darwin" and not os.environ.get("CLOVER_HOME"):
        return Path.home() / "Library" / "Application Support" / "clover-serve"
    return clover_home()


def settings_file() -> Path:
    """It may not exist."""
    folder = clover_home() if os.environ.get("CLOVER_HOME") else xdg_config() / "clover-serve"
    return folder / "config.toml"


def xdg_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
