"""Removes what the store holds. Nothing else is ever deleted."""

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from clover_serve.util.disk import amount, as_path, file_size, folder_size
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.weights.catalogue import identify
from . import hub
from .external import find_external
from .imports import import_named, imports_of
from .in_use import InUseError, unused
from .inventory import conversations_folder, derived_folders, tuning_runs
from .names import NAMED_MODELS, named_model, short_form
from .receipts import Receipt, all_receipts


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
        size = folder_size(conversations_folder())
        for path in _files_under(conversations_folder()):
            path.unlink(missing_ok=True)
        return say(f"Removed the conversations on disk ({amount(size)}).")
    if folder := derived_folders().get(name):
        with unused(name, folder):
            return _remove_folder(folder, say)
    if folder := tuning_runs().get(name):
        with locked(folder.parent / "lock", "tune-drafter is running. Wait for it, or stop it."):
            return _remove_folder(folder, say)
    row = named_model(short_form(name))
    source, own_drafter = row.pack.source, row.drafter and Receipt.read(row.drafter.source)
    receipt = Receipt.read(source)
    external = None if receipt else find_external(source, "model")
    whose = f"belongs to {external.holder}" if external else "is your own"
    if imports := imports_of(external.path if external else as_path(name)):
        with unused(name, *imports):
            for folder in imports:
                _remove_folder(folder, say)
        return say(f"Kept {name}, which {whose}.")
    if not (external or (receipt and receipt.whole)) and (orphan := import_named(source)):
        with unused(name, orphan):
            _remove_folder(orphan, say)
        if not receipt:
            return None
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
        name
        for name, row in NAMED_MODELS.items()
        if row.drafter and row.drafter.source == drafter and Receipt.read(row.pack.source)
    )


def _other_users(drafter: Receipt) -> str:
    """The downloads and imports that have its shape, and so are served with it."""
    folders = {
        receipt.source: receipt.entry for receipt in all_receipts() if receipt.whole
    } | derived_folders()
    rows = {name: identify(folder) for name, folder in folders.items()}
    return " and ".join(
        name for name, row in rows.items() if row and row.drafter and row.drafter.source == drafter.source
    )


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
        imports = imports_of(receipt.entry) if last else []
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
