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
from clover_serve.weights.catalogue import CATALOGUE, NamedModel, identify
from clover_serve.weights.index import weight_files
from . import checksums
from .download import Download, check_disk, discard_damaged, edited_files
from .drafters import default_drafter
from .external import ExternalModel, kind_of
from .imports import import_named, imported, mend_tokenizer, missing_template
from .locate import Located, locate, locate_mmproj, locate_to_pull, path_of
from .names import NAMED_MODELS, Role, named_model
from .receipts import Receipt, write_missing_refs
from .stored import find_stored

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
    _prepare_mac(wired)
    write_missing_refs()
    row = named_model(model)
    chosen = None if drafter in (None, "none") else locate(str(drafter), "drafter")
    with _offering_the_demo(model):
        target = locate(row.pack.source, "model")
        if isinstance(target, Download):
            _require_fit_or_experts(target, model, drafting=drafter is None)
            advice = check_memory(target.snapshot.repo, target.pack_size)
            if not _fits(target.pack_size):
                log.warning("%s is large. %s", target.snapshot.repo, advice)
        _check_disk(target, chosen)
        model_folder = _obtain(target)
    drafter_folder = _obtain(chosen) if chosen else None
    if drafter is None:
        drafter_folder = _drafter_for(model_folder, row, may_download=isinstance(target, Download))
    if model.lower() in NAMED_MODELS:
        model = model.lower()
    elif isinstance(target, Path) and target != import_named(model):
        model = target.stem if target.is_file() else target.name
    by_shape = bool(drafter_folder) and drafter is None and not row.drafter
    return ResolvedModel(model, model_folder, drafter_folder, by_shape)


def default_model(memory_limit: int | None = None, wired: bool = True) -> str:
    """The name to serve when the user gave none: Clover if it is stored, or else the best that fits."""
    from .fitting import Budget, best, fits, recommendation  # loads MLX

    if find_stored("clover"):
        return "clover"
    _prepare_mac(wired)
    budget = Budget.here()
    if memory_limit and memory_limit < budget.limit:  # as in the engine, it cannot give more
        budget = Budget.here(memory_limit)
    if not (fit := best(choices := fits(budget))):
        raise CloverError(recommendation(choices))
    log.info(
        "No model is named, so this serves %s, the best choice for this machine (%.1f GB, downloaded once). "
        "--model names another, and `clover-serve` alone lists them.",
        fit.name,
        CATALOGUE[fit.name].gigabytes,
    )
    return fit.name


def _prepare_mac(wired: bool) -> None:
    """A memory check and an import use the GPU before the engine does."""
    if platform.system() == "Darwin":
        machine.raise_mac_limits(wired)


def pull(model: str, drafter: str | None, say: Callable[[str], None], dry_run: bool = False) -> None:
    """Say what `resolve` would download and whether it fits; then fetch it, and check what was here before."""
    write_missing_refs()
    row = named_model(model)
    sources: dict[Role, str] = {"model": row.pack.source}
    if (drafter := row.drafter.source if drafter is None and row.drafter else drafter) not in (None, "none"):
        sources["drafter"] = str(drafter)
    with _offering_the_demo(model):
        found = {role: locate_to_pull(text, role) for role, text in sources.items()}
        for role, located in found.items():
            say(f"{role.capitalize()}: {_describe(located)}")
        if isinstance(target := found["model"], Download):
            if drafter is None and not row.pack.shape:
                say("Drafter: the published one, if this proves to be a model that has one")
            if row.pack.shape or not dry_run:
                _require_fit_or_experts(target, model, drafting="drafter" in sources)
            say(check_memory(target.snapshot.repo, target.pack_size))
        if room := _check_disk(*found.values()):
            say(room)
        if dry_run:
            return
        folders = {
            role: _obtain(located if _verify(located, say) else locate_to_pull(sources[role], role))
            for role, located in found.items()
        }
    missing_template(folders["model"])
    if drafter is None:
        _drafter_for(folders["model"], row, may_download=isinstance(target, Download | Receipt))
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


def _require_fit_or_experts(model: Download, name: str, drafting: bool) -> None:
    """Refuses a dense model that is too large. The memory plan decides for a named one, whose shape is known."""
    if not (shape := named_model(name).pack.shape):
        if not _fits(model.pack_size) and model.is_dense():
            raise _too_large(model.snapshot.repo, model.pack_size)
    elif "num_experts" not in shape:
        from .fitting import Budget, fit_of, fits, recommendation  # loads MLX

        if not fit_of(name.lower(), budget := Budget.here(_memory_limit()), drafting):
            alone = drafting and fit_of(name.lower(), budget, drafting=False)
            raise CloverError(
                f"{name} does not fit in the {amount(budget.limit)} that this machine can give it, so it was not "
                "downloaded. "
                + (f"With --drafter none it would, at a context of {alone.context} tokens. " if alone else "")
                + recommendation(fits(budget))
            )


def _fits(weights: float) -> bool:
    return weights + WORKING_MEMORY <= _memory_limit()


def _needs(weights: float) -> str:
    needed, limit = amount(weights + WORKING_MEMORY), amount(_memory_limit())
    return f"needs at least {needed} of memory, and this machine can give it {limit}"


def _too_large(name: str, weights: float) -> CloverError:
    from .fitting import Budget, fits, recommendation  # loads MLX

    choices = fits(Budget.here(_memory_limit()))
    return CloverError(f"{name} {_needs(weights)}, so it was not downloaded. {recommendation(choices)}")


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
    # On another disk, an import is left to the importer's own check.
    imports = sum(item.pack_size for item in downloads if item.gguf)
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
        path = imported(path)
    mend_tokenizer(path)
    return path


def _drafter_for(model: Path, asked: NamedModel, may_download: bool) -> Path | None:
    """A name brings its drafter. Any other model gets that of the row which it is a copy of."""
    row = asked if asked.drafter else identify(model)
    if row and row.drafter:
        fetch = may_download or asked.drafter
        return default_drafter(
            model, row.drafter, (lambda source: _obtain(locate(source, "drafter"))) if fetch else None
        )
    if kind_of(model) == "qwen3_5":
        log.info(
            "No drafter is known for this model. It drafts from the prompt, and with its MTP head if it has one."
        )
    return None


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
        if model == "demo" or model.lower() not in NAMED_MODELS or "clover-serve demo" in str(error):
            raise
        raise CloverError(
            f"{str(error).removesuffix('.')}. To try the server with no download, use `--model demo`."
        ) from error
