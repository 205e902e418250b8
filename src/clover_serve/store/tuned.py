"""The drafters that `tune-drafter` has installed, one for each pair of a model and its base drafter.

A pair is known by what its files hold, not by where they lie, so moving a folder loses nothing.
"""

import json
import logging
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open

from clover_serve.util.disk import fingerprint
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import data_folder
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.index import weight_files

log = logging.getLogger(__name__)

FORMAT = 1
RECORD, CONFIG, WEIGHTS = "tuning.json", "config.json", "model.safetensors"


def tuned_drafter(model: Path, drafter: Path) -> Path | None:
    """The installed drafter that was tuned from `drafter` for `model`. A faulty one never stops a start."""
    try:
        if not any(data_folder("tuned").glob(f"*/{RECORD}")):
            return None
        folder = tuned_folder(model, drafter)
        if not (folder / RECORD).exists():
            return None
    except OSError:
        return None  # loading the pair will say what is wrong with it
    try:
        if JsonFields.read(folder / RECORD).get("format") != FORMAT:
            raise ValueError("another version of clover-serve wrote it")
        if _outline(folder) != _outline(drafter):
            raise ValueError("its config or its tensors are not those of the drafter that it was tuned from")
    except (CloverError, OSError, ValueError, SafetensorError) as error:
        log.warning("Ignoring the tuned drafter in %s (%s). Delete it, or tune again.", folder, error)
        return None
    return folder


def _outline(drafter: Path) -> object:
    """What tuning leaves as it is: the config, and the tensors' shapes."""
    shapes = []
    for path in weight_files(drafter):
        with safe_open(path, framework="numpy") as file:
            shapes += [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 (it is no dict)
    return JsonFields.read(drafter / CONFIG).values, sorted(shapes)


def tuned_folder(model: Path, drafter: Path) -> Path:
    """Where the pair's tuned drafter belongs. One that is tuned further stays where it is."""
    prefix, root = f"{fingerprint(model)}-", data_folder("tuned")
    if drafter.parent.resolve() == root.resolve() and drafter.name.startswith(prefix):
        return root / drafter.name
    return root / (prefix + fingerprint(drafter))


def install(built: Path, folder: Path, scores: dict[str, float]) -> None:
    """Copy a drafter's files into `folder`. Each write is atomic, and the record makes a first one visible."""
    (built / RECORD).write_text(json.dumps({"format": FORMAT, **scores}, indent=2) + "\n")
    for name in (CONFIG, WEIGHTS, RECORD):
        with (built / name).open("rb") as source, atomic_write(folder / name) as file:
            shutil.copyfileobj(source, file)
