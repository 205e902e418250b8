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
from .receipts import all_receipts

HUB_CACHE, LM_STUDIO, OLLAMA = "Hugging Face", "LM Studio", "Ollama"

MODEL_KINDS = ("clover_moe", "qwen3_5_moe", "qwen3_5", "qwen35moe")
DRAFTER_KINDS = ("dflash", "dflash-draft", "qwen3_5_mtp")
"""As a config.json or a GGUF names them."""

ARCHITECTURE = re.compile(rb"general\.architecture\x08\0\0\0(?P<length>.)\0{7}", re.DOTALL)
OLLAMA_LAYER = "application/vnd.ollama.image."
OLLAMA_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


@dataclass(frozen=True)
class ExternalModel:
    """A model or a drafter that another program keeps. `name` is what `--model` takes."""

    name: str
    holder: str
    path: Path  # a folder, or a GGUF's first part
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
    for model in (*(model for copy in _repositories() for model in copy.models()), *_ollama_models("model")):
        if model.path not in ours and (kind := kind_of(model.path)) in (*MODEL_KINDS, *DRAFTER_KINDS):
            yield "model" if kind in MODEL_KINDS else "drafter", model


def find_external(source: str, role: Role, hub_cache: bool = True) -> ExternalModel | None:
    """The copy that spares a download of `source`.

    LM Studio's is of an unknown commit. It serves for a named model's pinned one, but not for one that a user asks for.
    """
    if reference := Reference.parse(source):
        pinned = any(source in pair for pair in NAMED_MODELS.values())
        ours = {receipt.entry for receipt in all_receipts()}
        for copy in _repositories():
            fits = reference.revision in copy.revisions or (pinned and copy.holder == LM_STUDIO)
            wanted = (
                fits
                and copy.repo.lower() == reference.repo.lower()
                and (hub_cache or copy.holder != HUB_CACHE)
            )
            if wanted and (model := copy.take(reference.quant, role)) and model.path not in ours:
                return model
    return find_in_ollama(source, "model")


def find_in_ollama(name: str, layer: str) -> ExternalModel | None:
    """`layer` is `model`, or `projector` for a vision tower that is kept apart."""
    return next((model for model in _ollama_models(layer) if name_key(model.name) == name_key(name)), None)


def kind_of(path: Path) -> str | None:
    """A folder's model type, or a GGUF's architecture. That comes early, and a whole header takes seconds to read."""
    with suppress(CloverError, OSError):
        if path.is_dir():
            config = JsonFields.read(path / "config.json")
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


def _repositories() -> Iterator[LocalRepository]:
    for snapshot in _below(Path(constants.HF_HUB_CACHE).absolute(), "models--*/snapshots/*/"):
        storage = snapshot.parent.parent
        refs = [ref.name for ref in _below(storage / "refs", "*") if _text_in(ref) == snapshot.name]
        repo = storage.name.removeprefix("models--").replace("--", "/", 1)
        yield LocalRepository(repo, HUB_CACHE, snapshot, (snapshot.name, *refs))
    for root in _lm_studio_roots():
        for folder in _below(root, "*/*/"):
            yield LocalRepository(f"{folder.parent.name}/{folder.name}", LM_STUDIO, folder)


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


def _ollama_models(layer: str) -> Iterator[ExternalModel]:
    usual = [Path.home() / ".ollama" / "models", Path("/usr/share/ollama/.ollama/models")]
    for root in [as_path(chosen)] if (chosen := os.environ.get("OLLAMA_MODELS")) else usual:
        for manifest in _below(root / "manifests", "*/*/*/*"):
            name = f"{manifest.parent.relative_to(root / 'manifests').as_posix()}:{manifest.name}"
            name = re.sub(r"^registry\.ollama\.ai/(library/)?", "", name)
            with suppress(CloverError):
                for entry in JsonFields.read(manifest).sections("layers"):
                    digest = OLLAMA_DIGEST.fullmatch(str(entry.get("digest")))
                    if digest and entry.get("mediaType") == OLLAMA_LAYER + layer:
                        blob = root / "blobs" / f"sha256-{digest[1]}"
                        if (size := file_size(blob)) and size == entry.get("size", size):
                            yield ExternalModel(name, OLLAMA, blob, (blob,))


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
