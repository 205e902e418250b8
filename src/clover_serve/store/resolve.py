"""From what the user typed after `--model` and `--drafter` to folders on disk."""

import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clover_serve.util import machine
from clover_serve.util.disk import amount, same_disk
from clover_serve.util.errors import CloverError
from clover_serve.util.home import data_folder
from clover_serve.weights.index import weight_files
from . import checksums
from .download import Download, check_disk, discard_damaged, edited_files
from .drafters import drafter_fits, stored_drafter
from .external import ExternalModel
from .imports import mend_tokenizer, missing_template
from .locate import Located, locate, locate_mmproj, locate_to_pull, path_of
from .names import DFLASH2, NAMED_MODELS, Role, is_gguf
from .receipts import Receipt, write_missing_refs
from .tuned import tuned_drafter

log = logging.getLogger(__name__)

WORKING_MEMORY = 10**9  # the least that a server needs beside its weights
RESIDENT_SHARE = 1 / 8  # of a mixture's weights, the least that is in memory while its experts are on disk


@dataclass(frozen=True)
class ResolvedModel:
    """A model and its drafter, on disk. `name` is what the API calls the model."""

    name: str
    model: Path
    drafter: Path | None
    drafter_by_shape: bool = False  # nobody named it, so it must not take the place of an MTP head


def resolve(model: str, drafter: str | None, wired: bool = True) -> ResolvedModel:
    """Find, download or import a model and its drafter.

    `model` is a name from NAMED_MODELS, a folder, a GGUF file or `OWNER/REPO[:QUANT][@REVISION]`. `drafter` is
    any of those but a name; or "none"; or None for the one that fits. Whatever can be refused is refused before
    any download. `wired` says whether the weights will be wired, which a Mac must know from the start.
    """
    if platform.system() == "Darwin":
        # A download's memory check and an import use the GPU before the engine does.
        machine.raise_mac_limits(wired)
    write_missing_refs()
    source, own_drafter = NAMED_MODELS.get(model, (model, None))
    chosen = None if drafter in (None, "none") else locate(str(drafter), "drafter")
    with _offering_the_demo(model):
        target = locate(source, "model")
        if isinstance(target, Download):
            advice = check_memory(target.snapshot.repo, target.snapshot.size)
            if not _fits(target.snapshot.size):
                log.warning("%s is large. %s", target.snapshot.repo, advice)
        _check_disk(target, chosen)
        _require_fit_or_experts(target)
        model_folder = _obtain(target)
    drafter_folder = _obtain(chosen) if chosen else None
    if drafter is None and own_drafter:
        drafter_folder = _or_tuned(_fetched_drafter(own_drafter), model_folder, own_drafter)
    elif drafter is None:
        drafter_folder = _fitting_drafter(model_folder, may_download=isinstance(target, Download))
    if model not in NAMED_MODELS and isinstance(target, Path):
        model = target.stem if target.is_file() else target.name
    by_shape = bool(drafter_folder) and drafter is None and not own_drafter
    return ResolvedModel(model, model_folder, drafter_folder, by_shape)


def pull(model: str, drafter: str | None, say: Callable[[str], None], dry_run: bool = False) -> None:
    """Say what `resolve` would download and whether it fits; then fetch it, and check what was here before."""
    write_missing_refs()
    source, own_drafter = NAMED_MODELS.get(model, (model, None))
    sources: dict[Role, str] = {"model": source}
    if (drafter := own_drafter if drafter is None else drafter) not in (None, "none"):
        sources["drafter"] = str(drafter)
    with _offering_the_demo(model):
        found = {role: locate_to_pull(text, role) for role, text in sources.items()}
        for role, located in found.items():
            say(f"{role.capitalize()}: {_describe(located)}")
        if isinstance(target := found["model"], Download):
            if drafter is None and not stored_drafter():
                say("Drafter: the published one (1.1 GB), if this proves to be a model that it fits")
            say(check_memory(target.snapshot.repo, target.snapshot.size))
        if room := _check_disk(*found.values()):
            say(room)
        if dry_run:
            if isinstance(target, Download):
                target.check_header()
            return
        _require_fit_or_experts(target)
        folders = {
            role: _obtain(located if _verify(located, say) else locate_to_pull(sources[role], role))
            for role, located in found.items()
        }
    missing_template(folders["model"])
    if drafter is None:
        _fitting_drafter(folders["model"], may_download=isinstance(target, Download | Receipt))
    say(f"{model} is ready.")


def resolve_mmproj(source: str | Path) -> Path:
    """The folder of a vision tower: an mmproj's import, or a model that holds one."""
    return _obtain(locate_mmproj(os.fspath(source)))


def check_memory(name: str, size: int) -> str:
    """Refuses weights that could not be served here, or says how they can."""
    if _fits(size):
        return f"It {_needs(size)}."
    if not _fits(size * RESIDENT_SHARE):
        raise _too_large(name, size * RESIDENT_SHARE)
    return (
        f"Whole, it {_needs(size)}. If it has experts, they will be read from disk, which is slower. "
        "A dense model of this size cannot be served."
    )


def _require_fit_or_experts(model: Located) -> None:
    """Only the config tells a dense model, so that is fetched first. A GGUF has none."""
    if isinstance(model, Download) and not _fits(model.snapshot.size):
        config = model.begin().folder / "config.json"
        if config.is_file() and b'"num_experts"' not in config.read_bytes():
            raise _too_large(model.snapshot.repo, model.snapshot.size)


def _fits(weights: float) -> bool:
    return weights + WORKING_MEMORY <= _memory_limit()


def _needs(weights: float) -> str:
    needed, limit = amount(weights + WORKING_MEMORY), amount(_memory_limit())
    return f"needs at least {needed} of memory, and this machine can give it {limit}"


def _too_large(name: str, weights: float) -> CloverError:
    return CloverError(
        f"{name} {_needs(weights)}, so it was not downloaded. "
        "Choose a smaller pack, or make one with `clover-serve convert`."
    )


def _memory_limit() -> int:
    """A Mac lends its GPU only a part of its memory."""
    if platform.system() == "Darwin":
        import mlx.core as mx

        if mx.metal.is_available() and (share := mx.device_info().get("max_recommended_working_set_size")):
            return int(share)
    return machine.total_memory()


def _check_disk(*located: Located | None) -> str | None:
    if not (downloads := [item for item in located if isinstance(item, Download)]):
        return None
    # An import is about as large as its GGUF. On another disk, it is left to the importer's own check.
    imports = sum(file.size for item in downloads for file in item.snapshot.files if is_gguf(file.name))
    return check_disk(
        downloads, imports if same_disk(downloads[0].snapshot.folder, data_folder("imports")) else 0
    )


def _obtain(located: Located) -> Path:
    if isinstance(located, Download):
        _check_disk(located)
        located = located.finish()
    if isinstance(located, ExternalModel):
        log.info("Using %s's copy of %s, in %s.", located.holder, located.name, located.path)
    if not (path := path_of(located)).is_dir():
        from clover_serve.convert.gguf import import_once  # loads MLX

        path = import_once(path)
    mend_tokenizer(path)
    return path


def _fitting_drafter(model: Path, may_download: bool) -> Path | None:
    """The published drafter, for any model of the shape that it was made for."""
    if not drafter_fits(model, drafter := stored_drafter()):
        return None
    if not drafter and not may_download:
        log.warning(
            "Replies would be faster with this model's drafter (1.1 GB): clover-serve pull %s", DFLASH2
        )
        return None
    return _or_tuned(drafter or _fetched_drafter(DFLASH2), model, DFLASH2)


def _fetched_drafter(source: str) -> Path | None:
    try:
        return _obtain(locate(source, "drafter"))
    except CloverError as error:
        log.warning("Going on without the drafter, so replies will be slower. %s", error)
        return None


def _or_tuned(drafter: Path | None, model: Path, source: str) -> Path | None:
    if drafter and (tuned := tuned_drafter(model, drafter)):
        log.info("Using the tuned drafter in %s. For the published one, give --drafter %s.", tuned, source)
        return tuned
    return drafter


def _describe(located: Located) -> str:
    if isinstance(located, Path):
        return f"{located}, on this machine"
    if isinstance(located, ExternalModel):
        return f"{located.name}, {amount(located.size)}, already held by {located.holder}"
    if isinstance(located, Receipt):
        return f"{located.source}, {amount(located.size)}, already downloaded"
    snapshot = located.snapshot
    files = f"{len(snapshot.files)} file{'s' * (len(snapshot.files) > 1)}, {amount(snapshot.size)}"
    return f"{snapshot.repo} at {snapshot.folder.name[:12]}, {files}, {amount(snapshot.bytes_missing)} to download"


def _verify(located: Located, say: Callable[[str], None]) -> bool:
    """Read what is on disk. False if files of a download were damaged, and are now gone."""
    receipt = Receipt.read(located.source) if isinstance(located, Download) else located
    if isinstance(receipt, Receipt):
        say(f"Checking {receipt.source}.")
        for name in (edited := edited_files(receipt)):
            say(
                f"Kept your changes to {receipt.folder / name}. For the published file, delete it and pull again."
            )
        present = [name for name in receipt.sizes if (receipt.folder / name).is_file() and name not in edited]
        for name in (wrong := discard_damaged(receipt, present)):
            say(f"{name} is not as published, and will be fetched again.")
        return not wrong
    located = located.path if isinstance(located, ExternalModel) else located
    if isinstance(located, Path) and located.is_dir():
        from clover_serve.weights.files import checked_header  # loads MLX

        for path in weight_files(located):
            checked_header(path)
        names = checksums.listed(located).keys() & {path.name for path in located.iterdir() if path.is_file()}
        if names:
            say(f"Checking {len(names)} files against their listed checksums.")
        changed = checksums.damaged(located, sorted(names), {})
        if edited := [name for name in changed if checksums.is_readable(located / name)]:
            say(f"Edited since the checksums were listed: {', '.join(edited)}.")
        if wrong := [name for name in changed if name not in edited]:
            raise CloverError(
                f"In {located}, the checksum of {', '.join(wrong)} is not as listed. "
                "Download or convert the model again."
            )
    return True


@contextmanager
def _offering_the_demo(model: str) -> Iterator[None]:
    try:
        yield
    except CloverError as error:
        if model == "demo" or model not in NAMED_MODELS:
            raise
        raise CloverError(f"{error} To try the server with no download, use `--model demo`.") from error
