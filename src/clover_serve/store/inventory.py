"""What the store and other programs hold, as the rows of `clover-serve list`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from clover_serve.convert.imports import all_imports, source_name
from clover_serve.util.disk import amount, file_size, folder_size
from clover_serve.util.home import clover_home, data_folder
from . import hub
from .damage import damage_in
from .external import ExternalModel, external_models, find_external
from .imports import import_named, imports_of
from .names import DEMO, DRAFTER_FILE, NAMED_MODELS, is_mmproj, name_key, named_model
from .receipts import Receipt, all_receipts, write_missing_refs
from .tuned import RECORD as TUNING_RECORD


@dataclass(frozen=True)
class StoreEntry:
    """A row of `clover-serve list`. `name` is what `rm` and `--model` take."""

    name: str
    kind: str
    size: int
    state: str
    path: Path | None = None  # the folder or file to open, if all of it is here

    @property
    def model(self) -> Path | None:
        """`path`, unless it holds a drafter or a vision tower."""
        if not (path := self.path) or self.kind == "drafter":
            return None
        if path.is_dir():
            return path if self.kind == "model" or any(path.glob("tokenizer*.json")) else None
        return None if DRAFTER_FILE.search(path.name) or is_mmproj(path.name) else path


def entries() -> Iterator[StoreEntry]:
    write_missing_refs()
    for entry in model_entries():
        yield replace(entry, state="damaged") if entry.model and damage_in(entry.model) else entry
    for name, folder in _folders_in(data_folder("tuned")).items():
        state = "ready" if (folder / TUNING_RECORD).exists() else "partial"
        yield StoreEntry(name, "tuned drafter", folder_size(folder), state)
    for name, folder in tuning_runs().items():
        yield StoreEntry(name, "tuning run", folder_size(folder), "unfinished")
    if size := folder_size(conversations_folder()):
        yield StoreEntry("conversations", "disk cache", size, "ready")


def model_entries() -> Iterator[StoreEntry]:
    """Models, drafters and towers. An import is shown in its source's row, or if that is gone, by its source's name."""
    shown, names = set(), set()
    for entry in _sources():
        if entry.path:
            pack = next((pack for pack in imports_of(entry.path) if pack.suffix != ".incomplete"), None)
        else:
            pack = import_named(named_model(entry.name).pack.source)
        shown.add(pack)
        names.add(name_key(entry.name))
        yield _with_import(entry, pack) if pack else entry
    for pack in all_imports():
        if pack not in shown and not pack.is_symlink():
            whole = (pack / "config.json").exists() and pack.suffix != ".incomplete"
            if not (name := source_name(pack)) or not whole or name_key(name) in names:
                name = f"imports/{pack.name}"
            names.add(name_key(name))
            yield StoreEntry(
                name, "import", folder_size(pack), "ready" if whole else "partial", pack if whole else None
            )


def _with_import(source: StoreEntry, pack: Path) -> StoreEntry:
    """Its size is what `rm` would free."""
    if source.state.startswith("in "):
        return replace(source, size=folder_size(pack), state=f"{source.state}, imported", path=pack)
    return replace(source, size=source.size + folder_size(pack), state="ready", path=pack)


def _sources() -> Iterator[StoreEntry]:
    receipts = {receipt.source: receipt for receipt in all_receipts()}
    taken, shown = {source for source, receipt in receipts.items() if receipt.whole}, set()
    for name, row in NAMED_MODELS.items():
        if receipt := receipts.pop(row.pack.source, None):
            yield _download_entry(name, "model", receipt)
        elif name == "demo":
            yield StoreEntry(name, "model", folder_size(DEMO), "built in", Path(row.pack.source))
        elif external := find_external(row.pack.source, "model"):
            shown.add(external.path)
            yield _external_entry(name, "model", external)
        else:
            yield StoreEntry(name, "model", 0, "not downloaded")
    drafters = {row.drafter.source for row in NAMED_MODELS.values() if row.drafter}
    for source, receipt in receipts.items():
        yield _download_entry(source, "drafter" if source in drafters else "download", receipt)
    for role, model in external_models():
        if model.path not in shown:  # and a name leads to the first copy only
            yield _external_entry(str(model.path) if model.name in taken else model.name, role, model)
        taken.add(model.name)


def _external_entry(name: str, kind: str, model: ExternalModel) -> StoreEntry:
    return StoreEntry(name, kind, model.size, f"in {model.holder}", model.path)


def _download_entry(name: str, kind: str, receipt: Receipt) -> StoreEntry:
    blobs, size = receipt.blobs, 0
    for file in receipt.sizes:
        places = [
            receipt.folder / file,
            *((blobs[file], hub.partial_file(blobs[file])) if file in blobs else ()),
        ]
        size += next(filter(None, map(file_size, places)), 0)
    if receipt.whole:
        return StoreEntry(name, kind, size, "ready", receipt.entry)
    return StoreEntry(name, kind, size, f"partial, of {amount(receipt.size)}")


def conversations_folder() -> Path:
    return clover_home() / "conversations"


def tuning_runs() -> dict[str, Path]:
    return _folders_in(clover_home() / "tuning")


def derived_folders() -> dict[str, Path]:
    """Imports and tuned drafters, as `imports/FOLDER` and `tuned/FOLDER`."""
    return _folders_in(data_folder("imports")) | _folders_in(data_folder("tuned"))


def _folders_in(root: Path) -> dict[str, Path]:
    return {
        f"{root.name}/{path.name}": path
        for path in sorted(root.glob("*"))
        if path.is_dir() and not path.is_symlink()
    }
