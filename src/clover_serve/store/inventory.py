"""What the store holds, and the removal of it. Nothing else is ever deleted."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from clover_serve.util.disk import amount, as_path, file_size, folder_size
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.util.home import clover_home, data_folder
from . import hub
from .drafters import drafter_fits
from .external import external_models, find_external
from .in_use import InUseError, unused
from .names import NAMED_MODELS, short_form
from .receipts import Receipt, all_receipts, write_missing_refs
from .tuned import RECORD as TUNING_RECORD


@dataclass(frozen=True)
class StoreEntry:
    """A row of `clover-serve list`. `name` is what `remove` and `--model` take."""

    name: str
    kind: str
    size: int
    state: str


def entries() -> Iterator[StoreEntry]:
    write_missing_refs()
    receipts = {receipt.source: receipt for receipt in all_receipts()}
    for name, (source, drafter) in NAMED_MODELS.items():
        if receipt := receipts.pop(source, None):
            yield _download_entry(name, "model", receipt)
        elif name == "demo":
            yield StoreEntry(
                name, "model", folder_size(Path(source)) + folder_size(Path(drafter)), "built in"
            )
        elif external := find_external(source, "model"):
            yield StoreEntry(name, "model", external.size, f"in {external.holder}")
        else:
            yield StoreEntry(name, "model", 0, "not downloaded")
    drafters = {drafter for _, drafter in NAMED_MODELS.values()}
    for source, receipt in receipts.items():
        yield _download_entry(source, "drafter" if source in drafters else "download", receipt)
    for name, folder in derived_folders().items():
        tuned = folder.parent.name == "tuned"
        whole = (
            folder / (TUNING_RECORD if tuned else "config.json")
        ).exists() and folder.suffix != ".incomplete"
        yield StoreEntry(
            name,
            "tuned drafter" if tuned else "import",
            folder_size(folder),
            "ready" if whole else "partial",
        )
    for name, folder in _tuning_runs().items():
        yield StoreEntry(name, "tuning run", folder_size(folder), "unfinished")
    if size := folder_size(_conversations()):
        yield StoreEntry("conversations", "disk cache", size, "ready")
    taken = {receipt.source for receipt in all_receipts() if receipt.whole}
    for role, model in external_models():
        name = str(model.path) if model.name in taken else model.name  # a name leads to the first copy only
        taken.add(model.name)
        yield StoreEntry(name, role, model.size, f"in {model.holder}")


def remove(name: str, say: Callable[[str], None]) -> None:
    try:
        _remove(name, say)
    except OSError as error:
        raise CloverError(
            f"Cannot remove {error.filename}: {error.strerror}. Check its permissions."
        ) from None


def _remove(name: str, say: Callable[[str], None]) -> None:
    if name == "demo":
        raise CloverError("The demo is a part of the package, and goes when that is uninstalled.")
    if name == "conversations":  # safe while a server runs, which takes a cache miss
        size = folder_size(_conversations())
        for path in _files_under(_conversations()):
            path.unlink(missing_ok=True)
        return say(f"Removed the conversations on disk ({amount(size)}).")
    if folder := derived_folders().get(name):
        with unused(name, folder):
            return _remove_folder(folder, say)
    if folder := _tuning_runs().get(name):
        with locked(folder.parent / "lock", "tune-drafter is running. Wait for it, or stop it."):
            return _remove_folder(folder, say)
    source, drafter = NAMED_MODELS.get(name, (short_form(name), None))
    receipt, own_drafter = Receipt.read(source), Receipt.read(drafter) if drafter else None
    external = None if receipt else find_external(source, "model")
    whose = f"belongs to {external.holder}" if external else "is your own"
    if imports := _imports_of(external.path if external else as_path(name)):
        with unused(name, *imports):
            for folder in imports:
                _remove_folder(folder, say)
        return say(f"Kept {name}, which {whose}.")
    if receipt and (users := _users(source)):
        raise CloverError(f"{name} is the drafter of {users}, so it was not removed. Remove that first.")
    if not receipt and not (own_drafter and not _users(own_drafter.source)):
        theirs = external or (name and os.path.lexists(as_path(name)))
        cause = f"{whose}, and is never deleted" if theirs else "is not in the store"
        advice = "Remove it there." if external else "Give a name from `clover-serve list`."
        raise CloverError(f"'{name}' {cause}. {advice}")
    if receipt:
        _remove_download(name, receipt, say)
    if external:
        say(f"Kept {name}, which {whose}.")
    if own_drafter and (users := _users(own_drafter.source) or _other_users(own_drafter)):
        say(f"Kept the drafter, which {users} also uses.")
    elif own_drafter:
        try:
            _remove_download(own_drafter.source, own_drafter, say)
        except InUseError:
            say("Kept the drafter, which is being served with another model.")
    return None


def _users(drafter: str) -> str:
    """The stored models whose own drafter this is."""
    return " and ".join(
        name for name, (model, own) in NAMED_MODELS.items() if own == drafter and Receipt.read(model)
    )


def _other_users(drafter: Receipt) -> str:
    """The downloads and imports that have its shape, and so are served with it."""
    folders = {
        receipt.source: receipt.entry for receipt in all_receipts() if receipt.whole
    } | derived_folders()
    return " and ".join(name for name, folder in folders.items() if drafter_fits(folder, drafter.folder))


def _conversations() -> Path:
    return clover_home() / "conversations"


def _tuning_runs() -> dict[str, Path]:
    return _folders_in(clover_home() / "tuning")


def derived_folders() -> dict[str, Path]:
    """Imports and tuned drafters, by the names that `entries` gives them."""
    return _folders_in(data_folder("imports"), data_folder("tuned"))


def _folders_in(*roots: Path) -> dict[str, Path]:
    folders = [
        path for root in roots for path in sorted(root.glob("*")) if path.is_dir() and not path.is_symlink()
    ]
    return {f"{folder.parent.name}/{folder.name}": folder for folder in folders}


def _imports_of(gguf: Path) -> list[Path]:
    """Whole or not, and by any choice of width."""
    if not os.path.isfile(gguf):  # noqa: PTH113 (Path's raises on a name that is too long)
        return []
    from clover_serve.convert.gguf.header import GgufFile  # these load MLX
    from clover_serve.convert.gguf.importing import CHOICES, pack_suffix

    try:
        file = GgufFile.open(gguf)
    except CloverError:
        return []
    endings = tuple(pack_suffix(file, choice) for choice in CHOICES)
    return [
        folder
        for name, folder in derived_folders().items()
        if name.removesuffix(".incomplete").endswith(endings)
    ]


def _download_entry(name: str, kind: str, receipt: Receipt) -> StoreEntry:
    blobs = receipt.blobs
    size = 0
    for file in receipt.sizes:
        places = [
            receipt.folder / file,
            *((blobs[file], hub.partial_file(blobs[file])) if file in blobs else ()),
        ]
        size += next(filter(None, map(file_size, places)), 0)
    return StoreEntry(name, kind, size, "ready" if receipt.whole else f"partial, of {amount(receipt.size)}")


def _remove_folder(folder: Path, say: Callable[[str], None]) -> None:
    size = folder_size(folder)
    (folder / "config.json").unlink(missing_ok=True)  # first, so that what a kill leaves does not look whole
    shutil.rmtree(folder)
    say(f"Removed {folder.parent.name}/{folder.name} ({amount(size)}).")


def _remove_download(name: str, receipt: Receipt, say: Callable[[str], None]) -> None:
    storage, freed, shared = receipt.folder.parent.parent, 0, False
    with hub.exclusive(receipt.folder) if storage.is_dir() else nullcontext():
        others = [other for other in all_receipts() if other.source != receipt.source]
        last = all(other.entry != receipt.entry for other in others)
        imports = _imports_of(receipt.entry) if last else []
        with unused(name, receipt.entry, *imports):
            for folder in imports:  # first, as they are found through the file
                _remove_folder(folder, say)
            if all(other.folder != receipt.folder for other in others):
                receipt.ref.unlink(missing_ok=True)
            if storage.is_dir() and not (shared := _another_program_uses(receipt, others)):
                links = receipt.links.difference(*(other.links for other in others))
                freed = _delete(receipt, links, {blob for other in others for blob in other.blobs.values()})
            receipt.delete()
    if shared:
        say(
            f"Forgot {receipt.source} but kept its files, as another program also fetched that revision. "
            f"To delete them: hf cache rm {receipt.folder.name}"
        )
    else:
        say(f"Removed {receipt.source} ({amount(freed)}).")


def _another_program_uses(receipt: Receipt, others: list[Receipt]) -> bool:
    """Whether the snapshot has a ref or a file that the store did not put there."""
    ours = receipt.own_links.union(*(other.own_links for other in others))
    refs = _files_under(receipt.folder.parent.parent / "refs") - {receipt.ref}
    return any(ref.read_bytes().strip() == receipt.folder.name.encode() for ref in refs) or bool(
        _files_under(receipt.folder) - ours
    )


def _delete(receipt: Receipt, links: set[Path], claimed: set[Path]) -> int:
    """Delete the links, and the blobs that nothing else leads to. Returns the bytes freed."""
    storage = receipt.folder.parent.parent
    remaining = _files_under(storage / "snapshots") - links
    blobs = {*receipt.blobs.values(), *map(_blob_of, links)} - claimed - set(map(_blob_of, remaining))
    blobs = {blob for blob in blobs if blob.parent == storage / "blobs" and blob.exists()}
    partials = {hub.partial_file(blob) for blob in set(receipt.blobs.values()) - claimed}
    freed = sum(file_size(path) or 0 for path in blobs | partials)
    # The library also releases what a blob shares with other repositories.
    none: frozenset[Path] = frozenset()
    DeleteCacheStrategy(
        freed, frozenset(blobs), none, none, none, frozenset(links | partials), storage.parent
    ).execute()
    for folder in (*sorted(receipt.folder.rglob("*"), reverse=True), receipt.folder):
        with suppress(OSError):  # not empty
            folder.rmdir()
    if not _files_under(storage):
        shutil.rmtree(storage)
    return freed


def _blob_of(link: Path) -> Path:
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def _files_under(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if not path.is_dir() and path.name != ".DS_Store"}
