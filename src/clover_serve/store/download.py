"""One download, from the Hub's listing to a complete receipt."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from clover_serve.util.disk import amount, file_size, free_space
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.formats import require_known_format
from clover_serve.weights.index import INDEX, named_files
from . import checksums, hub
from .names import Reference, Role, is_weights
from .receipts import Receipt, all_receipts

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
        self._fetch(receipt, lambda name: not is_weights(name))
        checksums.check_listing(self.snapshot.repo, receipt.folder, receipt.hashes)
        return receipt

    def finish(self) -> Receipt:
        receipt = replace(self.begin(), complete=True)
        if "config.json" in receipt.sizes:
            require_known_format(JsonFields.read(receipt.folder / "config.json"), self.snapshot.repo)
        self._fetch(receipt, is_weights)
        receipt.write()
        return receipt

    def _fetch(self, receipt: Receipt, wanted: Callable[[str], bool]) -> None:
        files = tuple(file for file in self.snapshot.files if wanted(file.name))
        ours = tuple(file for file in files if file.name not in receipt.borrowed)
        checked = [f for f in ours if checksums.SHA256.fullmatch(f.blob.name) and f.bytes_on_disk < f.size]
        hub.download(replace(self.snapshot, files=ours))
        if wrong := discard_damaged(receipt, [file.name for file in files if file not in checked]):
            raise CloverError(f"{wrong[0]} was damaged and is discarded. Run the same command again.")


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
