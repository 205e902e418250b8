"""Reads Ollama's store: its folders, and the manifests that name each model's blobs."""

import hashlib
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from clover_serve.util.disk import as_path, file_size
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

LAYER = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
OWN_REGISTRY = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
APP_SETTINGS = ("Library/Application Support/Ollama/db.sqlite", ".ollama/db.sqlite")


@dataclass(frozen=True)
class Manifest:
    """One of Ollama's models: either a GGUF, or for its MLX runner, a blob for each tensor and each JSON file."""

    path: Path
    fields: JsonFields

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls(path, JsonFields.read(path))

    def variants(self) -> Iterator["Manifest"]:
        """Itself, or if it is a list with a manifest for each runner, those that were pulled."""
        yield self
        for entry in self.fields.sections("manifests"):
            with suppress(CloverError):
                yield Manifest.read(self._blob(entry))

    def layers(self, kind: str) -> dict[str, Path]:
        """The blobs of that kind, by their layers' names. Empty unless all of them are whole."""
        blobs = {}
        for entry in self.fields.sections("layers"):
            if entry.get("mediaType") == LAYER + kind:
                blob = self._blob(entry)
                if not (size := file_size(blob)) or size != entry.get("size", size):
                    return {}
                blobs[str(entry.get("name", blob.name))] = blob
        return blobs

    @property
    def fingerprint(self) -> str:
        blobs = [blob.name for kind in ("tensor", "json") for blob in self.layers(kind).values()]
        return hashlib.sha256(" ".join(blobs).encode()).hexdigest()

    def _blob(self, entry: JsonFields) -> Path:
        digest = DIGEST.fullmatch(str(entry.get("digest")))
        entry.require(bool(digest), "digest", "a SHA-256")
        assert digest
        # A manifest is a blob itself, or lies at manifests/HOST/NAMESPACE/MODEL/TAG.
        root = self.path.parents[1 if DIGEST.fullmatch(self.path.name) else 4]
        return root / "blobs" / f"sha256-{digest[1]}"


def tensor_manifest(path: Path) -> Manifest | None:
    """The manifest in that file, if it is one of a whole model for Ollama's MLX runner."""
    with suppress(CloverError, OSError, IndexError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(1) == b"{" and (manifest := Manifest.read(path)).layers("tensor"):
                    return manifest
    return None


def manifest_paths() -> dict[str, Path]:
    """By the names that `ollama list` shows. Where both layouts have a name, the newer counts."""
    paths: dict[str, Path] = {}
    for folder in (root / layout for root in _roots() for layout in ("manifests-v2", "manifests")):
        with suppress(OSError, ValueError):  # it may be closed to us
            for path in sorted(folder.glob("*/*/*/*")):
                name = f"{path.parent.relative_to(folder).as_posix()}:{path.name}"
                paths.setdefault(OWN_REGISTRY.sub("", name), path)
    return paths


def _roots() -> list[Path]:
    usual = [Path.home() / ".ollama" / "models", Path("/usr/share/ollama/.ollama/models")]
    chosen = os.environ.get("OLLAMA_MODELS")
    return [*_app_folders(), *([as_path(chosen)] if chosen else usual)]


def _app_folders() -> list[Path]:
    """The model folder that was chosen in the app's settings."""
    for path in (Path.home() / name for name in APP_SETTINGS):
        # Even a reader would make a write-ahead log, unless it is told that nothing can change.
        mode = "immutable=0" if file_size(path.with_name(f"{path.name}-wal")) else "immutable=1"
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&{mode}", 0.2, uri=True)) as db,
        ):
            return [as_path(str(folder)) for (folder,) in db.execute("SELECT models FROM settings") if folder]
    return []
