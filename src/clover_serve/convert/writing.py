"""Writes a pack of sharded safetensors, a slice at a time.

Every tensor's place is known before any is computed. The pack grows in `NAME.incomplete`, beside a journal of
the pieces that are done, and takes its own name in one step at the end.
"""

import errno
import hashlib
import json
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from clover_serve.util.disk import amount, free_space, sha256
from clover_serve.util.errors import CloverError
from clover_serve.util.files import locked
from clover_serve.util.json_fields import parse_json
from clover_serve.weights.index import INDEX
from .imports import RECORD
from .quantize import FloatType, rounded

FORMAT = 1
JOURNAL, LOCK = "journal.jsonl", "journal.lock"
SHARD_BYTES = 5 * 2**30
HEADER_BYTES = 2**14  # headers are padded to a multiple of a Mac's page
DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "U32": "<u4", "U8": "u1"}


class TensorSpec(NamedTuple):
    """A tensor's type, from DTYPES, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize


@dataclass
class Piece:
    """Tensors that are made together. A piece stays in one shard, and is the most that a kill can cost.

    `rows` yields the next values of some of the tensors, in row-major order, until all are full. Floats are
    rounded to the tensor's type; uint16 for a BF16 tensor is taken as raw bits. `rows` may put JSON values in
    `stats`, which are restored when an earlier process made the piece.
    """

    specs: dict[str, TensorSpec]
    rows: Callable[[], Iterable[Mapping[str, NDArray[Any]]]]
    stats: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())


def affine_specs(
    module: str, shape: Sequence[int], bits: int, group_size: int, stored: FloatType = "BF16"
) -> dict[str, TensorSpec]:
    *outer, width = shape
    per_group = TensorSpec(stored, (*outer, width // group_size))
    weight = TensorSpec("U32", (*outer, width * bits // 32))
    return {f"{module}.weight": weight, f"{module}.scales": per_group, f"{module}.biases": per_group}


def write_pack(
    out: Path,
    pieces: Sequence[Piece],
    files: Mapping[str, bytes],
    record: Mapping[str, Any],
    findings: Callable[[], Mapping[str, Any]] = dict,
    label: str = "Writing",
) -> None:
    """Write the pieces, the small `files` (config.json among them), the index and conversion.json.

    `record` must identify the source and the recipe, since work is resumed only under an equal one. It goes
    into conversion.json, with what `findings` returns once all pieces are done and with each file's checksum.
    """
    out = out.absolute()
    shards = _shards(pieces)
    plan = json.dumps(
        [FORMAT, record, [(name, shard.header.decode("latin-1")) for name, shard in shards.items()]]
    )
    size = sum(shard.nbytes for shard in shards.values()) + sum(map(len, files.values()))
    with _explained(out):
        check_destination(out, size)
        work = work_folder(out)
        with _journal(work, hashlib.sha256(plan.encode()).hexdigest()) as (journal, done):
            _write_shards(work, shards, journal, done, label)
            _write_the_rest(work, shards, files, {**record, **findings()})
            work.rename(out)  # fails, and replaces nothing, if a file or a folder with files has appeared
            (out / JOURNAL).unlink()
            (out / LOCK).unlink()


def work_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.incomplete")


def check_destination(out: Path, size: int) -> None:
    """Refuse now what would fail at the end. `out` is absolute, and may be an empty folder."""
    with _explained(out):
        if os.path.lexists(out):
            plain = out.is_dir() and not (out.is_symlink() or out.is_mount() or out.samefile("."))
            if not plain or any(out.iterdir()):
                raise CloverError(f"{out} already exists, and is never overwritten. Name a new folder.")
        work = work_folder(out)
        written = sum(path.stat().st_blocks * 512 for path in work.glob("*.safetensors"))
        disk, free = free_space(work)
    if free < size - written:
        raise CloverError(
            f"{out} needs {amount(size - written)} of disk space and {disk} has {amount(free)} free. "
            "Free some, or write to a larger disk."
        )


class _Shard:
    """The layout of one safetensors file: its header, and where each tensor starts."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        specs = [item for piece in pieces for item in piece.specs.items()]
        ends = list(accumulate(spec.nbytes for _, spec in specs))
        entries = {
            name: {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [end - spec.nbytes, end]}
            for (name, spec), end in zip(specs, ends, strict=True)
        }
        text = json.dumps({"__metadata__": {"format": "mlx"}, **entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % HEADER_BYTES)
        self.pieces = pieces
        self.header = len(text).to_bytes(8, "little") + text
        self.starts = {
            name: len(self.header) + end - spec.nbytes for (name, spec), end in zip(specs, ends, strict=True)
        }
        self.nbytes = len(self.header) + ends[-1]


def _shards(pieces: Sequence[Piece]) -> dict[str, _Shard]:
    runs: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if not runs or piece.nbytes > room:
            runs.append([])
            room = SHARD_BYTES
        runs[-1].append(piece)
        room -= piece.nbytes
    return {f"model-{n:05}-of-{len(runs):05}.safetensors": _Shard(run) for n, run in enumerate(runs, 1)}


@contextmanager
def _journal(work: Path, plan: str) -> Iterator[tuple[IO[bytes], dict[str, Any]]]:
    """The journal, locked, and its entries by piece. Its first line names the plan."""
    if os.path.lexists(work) and not (work / JOURNAL).is_file() and (work.is_file() or any(work.iterdir())):
        raise CloverError(f"{work} is in the way. Move it, or name another folder.")
    work.mkdir(parents=True, exist_ok=True)
    busy = f"Another process is writing {work}. Wait for it to finish."
    with (work / JOURNAL).open("a+b", buffering=0) as journal, locked(work / LOCK, busy):
        journal.seek(0)
        first, *lines = journal.read().split(b"\n")
        heading, done = json.dumps({"format": FORMAT, "plan": plan}).encode(), {}
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):  # a kill can cut a line short
                entry = parse_json(line)
                done[entry["piece"]] = entry["crc"], dict(entry["notes"])
        if first != heading:
            if done:
                raise CloverError(
                    f"{work} holds unfinished work on another source or recipe, or other calibration text. "
                    "Repeat that command to finish it, or delete the folder."
                )
            for stale in work.glob("model-*.safetensors"):
                stale.unlink()
            journal.truncate(0)
            journal.write(heading)
        yield journal, done


def _write_shards(
    work: Path, shards: Mapping[str, _Shard], journal: IO[bytes], done: Mapping[str, Any], label: str
) -> None:
    total = sum(piece.nbytes for shard in shards.values() for piece in shard.pieces)
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=interval, delay=0.5) as bar:
        for name, shard in shards.items():
            (work / name).touch()
            with (work / name).open("r+b") as file:
                file.write(shard.header)
                for piece in shard.pieces:
                    key = next(iter(piece.specs))
                    crc, stats = done.get(key, (None, {}))
                    if crc is not None and crc == _crc(file, shard.starts[key], piece.nbytes):
                        piece.stats.update(stats)
                        bar.update(piece.nbytes)
                        continue
                    _write_piece(file, piece, shard.starts, bar.update)
                    crc = _crc(file, shard.starts[key], piece.nbytes)
                    journal.write(
                        b"\n" + json.dumps({"piece": key, "crc": crc, "notes": piece.stats}).encode()
                    )
                file.truncate(shard.nbytes)
                os.fsync(file.fileno())


def _write_piece(
    file: IO[bytes], piece: Piece, starts: Mapping[str, int], advance: Callable[[int], object]
) -> None:
    filled = dict.fromkeys(piece.specs, 0)
    for arrays in piece.rows():
        for name, array in arrays.items():
            data = _encoded(array, piece.specs[name].dtype)
            file.seek(starts[name] + filled[name])
            file.write(data.data)
            filled[name] += data.nbytes
            advance(data.nbytes)
    if wrong := [name for name, spec in piece.specs.items() if filled[name] != spec.nbytes]:
        raise AssertionError(f"{wrong[0]} was given {filled[wrong[0]]} bytes for {piece.specs[wrong[0]]}")


def _encoded(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    flat = np.ascontiguousarray(array).reshape(-1)
    if dtype == "BF16" and flat.dtype.kind == "f":
        return (rounded(flat.astype(np.float32, copy=False), "BF16").view(np.uint32) >> 16).astype("<u2")
    return flat.astype(DTYPES[dtype], casting="same_kind" if flat.dtype.kind == "f" else "equiv", copy=False)


def _crc(file: IO[bytes], start: int, size: int) -> int:
    file.seek(start)
    crc = 0
    while chunk := file.read(min(size, 2**24)):
        crc, size = zlib.crc32(chunk, crc), size - len(chunk)
    return crc


def _write_the_rest(
    work: Path, shards: Mapping[str, _Shard], files: Mapping[str, bytes], record: Mapping[str, Any]
) -> None:
    places = {tensor: name for name, shard in shards.items() for tensor in shard.starts}
    total = sum(shard.nbytes - len(shard.header) for shard in shards.values())
    small = {
        INDEX: as_json({"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}),
        **files,
    }
    sums = {name: {"size": shard.nbytes, "sha256": sha256(work / name)} for name, shard in shards.items()}
    sums |= {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in small.items()
    }
    small[RECORD] = as_json({"format": FORMAT, **record, "files": dict(sorted(sums.items()))})
    for name in sorted(small, key="config.json".__eq__):  # last, as it is what makes a folder a model
        with (work / name).open("wb") as file:
            file.write(small[name])
            file.flush()
            os.fsync(file.fileno())


def as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


@contextmanager
def _explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        step = "Free some space" if full else "Check the folder"
        raise CloverError(
            f"Cannot write {out}: {error.strerror or error}. {step}, then run the same command to carry on."
        ) from error
