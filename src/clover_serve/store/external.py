"""The models that other programs keep: the Hugging Face cache, LM Studio and Ollama. They are only ever read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from clover_serve.util.disk import as_path, file_size
from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text
from clover_serve.util.json_fields import JsonFields, read_small
from clover_serve.weights.index import weight_files
from .names import GGUF_FILE, NAMED_MODELS, Reference, Role, is_gguf, name_key
from .ollama import Manifest, manifest_paths, tensor_manifest
from .receipts import all_receipts

HUB_CACHE, LM_STUDIO, OLLAMA = "Hugging Face", "LM Studio", "Ollama"

MODEL_KINDS = ("clover_moe", "qwen3_5_moe", "qwen3_5", "qwen35moe", "qwen35")
DRAFTER_KINDS = ("dflash", "dflash-draft", "qwen3_5_mtp")
"""As a config.json or a GGUF names them."""

ARCHITECTURE = re.compile(rb"general\.architecture\x08\0\0\0(?P<length>.)\0{7}", re.DOTALL)


@dataclass(frozen=True)
class ExternalModel:
    """A model or a drafter that another program keeps. `name` is what `--model` takes."""

    name: str
    holder: str
    path: Path  # a folder, a GGUF's first part, or Ollama's manifest of tensors
    files: tuple[Path, ...]  # of weights

    @property
    def size(self) -> int:
        return sum(file_size(path) or 0 for path in self.files)


@dataclass(frozen=True)
class LocalRepository:
    """Another program's copy of some of a repository's files."""

    repo: str
    holder: str
    folder: Path
    revisions: tuple[str, ...] = ("main",)  # LM Studio does not note the commit

    def names(self) -> list[str]:
        return sorted(
            path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()
        )

    def take(self, quant: str | None, role: Role) -> ExternalModel | None:
        """What `REPO[:QUANT]` asks for, if all of it is here."""
        revision = "" if "main" in self.revisions else f"@{self.revisions[0]}"
        name = f"{self.repo}{f':{quant}' if quant else ''}{revision}"
        with suppress(CloverError, OSError):
            chosen = Reference(self.repo, quant, "main").choose(self.names(), role)
            if parts := tuple(self.folder / part for part in chosen if is_gguf(part)):
                return ExternalModel(name, self.holder, parts[0], parts)
            files = tuple(weight_files(self.folder))
            if all(map(Path.is_file, files)) and (
                kind_of(self.folder) in DRAFTER_KINDS or self._can_chat(chosen)
            ):
                return ExternalModel(name, self.holder, self.folder, files)
        return None

    def _can_chat(self, names: list[str]) -> bool:
        """A program may have fetched only the files that it reads. The Hub then adds the rest."""
        templated = {"chat_template.jinja", "chat_template.json"}.intersection(names)
        settings = self.folder / "tokenizer_config.json"
        return "tokenizer.json" in names and bool(
            templated or JsonFields.read_optional(settings).get("chat_template")
        )

    def models(self) -> Iterator[ExternalModel]:
        stems = {match["stem"] for name in self.names() if (match := GGUF_FILE.fullmatch(name))}
        quants = [None] * (self.folder / "config.json").is_file() + sorted(stems)
        found = (self.take(quant, "model") for quant in quants)
        yield from {model.path: model for model in found if model}.values()


def external_models() -> Iterator[tuple[Role, ExternalModel]]:
    """All of this family."""
    ours = {receipt.entry for receipt in all_receipts()}
    in_ollama = (_ollama_model(name, path, "model") for name, path in manifest_paths().items())
    for model in (*(model for copy in _repositories() for model in copy.models()), *filter(None, in_ollama)):
        if model.path not in ours and (kind := kind_of(model.path)) in (*MODEL_KINDS, *DRAFTER_KINDS):
            yield "model" if kind in MODEL_KINDS else "drafter", model


def find_external(source: str, role: Role, hub_cache: bool = True) -> ExternalModel | None:
    """The copy that spares a download of `source`.

    LM Studio's is of an unknown commit. It serves for a named model's pinned one, but not for one that a user asks for.
    """
    if reference := Reference.parse(source):
        pinned = any(
            source == each.source for row in NAMED_MODELS.values() for each in (row.pack, row.drafter) if each
        )
        for copy in _repositories(reference.repo):
            fits = reference.revision in copy.revisions or (pinned and copy.holder == LM_STUDIO)
            model = (
                copy.take(reference.quant, role) if fits and (hub_cache or copy.holder != HUB_CACHE) else None
            )
            if model and all(model.path != receipt.entry for receipt in all_receipts()):
                return model
    return find_in_ollama(source, "model")


def find_in_ollama(name: str, layer: str) -> ExternalModel | None:
    """`layer` is `model`, or `projector` for a vision tower that is kept apart."""
    for own_name, path in manifest_paths().items():
        if name_key(own_name) == name_key(name):
            return _ollama_model(own_name, path, layer)
    return None


def kind_of(path: Path) -> str | None:
    """The model type of a folder or of Ollama's manifest, or a GGUF's architecture, which comes early in its header."""
    with suppress(CloverError, OSError, KeyError):
        manifest = tensor_manifest(path)
        if manifest or path.is_dir():
            config = JsonFields.read(
                manifest.layers("json")["config.json"] if manifest else path / "config.json"
            )
            return (
                "dflash"
                if config.get("dflash_config")
                else str(config.get("model_type")).removesuffix("_text")
            )
        with path.open("rb") as file:
            start = file.read(2**20)
        if start.startswith(b"GGUF") and (match := ARCHITECTURE.search(start)):
            return start[match.end() :][: ord(match["length"])].decode(errors="replace")
    return None


def _repositories(only: str | None = None) -> Iterator[LocalRepository]:
    """All, or the copies of one repository."""

    def is_wanted(repo: str) -> bool:
        return only is None or repo.lower() == only.lower()

    for storage in _below(Path(constants.HF_HUB_CACHE).absolute(), "models--*"):
        if is_wanted(repo := storage.name.removeprefix("models--").replace("--", "/", 1)):
            for snapshot in _below(storage, "snapshots/*/"):
                refs = [ref.name for ref in _below(storage / "refs", "*") if _text_in(ref) == snapshot.name]
                yield LocalRepository(repo, HUB_CACHE, snapshot, (snapshot.name, *refs))
    for root in _lm_studio_roots():
        for folder in _below(root, "*/*/"):
            if is_wanted(repo := f"{folder.parent.name}/{folder.name}"):
                yield LocalRepository(repo, LM_STUDIO, folder)


def _lm_studio_roots() -> list[Path]:
    """Its home may have been moved, and so may its models."""
    moved = _text_in(Path.home() / ".lmstudio-home-pointer")
    homes = [
        *([as_path(moved)] if moved else []),
        Path.home() / ".lmstudio",
        Path.home() / ".cache" / "lm-studio",
    ]
    roots = [home / "models" for home in homes]
    for home in homes:
        with suppress(CloverError, ValueError):
            if (
                isinstance(chosen := JsonFields.read(home / "settings.json").get("downloadsFolder"), str)
                and chosen
            ):
                roots.append(as_path(chosen))
    return list({os.path.realpath(root): root for root in roots if "\0" not in str(root)}.values())


def _ollama_model(name: str, path: Path, layer: str) -> ExternalModel | None:
    """Its MLX tensors if it has both forms, as their import loses nothing."""
    with suppress(CloverError):
        variants = list(Manifest.read(path).variants())
        for manifest in variants if layer == "model" else ():
            if tensors := manifest.layers("tensor"):
                return ExternalModel(name, OLLAMA, manifest.path, tuple(tensors.values()))
        for blob in (blob for manifest in variants for blob in manifest.layers(layer).values()):
            return ExternalModel(name, OLLAMA, blob, (blob,))
    return None


def _below(root: Path, pattern: str) -> list[Path]:
    """Another program's folder may be absent or closed to us."""
    try:
        return sorted(root.glob(pattern))
    except (OSError, ValueError):
        return []


def _text_in(path: Path) -> str:
    try:
        return as_text(read_small(path), errors="replace").strip()
    except CloverError:
        return ""
