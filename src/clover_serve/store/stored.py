"""The models that can be served with no download."""

from dataclasses import dataclass
from pathlib import Path

from .damage import damage_in
from .external import MODEL_KINDS, external_models, find_external, find_in_ollama, kind_of
from .inventory import derived_folders
from .names import DRAFTER_FILE, NAMED_MODELS, name_key
from .receipts import all_receipts


@dataclass(frozen=True)
class StoredModel:
    """A model that is on this machine."""

    name: str
    path: Path  # its folder, or its GGUF file
    other_name: str | None = None  # what was typed for it, if it is served under another name


def stored_models() -> list[StoredModel]:
    """Those that are whole, by the names that `clover-serve list` shows."""
    return [model for model in _listed_models() if not damage_in(model.path)]


def find_stored(name: str) -> StoredModel | None:
    """The model that `list` shows under this name, in any case and with or without `:latest`. It may be damaged.

    It is quick for a name such as `gpt-5`, as only a name with a slash can be a repository's or an import's.
    """
    key = name_key(name)
    if key in NAMED_MODELS or "/" in key:
        return next((model for model in _listed_models() if name_key(model.name) == key), None)
    found = find_in_ollama(name, "model")
    return StoredModel(found.name, found.path) if found and kind_of(found.path) in MODEL_KINDS else None


def _listed_models() -> list[StoredModel]:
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
