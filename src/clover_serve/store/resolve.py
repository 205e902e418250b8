"""From what the user typed after `--model` and `--drafter` to folders on disk."""

import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clover_serve.util import machine
from clover_serve.util.disk import amount, as_path, same_disk
from clover_serve.util.errors import CloverError
from clover_serve.util.home import clover_home
from . import checksums
from .download import Download, check_disk, discard_damaged
from .inventory import derived_folders
from .names import NAMED_MODELS, Reference, Role, is_gguf
from .receipts import Receipt
from .tuned import tuned_drafter

log = logging.getLogger(__name__)

WORKING_MEMORY = 10**9  # the least that a server needs beside its weights
RESIDENT_SHARE = 1 / 8  # of a mixture's weights, the least that is in memory while its experts are on disk

Located = Path | Receipt | Download
"""The user's own folder or GGUF, a download that is whole, or one that is still to do."""


@dataclass(frozen=True)
class ResolvedModel:
    """A model and its drafter, on disk. `name` is what the API calls the model."""

    name: str
    model: Path
    drafter: Path | None


def resolve(model: str, drafter: str | None, wired: bool = True) -> ResolvedModel:
    """Find, download or import a model and its drafter.

    `model` is a name from NAMED_MODELS, a folder, a GGUF file or `OWNER/REPO[:QUANT][@REVISION]`. `drafter` is
    any of those but a name; or "none"; or None for the name's own. Whatever can be refused is refused before
    any download. `wired` says whether the weights will be wired, which a Mac must know from the start.
    """
    if platform.system() == "Darwin":
        # A download's memory check and an import use the GPU before the engine does.
        machine.raise_mac_limits(wired)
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
        drafter_folder = _own_drafter(own_drafter, model_folder)
    if model not in NAMED_MODELS and isinstance(target, Path):
        model = target.stem if target.is_file() else target.name
    return ResolvedModel(model, model_folder, drafter_folder)


def pull(model: str, drafter: str | None, say: Callable[[str], None], dry_run: bool = False) -> None:
    """Say what `resolve` would download and whether it fits; then fetch it, and check what was here before."""
    source, own_drafter = NAMED_MODELS.get(model, (model, None))
    sources: dict[Role, str] = {"model": source}
    if (drafter := own_drafter if drafter is None else drafter) not in (None, "none"):
        sources["drafter"] = str(drafter)
    with _offering_the_demo(model):
        found = {role: locate(text, role) for role, text in sources.items()}
        for role, located in found.items():
            say(f"{role.capitalize()}: {_describe(located)}")
        if isinstance(target := found["model"], Download):
            say(check_memory(target.snapshot.repo, target.snapshot.size))
        if room := _check_disk(*found.values()):
            say(room)
        if dry_run:
            return
        _require_fit_or_experts(target)
        for role, located in found.items():
            _obtain(located if _verify(located, say) else locate(sources[role], role))
    say(f"{model} is ready.")


def resolve_mmproj(path: Path) -> Path:
    """The import of a vision tower's GGUF."""
    from clover_serve.convert.gguf import import_once  # these load MLX
    from clover_serve.convert.gguf.header import GgufFile

    if not path.is_file() or GgufFile.open(path).fields.get("general.architecture") != "clip":
        raise CloverError(f"{path} is not a vision tower's file. Give --mmproj the model's mmproj-*.gguf.")
    return import_once(path)


def locate(source: str, role: Role) -> Located:
    path = as_path(source)
    if source and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if not os.path.isfile(path if is_gguf(source) and not path.is_dir() else path / "config.json"):  # noqa: PTH113
            raise CloverError(
                f"{source} is not a folder with a config.json, nor a .gguf file. Give the {role}'s own folder or file."
            )
        return path
    if made := derived_folders().get(source):
        return locate(str(made), role)
    reference = Reference.parse(source)
    if reference is None or (source.endswith(".gguf") and not reference.quant):
        names = ", ".join(f"`{name}`" for name in (NAMED_MODELS if role == "model" else ["none"]))
        raise CloverError(
            f"There is no {role}, folder or file called '{source}'. "
            f"Give {names}, a folder, a .gguf file, or a Hugging Face repository as OWNER/NAME[:QUANT]."
        )
    receipt = Receipt.read(source)
    return receipt if receipt and receipt.whole else Download.look_up(source, reference, role)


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
        downloads, imports if same_disk(downloads[0].snapshot.folder, clover_home() / "imports") else 0
    )


def _obtain(located: Located) -> Path:
    if isinstance(located, Download):
        _check_disk(located)
        located = located.finish()
    path = located.entry if isinstance(located, Receipt) else located
    if path.is_dir():
        return path
    from clover_serve.convert.gguf import import_once  # loads MLX

    return import_once(path)


def _own_drafter(source: str, model: Path) -> Path | None:
    try:
        drafter = _obtain(locate(source, "drafter"))
    except CloverError as error:
        log.warning("Going on without the drafter, so replies will be slower. %s", error)
        return None
    if tuned := tuned_drafter(model, drafter):
        log.info("Using the tuned drafter in %s. For the published one, give --drafter %s.", tuned, source)
    return tuned or drafter


def _describe(located: Located) -> str:
    if isinstance(located, Path):
        return f"{located}, on this machine"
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
        present = [name for name in receipt.sizes if (receipt.folder / name).is_file()]
        for name in (wrong := discard_damaged(receipt, present)):
            say(f"{name} is not as published, and will be fetched again.")
        return not wrong
    if isinstance(located, Path) and located.is_dir():
        from clover_serve.weights.files import checked_header, weight_files  # loads MLX

        for path in weight_files(located):
            checked_header(path)
        names = checksums.listed(located).keys() & {path.name for path in located.iterdir() if path.is_file()}
        if names:
            say(f"Checking {len(names)} files against their listed checksums.")
        if wrong := checksums.damaged(located, sorted(names), {}):
            raise CloverError(
                f"In {located}, the checksum of {', '.join(wrong)} is not as listed. "
                "Unless you edited it, download or convert the model again."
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
