"""The disk cache: restore points that outlive the server.

A file is named by a digest of the model and of all tokens up to its end, so finding one needs no index, and
conversations share the files of a common prefix. `END-DIGEST.rows` holds the keys and values of one whole
block. `END-DIGEST.point` holds a restore point, and the rows since the last whole block. Each is safetensors.
"""

import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Recurrent
from clover_serve.model.kv_cache import KVCache
from clover_serve.model.state import RestorePoint, SequenceState, int32
from clover_serve.weights.index import named_files_in
from .files import FileCache
from .prefix import Node, TokenIds

BLOCK_ROWS = 2048
POINT_NAME = re.compile(r"([1-9][0-9]{0,8})-[0-9a-f]+\.point")

Arrays = dict[str, mx.array]


def identity(folders: Iterable[Path | None], *settings: object) -> bytes:
    """All that a state depends on besides its tokens. Weights count as changed whenever their files are."""
    facts: list[object] = list(settings)
    for folder in filter(None, folders):
        facts.append((folder / "config.json").read_bytes().hex())
        below = (folder / name for name in named_files_in(folder) if "/" in name)
        for path in sorted([*folder.glob("*.safetensors"), *filter(Path.exists, below)]):
            status = path.stat()
            facts.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(json.dumps(facts).encode()).digest()


class DiskCache:
    """The prefix cache's restore points as files. It saves them between passes, a file at a time."""

    def __init__(self, file_cache: FileCache, identity: bytes) -> None:
        self.file_cache = file_cache
        self._identity = identity
        self._unsaved: list[Node] = []
        self._saving: Iterator[None] | None = None

    def load(self, tokens: TokenIds, beyond: int, state: SequenceState) -> RestorePoint | None:
        """The deepest point past `beyond` that opens whole. Its keys and values are then in the state's caches."""
        present = self.file_cache.names()
        lengths = {int(match[1]) for name in present if (match := POINT_NAME.fullmatch(name))}
        points = self._names(tokens, sorted(n for n in lengths if beyond < n <= tokens.size), "point")
        for length, name in reversed(points.items()):
            if name not in present:
                continue
            blocks = self._blocks(tokens[:length])
            if present.issuperset(blocks.values()) and (arrays := self._read_all(name, blocks, state)):
                self.file_cache.touch([name, *reversed(blocks.values())])
                return unpack(length, arrays)
            present &= self.file_cache.names()
        return None

    def save(self, nodes: list[Node]) -> None:
        self._unsaved += nodes

    @property
    def has_work(self) -> bool:
        return bool(self._unsaved or self._saving)

    def work(self) -> None:
        """Hand the writer one file, if it is free. So the copies in flight never take more than one file."""
        if self.has_work and not self.file_cache.busy:
            self._saving = self._saving or self._save(self._unsaved.pop())
            try:
                next(self._saving)
            except StopIteration:
                self._saving = None

    def close(self) -> None:
        while self.has_work:
            self.file_cache.wait()
            self.work()
        self.file_cache.close()

    def _save(self, node: Node) -> Iterator[None]:
        """The node may be evicted between any two files. A point is written last, so it is whole if it is there."""
        if (
            node.point is None
            or node.superseded
            or node.end * sum(layer.row_bytes for layer in node.rows) > self.file_cache.cap
        ):
            return
        tokens = np.concatenate([each.tokens for each in node.path()])
        [name], blocks = self._names(tokens, [node.end], "point").values(), self._blocks(tokens)
        present = self.file_cache.names()
        self.file_cache.touch(blocks.values())  # or making room for the new blocks could cost the old ones
        for end, block in blocks.items():
            if block not in present and node.point:
                self.file_cache.write(block, serialized(rows_between(node, end - BLOCK_ROWS, end)))
                yield
        if name not in present and node.point:
            self.file_cache.write(
                name, serialized(pack(node.point) | rows_between(node, max(blocks, default=0), node.end))
            )
        # A block is then always newer than all that needs it, and so outlasts it.
        self.file_cache.touch([name, *reversed(blocks.values())])

    def _read_all(self, name: str, blocks: dict[int, str], state: SequenceState) -> Arrays | None:
        arrays: Arrays = {}
        for index, file in enumerate([*blocks.values(), name]):
            if (payload := self.file_cache.read(file)) is None:
                return None
            arrays = cast(Arrays, mx.load(io.BytesIO(payload), format="safetensors"))
            for slot in range(len(state.caches)):
                if (rows := arrays.pop(f"rows.{slot}", None)) is not None:
                    state.write_rows(slot, KVCache(rows), index * BLOCK_ROWS)
            mx.eval(state.caches, arrays)
        return arrays

    def _blocks(self, tokens: TokenIds) -> dict[int, str]:
        return self._names(tokens, range(BLOCK_ROWS, tokens.size + 1, BLOCK_ROWS), "rows")

    def _names(self, tokens: TokenIds, ends: Iterable[int], kind: str) -> dict[int, str]:
        """`ends` rise, so the tokens are hashed once."""
        digest, start, names = hashlib.sha256(self._identity), 0, {}
        for end in ends:
            digest.update(tokens[start:end].astype("<i4").tobytes())
            names[end], start = f"{end}-{digest.hexdigest()[:40]}.{kind}", end
        return names


def rows_between(node: Node, start: int, end: int) -> Arrays:
    runs = [each for each in node.path() if max(each.start, start) < min(each.end, end)]
    return {
        f"rows.{slot}": KVCache.joined(
            [run.rows[slot].view(max(start - run.start, 0), end - run.start) for run in runs]
        ).array
        for slot in range(len(node.rows) if runs else 0)
    }


def pack(point: RestorePoint) -> Arrays:
    arrays = {"kept": int32(point.kept)} | {
        f"notes.{key}": array for key, array in point.drafter_state.items()
    }
    for slot, layer in enumerate(point.recurrent):
        arrays |= {f"memory.{slot}": layer.memory, f"tape.{slot}": layer.tape}
    return arrays


def unpack(length: int, arrays: Arrays) -> RestorePoint:
    layers = sum(key.startswith("memory.") for key in arrays)
    recurrent = [Recurrent(arrays[f"memory.{slot}"], arrays[f"tape.{slot}"]) for slot in range(layers)]
    drafter_state = {
        key.removeprefix("notes."): array for key, array in arrays.items() if key.startswith("notes.")
    }
    return RestorePoint(length, recurrent, int(arrays["kept"].sum()), drafter_state)


def serialized(arrays: Arrays) -> memoryview:
    buffer = io.BytesIO()
    mx.save_safetensors(buffer, arrays)
    return buffer.getbuffer()
