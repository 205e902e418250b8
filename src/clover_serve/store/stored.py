"""The models that can be served with no download."""

from dataclasses import dataclass
from pathlib import Path

from .external import external_models, find_external
from .inventory import derived_folders
from .names import DRAFTER_FILE, NAMED_MODELS
from .receipts import all_receipts


@dataclass(frozen=True)
class StoredModel:
    """A model that is whole on this machine."""

    name: str
    path: Path  # its folder, or its GGUF file
    other_name: str | None = None  # what was typed for it, if it is served under another name


def stored_models() -> list[StoredModel]:
    """By the names that `clover-serve list` shows."""
    downloads = {receipt.source: receipt.entry for receipt in all_receipts() if receipt.whole}
    paths = {}
    for name, (source, _) in NAMED_MODELS.items():
        if name == "demo":
            paths[name] = Path(source)
        elif source in downloads:
            paths[name] = downloads.pop(source)
        elif external := find_external(source, "model"):
            paths[name] = external.path
    paths |= {name: path for name, path in (downloads | derived_folders()).items() if _is_a_model(path)}
    for role, model in external_models():
        if role == "model" and model.path not in paths.values():
            paths.setdefault(model.name, model.path)
    return [StoredModel(name, path.absolute()) for name, path in paths.items()]


def _is_a_model(path: Path) -> bool:
    """Drafters and vision towers are stored as models are, but have no tokenizer."""
    if path.is_dir():
        return (path / "tokenizer.json").is_file() and path.suffix != ".incomplete"
    return not (DRAFTER_FILE.search(path.name) or "mmproj" in path.name.lower())
