"""Where a name leads: to the user's own files, to the store's, to another program's, or to the Hub."""

import os
from contextlib import suppress
from pathlib import Path

from clover_serve.util.disk import as_path
from clover_serve.util.errors import CloverError
from clover_serve.weights.index import ADAPTER_CONFIG, adapter_alone, named_files_in
from .download import Download
from .external import ExternalModel, find_external, find_in_ollama, kind_of
from .imports import import_named
from .inventory import derived_folders
from .names import NAMED_MODELS, Reference, Role, is_gguf, mmproj_source, short_form
from .ollama import tensor_manifest
from .receipts import Receipt

Located = Path | ExternalModel | Receipt | Download
"""The user's own folder or GGUF, another program's, a download that is whole, or one that is still to do."""


def locate(source: str, role: Role, hub_cache: bool = True) -> Located:
    """`hub_cache` says whether another program's whole copy there is taken without asking the Hub."""
    path = as_path(source)
    if source and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return _own_files(path, source, role)
    if made := derived_folders().get(source):
        return locate(str(made), role)
    reference, source = _reference(source), short_form(source)
    if reference and (receipt := Receipt.read(source)) and receipt.whole:
        return receipt
    if external := find_external(source, role, hub_cache):
        return external
    if pack := import_named(source):
        return pack
    if reference is None:
        names = ", ".join(f"`{name}`" for name in (NAMED_MODELS if role == "model" else ["none"]))
        raise CloverError(
            f"There is no {role}, folder or file called '{source}'. Give {names}, a name from `clover-serve list`, "
            "a folder, a .gguf file, or a Hugging Face repository as OWNER/NAME[:QUANT]."
        )
    return Download.look_up(source, reference, role)


def locate_to_pull(source: str, role: Role) -> Located:
    """A pull checks what is in the Hub's cache. It also adds the subfolders that the first release left out."""
    located = locate(source, role, hub_cache=False)
    if isinstance(located, Receipt) and (reference := _reference(source)):
        with suppress(CloverError):
            if any("/" in name for name in named_files_in(located.folder) - located.sizes.keys()):
                return Download.look_up(located.source, reference, role)
    return located


def locate_mmproj(source: str) -> Located:
    """`source` is an mmproj file, a repository that has one, a model of Ollama's, or a folder that holds a tower."""
    if os.path.exists(path := as_path(source)):  # noqa: PTH110 (as in `locate`)
        if path.is_dir() or (path.is_file() and kind_of(path) == "clip"):
            return _own_files(path, source, "model")
    elif external := find_in_ollama(source, "projector"):
        return external
    elif reference := _reference(source):
        return locate(mmproj_source(reference), "model")
    raise CloverError(
        f"{source} is not a vision tower's file. Give --mmproj the model's mmproj-*.gguf, or its repository."
    )


def path_of(located: Path | ExternalModel | Receipt) -> Path:
    """The folder, or the GGUF's first part."""
    if isinstance(located, Path):
        return located
    return located.entry if isinstance(located, Receipt) else located.path


def _reference(source: str) -> Reference | None:
    """`models/x.gguf` is a file that is not there, and no repository."""
    reference = Reference.parse(short_form(source))
    return reference if reference and (reference.quant or not is_gguf(source)) else None


def _own_files(path: Path, source: str, role: Role) -> Path:
    weights = (path.is_file() and is_gguf(source)) or _holds_gguf(path) or tensor_manifest(path)
    if weights or os.path.isfile(path / "config.json"):  # noqa: PTH113
        return path
    if os.path.isfile(path / ADAPTER_CONFIG):  # noqa: PTH113
        raise adapter_alone(source)
    raise CloverError(
        f"{source} is not a folder with a config.json, nor a .gguf file. Give the {role}'s own folder or file."
    )


def _holds_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False
