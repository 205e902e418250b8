"""A receipt for each download: which files of the Hugging Face cache it is made of.

It is written before the first byte, so that a part can be listed and removed, and marked complete after the last
check. While the files match a complete receipt, a start needs no network.
"""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from clover_serve.util.disk import file_size
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import data_folder
from clover_serve.util.json_fields import parse_json
from clover_serve.weights.index import is_below
from .names import is_gguf, is_weights

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    """The record of one download, finished or not."""

    source: str
    folder: Path  # a snapshot, named after its commit
    sizes: dict[str, int]
    hashes: dict[str, str] = field(default_factory=dict)  # the Hub's, which name the blobs
    borrowed: list[str] = field(default_factory=list)  # files that another program had put there
    complete: bool = True

    @classmethod
    def read(cls, source: str) -> "Receipt | None":
        """None if there is none, or if it is damaged."""
        try:
            values = parse_json(_path(source).read_bytes())
            if values.pop("format", FORMAT) > FORMAT:
                raise CloverError(
                    f"A newer clover-serve wrote {_path(source)}. Upgrade, or delete that file."
                )
            receipt = cls(**values | {"source": source, "folder": Path(values["folder"])})
            names = [*receipt.sizes.keys(), *receipt.hashes.values(), *receipt.borrowed]
            inside = all(map(is_below, [*names, *receipt.hashes])) and "\0" not in values["folder"]
            sized = all(type(size) is int and 0 <= size < 2**63 for size in receipt.sizes.values())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        return receipt if inside and sized and receipt.folder.parent.name == "snapshots" else None

    def write(self) -> None:
        try:
            with atomic_write(_path(self.source)) as file:
                file.write(
                    json.dumps({"format": FORMAT, **asdict(self)}, default=os.fspath, indent=2).encode()
                )
        except OSError as error:
            log.warning(
                "The next start will need the network (%s). Set CLOVER_HOME to a writable folder.", error
            )

    @property
    def ref(self) -> Path:
        """Our ref in the Hugging Face cache. `hf cache prune` deletes every revision that no ref names."""
        return self.folder.parent.parent / "refs" / "clover-serve" / self.folder.name

    def write_ref(self) -> None:
        """A ref to a missing snapshot would make the whole repository count as corrupt."""
        if self.folder.is_dir() and not file_size(self.ref):
            with suppress(OSError):  # then nobody can prune this cache either
                self.ref.parent.mkdir(parents=True, exist_ok=True)
                self.ref.write_text(self.folder.name)

    def delete(self) -> None:
        _path(self.source).unlink(missing_ok=True)

    @property
    def whole(self) -> bool:
        """Weights must have their size. The other files need only be there, as people edit them."""
        found = {name: file_size(self.folder / name) for name in self.sizes}
        return self.complete and all(
            size == self.sizes[name] if is_weights(name) else size
            for name, size in found.items()
            if self.sizes[name]
        )

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def entry(self) -> Path:
        """What is opened: the folder, or the first part of a GGUF."""
        return self.folder / min(filter(is_gguf, self.sizes), default="")

    @property
    def links(self) -> set[Path]:
        return {self.folder / name for name in self.sizes}

    @property
    def own_links(self) -> set[Path]:
        return self.links - {self.folder / name for name in self.borrowed}

    @property
    def blobs(self) -> dict[str, Path]:
        return {name: self.folder.parent.parent / "blobs" / digest for name, digest in self.hashes.items()}


def all_receipts() -> list[Receipt]:
    paths = sorted(data_folder("downloads").glob("*.json"))
    return [receipt for path in paths if (receipt := Receipt.read(unquote(path.stem)))]


def write_missing_refs() -> None:
    """Earlier releases wrote none."""
    for receipt in all_receipts():
        receipt.write_ref()


def _path(source: str) -> Path:
    return data_folder("downloads") / f"{quote(source, safe='@')}.json"
