"""Reads a checkpoint's tensors a slice at a time. MLX and safetensors would each read or map a whole one."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import AGAIN, checked_header
from clover_serve.weights.index import weight_files
from .quantize import Floats
from .writing import DTYPES

SLICE = 2**23  # values at a time, in whole rows


@dataclass(frozen=True)
class SourceTensor:
    """A tensor in a file, or a run of its rows."""

    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]

    def split(self, count: int) -> list["SourceTensor"]:
        """Into equal runs of rows, with the leading axes taken as one."""
        rows, width = math.prod(self.shape[:-1]) // count, self.shape[-1]
        size = rows * width * np.dtype(DTYPES[self.dtype]).itemsize
        return [
            SourceTensor(self.path, self.start + n * size, self.dtype, (rows, width)) for n in range(count)
        ]

    def slices(self, values: int | None = None) -> Iterator[NDArray[Any]]:
        """Flat and as stored, with bf16 as its bits."""
        total, dtype = math.prod(self.shape), np.dtype(DTYPES[self.dtype])
        width = math.prod(self.shape[-1:])
        step = max((values or SLICE) // width, 1) * width
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                for done in range(0, total, step):
                    count = min(step, total - done)
                    yield np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
        except (OSError, ValueError) as error:
            raise CloverError(
                f"Reading {self.path} failed ({error}). Check it, then run the same command."
            ) from None

    def floats(self) -> Iterator[Floats]:
        """Some rows at a time."""
        for values in self.slices():
            rows = values.reshape(-1, self.shape[-1])
            if self.dtype == "BF16":
                yield np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
            else:
                yield rows.astype(np.float32)

    def matrix(self) -> Floats:
        return np.concatenate(list(self.floats()))

    def take(self, rows: NDArray[np.intp]) -> Floats:
        """Those rows of a matrix, which is never held whole."""
        taken, start = np.empty((len(rows), self.shape[-1]), np.float32), 0
        for values in self.floats():
            here = (start <= rows) & (rows < start + len(values))
            taken[here] = values[rows[here] - start]
            start += len(values)
        return taken


def stored_tensors(folder: Path) -> dict[str, SourceTensor]:
    """A quantized matrix is one AffineTensor, under the name of its codes."""
    tensors = {name: tensor for path in weight_files(folder) for name, tensor in tensors_in(path).items()}
    formats = JsonFields.read(folder / "config.json").section("quantization")
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        own = formats.section(module) if isinstance(formats.get(module), dict) else formats
        codes, scales, biases = (
            tensors.pop(f"{module}.{part}", None) for part in ("weight", "scales", "biases")
        )
        if not (codes and scales and biases and own.get("group_size")):
            raise not_convertible(folder)
        tensors[f"{module}.weight"] = matrix = AffineTensor.of(
            codes, scales, biases, own.integer("group_size")
        )
        own.require(own.get("bits") == matrix.bits, "bits", f"{matrix.bits}, as {module} has")
    if any(tensor.dtype.startswith("U") for tensor in tensors.values()):
        raise not_convertible(folder)
    return tensors


def not_convertible(folder: Path) -> CloverError:
    return CloverError(
        f"{folder} is already quantized, in another format than MLX's affine one. "
        "Serve it as it is, or give the bf16 checkpoint."
    )


def tensors_in(path: Path) -> dict[str, SourceTensor]:
    tensors, header = {}, checked_header(path)
    for name, entry in json.loads(header).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in DTYPES:
            raise CloverError(
                f"{path} is already quantized: {name!r} holds {entry['dtype']}. Give the bf16 checkpoint."
            )
        if not math.prod(entry["shape"]):
            raise CloverError(f"{path}: tensor {name!r} is empty. {AGAIN}")
        start = 8 + len(header) + entry["data_offsets"][0]
        tensors[name] = SourceTensor(path, start, entry["dtype"], tuple(entry["shape"]))
    return tensors


@dataclass(frozen=True)
class AffineTensor(SourceTensor):
    """A matrix in MLX's affine format. `shape` and `dtype` are those of its values, which `floats` decodes."""

    codes: SourceTensor
    scales: SourceTensor
    biases: SourceTensor

    @classmethod
    def of(
        cls, codes: SourceTensor, scales: SourceTensor, biases: SourceTensor, group_size: int
    ) -> "AffineTensor":
        shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
        return cls(codes.path, codes.start, scales.dtype, shape, codes, scales, biases)

    @property
    def bits(self) -> int:
        return 32 * self.codes.shape[-1] // self.shape[-1]

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def split(self, count: int) -> list[SourceTensor]:
        runs = zip(self.codes.split(count), self.scales.split(count), self.biases.split(count), strict=True)
        return [AffineTensor.of(codes, scales, biases, self.group_size) for codes, scales, biases in runs]

    def floats(self) -> Iterator[Floats]:
        scales, biases, start = self.scales.matrix(), self.biases.matrix(), 0
        for words in self.codes.slices(SLICE * self.bits // 32):
            codes = words.reshape(-1, self.codes.shape[-1])
            rows, start = slice(start, start + len(codes)), start + len(codes)
            arrays = mx.array(codes), mx.array(scales[rows]), mx.array(biases[rows])
            yield np.array(mx.dequantize(*arrays, self.group_size, self.bits))
