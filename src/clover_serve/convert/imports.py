"""The folder of imports: what each is called, and which were made from a source."""

import re
from contextlib import suppress
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.home import data_folder
from clover_serve.util.json_fields import JsonFields

FORMAT = 1
"""Raise it when the same source and choice would give another pack. Earlier imports are then not reused."""

RECORD = "conversion.json"


def home_folder(name: str, fingerprint: str, choice: object) -> Path:
    """Where the import of that source and choice is, or belongs."""
    stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:100].lstrip(".-")
    suffix, root = f"-{fingerprint[:12]}-v{FORMAT}-{choice}", data_folder("imports")
    # One that was begun under another name is carried on.
    found = sorted([*root.glob(f"*{suffix}"), *root.glob(f"*{suffix}.incomplete")])
    return root / (found[0].name.removesuffix(".incomplete") if found else stem + suffix)


def all_imports(fingerprint: str | None = None) -> list[Path]:
    """Whole or not, the one last made or chosen first. They are found by content, so a source may move."""
    folders = data_folder("imports").glob(f"*-{fingerprint[:12]}-v{FORMAT}-*" if fingerprint else "*")
    return sorted((path for path in folders if path.is_dir()), key=_last_chosen, reverse=True)


def whole_imports(fingerprint: str | None = None) -> list[Path]:
    return [folder for folder in all_imports(fingerprint) if folder.suffix != ".incomplete"]


def _last_chosen(folder: Path) -> int:
    with suppress(OSError):
        return (folder / RECORD).stat().st_mtime_ns
    return 0


def source_name(folder: Path) -> str | None:
    """What an import's source was called. Earlier releases noted only its file, which in Ollama is a hash."""
    with suppress(CloverError):
        record = JsonFields.read(folder / RECORD)
        name = str(record.get("name") or Path(str(record.section("source").get("gguf", ""))).stem)
        return name if name and not name.startswith("sha256-") else None
    return None


def check_whole(folder: Path) -> Path:
    """Refuses an import that has lost a file, or part of one."""
    with suppress(CloverError, OSError):
        files = JsonFields.read(folder / RECORD).section("files")
        sizes = {name: files.section(name).get("size") for name in files.values}
        # The small files are there to be edited.
        if sizes and all(
            (folder / name).stat().st_size == size or not name.endswith(".safetensors")
            for name, size in sizes.items()
        ):
            return folder
    raise CloverError(
        f"The earlier import in {folder} is damaged. Delete that folder, and it will be made again."
    )
