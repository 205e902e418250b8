"""Imports a GGUF or Ollama's tensors as a pack, finds earlier imports, and supplies what their sources lack."""

import hashlib
import json
import logging
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from clover_serve.convert.imports import (
    RECORD,
    all_imports,
    check_whole,
    home_folder,
    source_name,
    whole_imports,
)
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home
from clover_serve.util.json_fields import JsonFields, read_small
from clover_serve.weights.catalogue import CATALOGUE, identify
from . import hub
from .external import external_models, kind_of
from .names import Reference, name_key
from .ollama import Manifest, tensor_manifest
from .receipts import Receipt, all_receipts

log = logging.getLogger(__name__)

TEMPLATE, TOKENIZER = "chat_template.jinja", "tokenizer.json"


def imported(path: Path) -> Path:
    """The pack for a GGUF or for Ollama's manifest of tensors. It is made on first use."""
    if packs := [pack for pack in imports_of(path) if pack.suffix != ".incomplete"]:
        return check_whole(packs[0])
    if manifest := tensor_manifest(path):
        return import_manifest(manifest)
    from clover_serve.convert.gguf import import_once  # loads MLX

    return import_once(path, listed_name(path))


def import_manifest(manifest: Manifest, out: Path | None = None) -> Path:
    from clover_serve.convert.ollama_tensors import import_tensors  # loads MLX

    name = listed_name(manifest.path) or manifest.path.name
    out = out or home_folder(name, manifest.fingerprint, "default")
    log.info("Importing %s once. Its tensors are copied as they are.", name)
    import_tensors(manifest.layers("tensor"), manifest.layers("json"), out, name, manifest.fingerprint)
    return out


def listed_name(path: Path) -> str | None:
    """The name of the download, or of the other program's model, that a file belongs to."""
    names = {model.path: model.name for _, model in reversed(list(external_models()))}
    return (names | {receipt.entry: receipt.source for receipt in all_receipts()}).get(path)


def imports_of(path: Path) -> list[Path]:
    """Whole or not, and by any choice of width. The one in use comes first."""
    try:
        if not (path.is_file() and all_imports()):
            return []
        return all_imports(_fingerprint(path, path.stat().st_ctime_ns))
    except (CloverError, OSError):
        return []


@lru_cache(256)
def _fingerprint(path: Path, _changed: int) -> str:
    from clover_serve.convert.gguf.header import GgufFile  # loads MLX

    return (tensor_manifest(path) or GgufFile.open(path)).fingerprint


def import_named(name: str) -> Path | None:
    """The latest import of a source of that name, which may be gone."""
    return next(
        (pack for pack in whole_imports() if name_key(source_name(pack) or "") == name_key(name) != ""), None
    )


def missing_template(pack: Path, download: bool = True) -> Path | None:
    """The chat template for an import that has none: Clover's GGUFs lack it, and so may Ollama's models."""
    if not _import_record(pack) or (pack / TEMPLATE).exists():
        return None
    row = CATALOGUE["clover"] if _is_clover(pack) else identify(pack)
    if not row or JsonFields.read_optional(pack / "tokenizer_config.json").get("chat_template"):
        return None
    reference = Reference.parse(row.pack.source)
    assert reference
    path = clover_home() / "templates" / f"{reference.revision}.jinja"
    if (receipt := Receipt.read(row.pack.source)) and (receipt.folder / TEMPLATE).is_file():
        path = receipt.folder / TEMPLATE
    try:
        if not path.is_file() or not path.stat().st_size:
            if not download:
                raise CloverError("`clover-serve pull` fetches it.")
            data = hub.read_file(reference.repo, reference.revision, TEMPLATE)
            with atomic_write(path) as file:
                file.write(data)
    except (CloverError, OSError) as error:
        log.warning("The import has no chat template, and its model's could not be fetched. %s", error)
        return None
    log.info("The import has no chat template. Using that of %s.", row.pack.source)
    return path


def mend_tokenizer(pack: Path) -> None:
    """Migrates an import of Clover from the first release, which split words Qwen's way. An edited file stays."""
    if not (record := _import_record(pack)) or not _is_clover(pack):
        return
    from clover_serve.convert.gguf.vocabulary import CLOVER_WORDS, QWEN_WORDS  # loads MLX

    wrong, right = (json.dumps(pattern).encode() for pattern in (QWEN_WORDS, CLOVER_WORDS))
    files, data = record.section("files"), read_small(pack / TOKENIZER)
    edited = hashlib.sha256(data).hexdigest() != files.section(TOKENIZER).get("sha256")
    if edited or wrong not in data:
        return
    fault = "split Hindi, Thai and Arabic into other tokens than Clover's own"
    data = data.replace(wrong, right)
    entry = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    listing = json.dumps({**record.values, "files": {**files.values, TOKENIZER: entry}}, indent=2)
    try:
        for name, contents in ((TOKENIZER, data), (RECORD, f"{listing}\n".encode())):
            with atomic_write(pack / name) as file:
                file.write(contents)
    except OSError as error:
        log.warning("%s will %s, as it cannot be mended: %s.", pack / TOKENIZER, fault, error.strerror)
    else:
        log.info("Mended the tokenizer of an earlier import, which %s.", fault)


def _import_record(pack: Path) -> JsonFields | None:
    """The conversion.json of a pack that was imported."""
    with suppress(CloverError):
        if (record := JsonFields.read(pack / RECORD)).get("import_format"):
            return record
    return None


def _is_clover(pack: Path) -> bool:
    return kind_of(pack) == "clover_moe"
