"""The disk cache: restore points that memory has no room for, or that must outlive the engine.

A record is named by a digest of the model and of all tokens up to its end, so finding one needs no index, and
conversations share the records of a common prefix. `END-DIGEST.rows` holds the keys and values of one whole
block. `END-DIGEST.point` holds a restore point, and the rows since the last whole block. Each is safetensors.
"""

import hashlib
import io
import json
import logging
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Recurrent
from clover_serve.model.kv_cache import KVBuffer, KVCache
from clover_serve.model.state import RestorePoint, int32
from clover_serve.util.home import path_before_migration
from clover_serve.weights.index import named_files_in
from .entry import TokenIds
from .files import Pieces, Store

log = logging.getLogger(__name__)

BLOCK_TOKENS = 2048
POINT_NAME = re.compile(r"([1-9][0-9]{0,8})-[0-9a-f]+\.point")
DTYPE_NAMES = {mx.float32: "F32", mx.float16: "F16", mx.bfloat16: "BF16", mx.int32: "I32", mx.uint32: "U32"}

Arrays = dict[str, mx.array]


def identity(folders: Iterable[Path | None], *settings: object) -> bytes:
    """All that a state depends on besides its tokens. Weights count as changed whenever their files are."""
    facts: list[object] = list(settings)
    for folder in filter(None, folders):
        facts.append((folder / "config.json").read_bytes().hex())
        below = (folder / name for name in named_files_in(folder) if "/" in name)
        for path in sorted([*folder.glob("*.safetensors"), *filter(Path.exists, below)]):
            status = path.stat()
            facts.append((str(path_before_migration(path.resolve())), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(json.dumps(facts).encode()).digest()


class Record:
    """Arrays on their way to a safetensors payload. It reads their memory in place, so any thread may finish it."""

    def __init__(self, arrays: Arrays) -> None:
        self._header: dict[str, object] = {}
        views, end = [], 0
        for key, array in arrays.items():
            start, end = end, end + array.nbytes
            self._header[key] = {
                "dtype": DTYPE_NAMES[array.dtype],
                "shape": array.shape,
                "data_offsets": (start, end),
            }
            views.append(array.view(mx.uint16 if array.itemsize == 2 else mx.uint32))  # numpy has no bfloat16
        mx.eval(views)
        self._views = [np.asarray(view) for view in views]

    def payload(self) -> Pieces:
        header = json.dumps(self._header).encode()
        data = (view.ravel().view(np.uint8).data for view in self._views)
        return [len(header).to_bytes(8, "little"), header, *data]


class DiskCache:
    """One model's restore points in a store. A thread of its own writes them, one point at a time."""

    def __init__(self, store: Store, identity: bytes) -> None:
        self.store = store
        self._identity = identity
        self._suspect: set[str] = set()  # not read again until they have been written again
        self._writer = ThreadPoolExecutor(1, "disk-cache")
        self._write: Future[None] | None = None

    @property
    def writing(self) -> bool:
        """True until `finish_write` has seen the write end."""
        return self._write is not None

    def finish_write(self, timeout: float | None) -> bool:
        """Wait that long for a write in progress. Returns whether one has ended."""
        if self._write is None or not (self._write.done() or wait([self._write], timeout).done):
            return False
        if error := self._write.exception():
            log.error("A restore point could not be written.", exc_info=error)
        self._write = None
        return True

    def close(self) -> None:
        self._writer.shutdown()

    def deepest(self, tokens: TokenIds, beyond: int, in_memory: int) -> int:
        """The length of the tokens' deepest point past `beyond`, or 0. Its blocks past `in_memory` must be here too."""
        present = self.store.names() - self._suspect
        lengths = {int(match[1]) for name in present if (match := POINT_NAME.fullmatch(name))}
        if not (lengths := {length for length in lengths if beyond < length <= tokens.size}):
            return 0
        missing = [
            end for end, name in self._blocks(tokens).items() if end > in_memory and name not in present
        ]
        points = self._names(tokens, sorted(n for n in lengths if not missing or n < missing[0]), "point")
        return max((length for length, name in points.items() if name in present), default=0)

    def load(self, tokens: TokenIds, in_memory: int, kv: KVBuffer) -> RestorePoint | None:
        """The point at the tokens' end. Its keys and values from `in_memory` on are written to `kv`."""
        name, blocks = self._point_name(tokens), self._blocks(tokens)
        records = [(end - BLOCK_TOKENS, block) for end, block in blocks.items() if end > in_memory]
        records.append((max(blocks, default=0), name))
        for index, (start, record) in enumerate(records):
            if (payload := self.store.read(record)) is None:
                # Whatever damaged it may have reached the later ones, and each would cost another miss.
                self._suspect.update(later for _, later in records[index:])
                return None
            arrays = cast(Arrays, mx.load(io.BytesIO(payload), format="safetensors"))
            for slot in range(len(kv.layers)):
                if (rows := arrays.pop(f"rows.{slot}", None)) is not None:
                    first = max(start, in_memory)
                    kv.write(slot, KVCache(rows).view(first - start, BLOCK_TOKENS), first)
            mx.eval(kv.layers, arrays)
        self.store.touch([name, *reversed(blocks.values())])
        return unpack(tokens.size, arrays)

    def save(self, tokens: TokenIds, point: RestorePoint, kv: KVBuffer, with_blocks: bool) -> None:
        """Start writing what the store lacks. With blocks, `kv` is read in place, and must not change meanwhile."""
        name, blocks = self._point_name(tokens), self._blocks(tokens)
        present, records = self.store.names() - self._suspect, {}
        for end, block in blocks.items() if with_blocks else ():
            if block not in present:
                records[block] = Record(rows_between(kv, end - BLOCK_TOKENS, end))
        if name not in present:
            rows = rows_between(kv, max(blocks, default=0), tokens.size)
            records[name] = Record(pack(point) | {key: mx.contiguous(array) for key, array in rows.items()})
        nbytes = point.nbytes + tokens.size * kv.token_bytes
        self._write = self._writer.submit(
            self._write_all, records, [name, *reversed(blocks.values())], nbytes
        )

    def _write_all(self, records: dict[str, Record], needed: list[str], nbytes: int) -> None:
        """A block is touched after all that needs it, and so outlasts it. Touching first spares the old blocks."""
        if nbytes > self.store.cap():
            return
        self.store.touch(needed)
        for name in list(records):
            if not self.store.write(name, records.pop(name).payload()):
                break
            self._suspect.discard(name)
        self.store.touch(needed)

    def _point_name(self, tokens: TokenIds) -> str:
        return self._names(tokens, [tokens.size], "point")[tokens.size]

    def _blocks(self, tokens: TokenIds) -> dict[int, str]:
        return self._names(tokens, range(BLOCK_TOKENS, tokens.size + 1, BLOCK_TOKENS), "rows")

    def _names(self, tokens: TokenIds, ends: Iterable[int], kind: str) -> dict[int, str]:
        """`ends` rise, so the tokens are hashed once."""
        digest, start, names = hashlib.sha256(self._identity), 0, {}
        for end in ends:
            digest.update(tokens[start:end].astype("<i4").tobytes())
            names[end], start = f"{end}-{digest.hexdigest()[:40]}.{kind}", end
        return names


def rows_between(kv: KVBuffer, start: int, end: int) -> Arrays:
    slots = range(len(kv.layers) if start < end else 0)
    return {f"rows.{slot}": KVCache.joined(kv.pieces(slot, start, end)).array for slot in slots}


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
