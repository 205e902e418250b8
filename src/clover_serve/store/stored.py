"""The models that can be served with no download."""

from dataclasses import dataclass
from pathlib import Path

from .damage import damage_in
from .external import find_in_ollama
from .imports import import_named
from .inventory import model_entries
from .names import NAMED_MODELS, name_key


@dataclass(frozen=True)
class StoredModel:
    """A model that is on this machine."""

    name: str
    path: Path  # its folder, or the file that has yet to be imported
    other_name: str | None = None  # what was typed for it, if it is served under another name


def stored_models() -> list[StoredModel]:
    """Those that are whole, by the names that `clover-serve list` shows."""
    return [model for model in _listed_models() if not damage_in(model.path)]


def find_stored(name: str) -> StoredModel | None:
    """The model that `list` shows under this name, in any case, with or without `:latest`. It may be damaged."""
    key = name_key(name)
    if not (key in NAMED_MODELS or "/" in key or import_named(name) or find_in_ollama(name, "model")):
        return None  # quickly, for a name such as gpt-5
    return next((model for model in _listed_models() if name_key(model.name) == key), None)


def _listed_models() -> list[StoredModel]:
    return [StoredModel(entry.name, model.absolute()) for entry in model_entries() if (model := entry.model)]
