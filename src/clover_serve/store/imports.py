"""Brings the pack of a Clover GGUF into line with Clover's own repository: its chat template, and its tokenizer."""

import hashlib
import json
import logging
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home, data_folder
from clover_serve.util.json_fields import JsonFields, read_small
from . import hub
from .names import NAMED_MODELS
from .receipts import Receipt

log = logging.getLogger(__name__)

RECORD, TEMPLATE, TOKENIZER = "conversion.json", "chat_template.jinja", "tokenizer.json"


def missing_template(pack: Path, download: bool = True) -> Path | None:
    """Clover's chat template, if the pack is of a Clover GGUF that had none, as the published ones do not."""
    if (pack / TEMPLATE).exists() or not _clover_record(pack):
        return None
    source, _ = NAMED_MODELS["clover"]
    repo, _, commit = source.partition("@")
    path = clover_home() / "templates" / f"{commit}.jinja"
    if (receipt := Receipt.read(source)) and (receipt.folder / TEMPLATE).is_file():
        path = receipt.folder / TEMPLATE
    try:
        if not path.is_file() or not path.stat().st_size:
            if not download:
                raise CloverError("`clover-serve pull` fetches it.")
            data = hub.read_file(repo, commit, TEMPLATE)
            with atomic_write(path) as file:
                file.write(data)
    except (CloverError, OSError) as error:
        log.warning("The GGUF has no chat template, and Clover's could not be fetched. %s", error)
        return None
    log.info("The GGUF has no chat template. Using Clover's own, from %s at %s.", repo, commit[:12])
    return path


def mend_tokenizer(pack: Path) -> None:
    """The first release gave Clover's imports Qwen's way to split words. A pack outside the store is only flagged."""
    if not (record := _clover_record(pack)):
        return
    from clover_serve.convert.gguf.vocabulary import CLOVER_WORDS, QWEN_WORDS  # loads MLX

    wrong, right = (json.dumps(pattern).encode() for pattern in (QWEN_WORDS, CLOVER_WORDS))
    files, data = record.section("files"), read_small(pack / TOKENIZER)
    edited = hashlib.sha256(data).hexdigest() != files.section(TOKENIZER).get("sha256")
    if edited or wrong not in data:
        return
    fault = "split Hindi, Thai and Arabic into other tokens than Clover's own"
    if pack.parent.resolve() == data_folder("imports").resolve():
        data = data.replace(wrong, right)
        entry = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        listing = json.dumps({**record.values, "files": {**files.values, TOKENIZER: entry}}, indent=2)
        try:
            for name, contents in ((TOKENIZER, data), (RECORD, f"{listing}\n".encode())):
                with atomic_write(pack / name) as file:
                    file.write(contents)
        except OSError as error:
            log.warning("Cannot mend %s: %s.", pack / TOKENIZER, error.strerror)
        else:
            log.info("Mended the tokenizer of an earlier import, which %s.", fault)
            return
    log.warning(
        "%s will %s. Replace it with Clover's tokenizer.json, or import again.", pack / TOKENIZER, fault
    )


def _clover_record(pack: Path) -> JsonFields | None:
    """The conversion.json of a pack that was imported from a Clover GGUF."""
    try:
        record, config = (JsonFields.read(pack / name) for name in (RECORD, "config.json"))
    except CloverError:
        return None
    return record if record.get("import_format") and config.get("model_type") == "clover_moe" else None
