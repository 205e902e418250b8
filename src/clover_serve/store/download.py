"""One download, from the Hub's listing to a complete receipt."""

import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from clover_serve.util.disk import amount, file_size, free_space
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import data_folder
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.formats import require_known_format
from clover_serve.weights.index import INDEX, named_files
from . import checksums, hub
from .names import Reference, Role, is_gguf, is_weights
from .receipts import Receipt, all_receipts

if TYPE_CHECKING:
    from clover_serve.convert.gguf import Import

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A download that has yet to finish. `source` is the name that asked for it."""

    source: str
    snapshot: hub.Snapshot

    @classmethod
    def look_up(cls, source: str, reference: Reference, role: Role) -> "Download":
        """One that has begun stays at its commit, even if the branch has moved."""
        begun = Receipt.read(source)
        revision = begun.folder.name if begun else reference.revision

        def choose(names: list[str], commit: str) -> list[str]:
            chosen = reference.choose(names, role)
            below = {name for name in names if "/" in name and name.endswith(".safetensors")}
            if not (below and "config.json" in chosen):
                return chosen

            def read(name: str) -> JsonFields:
                return JsonFields.parse(
                    hub.read_file(reference.repo, commit, name), f"{reference.repo}/{name}"
                )

            return chosen + sorted(
                below & named_files(read("config.json"), read(INDEX) if INDEX in names else None)
            )

        return cls(source, hub.look_up(reference.repo, revision, choose))

    def begin(self) -> Receipt:
        """Fetch all but the weights, which is enough to refuse a model that cannot be used."""
        files = self.snapshot.files
        # Links are listed first: another start writes its receipt before it makes any.
        present = [file for file in files if file.link.exists()]
        ours = {link for receipt in all_receipts() for link in receipt.own_links}
        receipt = Receipt(
            self.source,
            self.snapshot.folder,
            sizes={file.name: file.size for file in files},
            hashes={file.name: file.blob.name for file in files},
            borrowed=[file.name for file in present if file.link not in ours],
            complete=False,
        )
        receipt.write()
        _keep_other_revisions_edits(receipt)
        self._fetch(receipt, lambda name: not is_weights(name))
        checksums.check_listing(self.snapshot.repo, receipt.folder, receipt.hashes)
        return receipt

    @cached_property
    def gguf(self) -> "Import | None":
        """The import that a GGUF will need, or a refusal of it. Only its header is read, and nothing is stored."""
        parts = {
            Path(self.snapshot.repo, file.name): file for file in self.snapshot.files if is_gguf(file.name)
        }
        if not any(file.bytes_on_disk < file.size for file in parts.values()):
            return None
        from clover_serve.convert.gguf import Import  # these load MLX
        from clover_serve.convert.gguf.header import GgufFile, parse_header

        def read_part(path: Path) -> GgufFile:
            if not (file := parts.get(path)):
                raise CloverError(f"The Hub has no {path}. Choose another of the repository's files.")
            return hub.read_start(self.snapshot.repo, file.url, partial(parse_header, path, file.size))

        return Import(GgufFile.open(min(parts), read_part))

    @property
    def pack_size(self) -> int:
        """The bytes of what will be served."""
        return self.gguf.size("default") if self.gguf else self.snapshot.size

    def is_dense(self) -> bool:
        """Only a model's config or header tells, so that is fetched."""
        if self.gguf:
            return self.gguf.contents.config.get("model_type") == "qwen3_5"
        config = self.begin().folder / "config.json"
        return config.is_file() and b'"num_experts"' not in config.read_bytes()

    def finish(self) -> Receipt:
        receipt = replace(self.begin(), complete=True)
        if "config.json" in receipt.sizes:
            require_known_format(JsonFields.read(receipt.folder / "config.json"), self.snapshot.repo)
        self._fetch(receipt, is_weights)
        receipt.write()
        return receipt

    def _fetch(self, receipt: Receipt, wanted: Callable[[str], bool]) -> None:
        edited = edited_files(receipt)
        files = tuple(file for file in self.snapshot.files if wanted(file.name) and file.name not in edited)
        discard_damaged(receipt, [f.name for f in files if f.link.exists() and not is_weights(f.name)])
        ours = tuple(file for file in files if file.name not in receipt.borrowed)
        checked = [f for f in ours if checksums.SHA256.fullmatch(f.blob.name) and f.bytes_on_disk < f.size]
        hub.download(replace(self.snapshot, files=ours))
        receipt.write_ref()
        if wrong := discard_damaged(receipt, [file.name for file in files if file not in checked]):
            raise CloverError(f"{wrong[0]} was damaged and is discarded. Run the same command again.")


def edited_files(receipt: Receipt) -> list[str]:
    """The small files that the user has changed. They are never fetched again."""
    return [
        name
        for name, hub_hash in receipt.hashes.items()
        if not is_weights(name)
        and file_size(path := receipt.folder / name)
        and not checksums.is_as_published(path, hub_hash)
        and checksums.is_readable(path)
    ]


def _keep_other_revisions_edits(new: Receipt) -> None:
    """An edit made through a link is in the blob, which another revision may share. It gets a file of its own."""
    for other in all_receipts():
        if other.folder.parent == new.folder.parent and other.folder != new.folder:
            for name in edited_files(other):
                if (link := other.folder / name).is_symlink() and other.blobs[name] in new.blobs.values():
                    data = link.read_bytes()
                    with atomic_write(link) as file:
                        file.write(data)


def discard_damaged(receipt: Receipt, names: Iterable[str]) -> list[str]:
    """Returns those that it deleted. Another program's files stay, with a warning or, for weights, an error."""
    sized = {name: file_size(receipt.folder / name) == receipt.sizes[name] for name in names}
    wrong = [name for name in sized if not sized[name]]
    wrong += checksums.damaged(receipt.folder, filter(sized.get, sized), receipt.hashes)
    for name in [name for name in wrong if name in receipt.borrowed]:
        message = f"{receipt.folder / name} is not as published, but another program fetched it, so it stays."
        if is_weights(name):
            raise CloverError(f"{message} `hf download --force-download` would fetch it again.")
        log.warning("%s", message)
        wrong.remove(name)
    for name in wrong:
        link = receipt.folder / name
        if not is_weights(name) and file_size(link):  # it may be an edit with a slip in it
            (copy := data_folder("replaced") / receipt.folder.name / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            log.warning("%s is damaged. A copy of it is in %s.", name, shutil.copyfile(link, copy))
        link.resolve().unlink(missing_ok=True)
        link.unlink(missing_ok=True)
    return wrong


def check_disk(downloads: list[Download], more: int = 0) -> str:
    """Refuses what will not fit, or says that it will. `more` is what will then be made on the same disk."""
    needed = more + sum(download.snapshot.bytes_missing for download in downloads)
    disk, free = free_space(downloads[0].snapshot.folder)
    if free < needed:
        raise CloverError(
            f"{downloads[0].snapshot.repo} needs {amount(needed)} of disk space and {disk} has "
            f"{amount(free)} free. Free some, or set HF_HUB_CACHE to a folder on a larger disk."
        )
    return f"It needs {amount(needed)} of disk space, and {disk} has {amount(free)} free."
