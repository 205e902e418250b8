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
