"""Strict access to a checkpoint: each tensor is taken once, with the shape that the config implies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TypeVar

import mlx.core as mx
from tqdm import tqdm

from clover_serve.kernels.operands import Matrix
from clover_serve.util.errors import CloverError
from .files import AGAIN

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
MINIFLOATS = ((4, 16), (4, 32), (8, 32))
"""The bits and the group size of NVFP4, MXFP4 and MXFP8."""

SECOND_SCALES = {"weight_scale_2": 1, "global_scale": 6 * 448}
"""The names of NVFP4's second scale, ModelOpt's and mlx-lm's, and what each stores for a multiplier of 1."""

Built = TypeVar("Built")
Found = TypeVar("Found")


@dataclass
class LoadStage:
    """What is read in one step: stored arrays, and the weights that are made of them."""

    stored: dict[str, mx.array]
    built: list[mx.array]


class Tensors:
    """A checkpoint's tensors, by name. A network is built whole before any is read, so faults show first."""

    def __init__(self, folder: Path, arrays: dict[str, mx.array], dtype: mx.Dtype) -> None:
        self.folder = folder
        self.arrays = arrays
        self.dtype = dtype
        self._taken: dict[str, mx.array] = {}
        self._stages: list[LoadStage] = []

    def take(self, name: str, *shapes: tuple[int, ...]) -> mx.array:
        """A tensor of floats that has one of the shapes, as stored."""
        array = self._pop(name)
        if array.shape not in shapes:
            raise self.fault(
                f"tensor {name} has shape {list(array.shape)}, not the config's {list(shapes[0])}"
            )
        if not mx.issubdtype(array.dtype, mx.floating):
            raise self.fault(f"tensor {name} holds {array.dtype}, not floats")
        return array

    def float32(self, name: str, *shape: int) -> mx.array:
        return self.take(name, shape).astype(mx.float32)

    def matrix(self, module: str, *shape: int) -> Matrix:
        """A module is quantized if it has scales. Its width and group size follow from the shapes."""
        if f"{module}.scales" not in self.arrays:
            return Matrix(self.narrowed(self.take(f"{module}.weight", shape)))
        if self.arrays[f"{module}.scales"].dtype == mx.uint8:
            return self.minifloat_matrix(module, *shape)
        *outer, width = shape
        weight = self._pop(f"{module}.weight")
        widths = {(*outer, width * bits // 32): bits for bits in AFFINE_BITS}
        if weight.dtype != mx.uint32 or weight.shape not in widths:
            raise self.fault(
                f"tensor {module}.weight, of shape {list(weight.shape)}, does not pack {list(shape)}"
            )
        groups = {(*outer, width // size): size for size in AFFINE_GROUPS if width % size == 0}
        scales = self.take(f"{module}.scales", *(groups or [shape]))
        biases = self.take(f"{module}.biases", scales.shape).astype(scales.dtype)
        return Matrix(
            weight, self.narrowed(scales), self.narrowed(biases), widths[weight.shape], groups[scales.shape]
        )

    def minifloat_matrix(self, module: str, *shape: int) -> Matrix:
        *outer, rows, width = shape
        weight, scales = self._pop(f"{module}.weight"), self._pop(f"{module}.scales")
        forms = {
            ((*outer, rows, width * bits // 32), (*outer, rows, width // size)): (bits, size)
            for bits, size in MINIFLOATS
        }
        if weight.dtype != mx.uint32 or width % 32 or (weight.shape, scales.shape) not in forms:
            raise self.fault(f"the tensors of {module} do not pack {list(shape)} as NVFP4, MXFP4 or MXFP8")
        second = mx.array(1.0)
        for name, unit in SECOND_SCALES.items():
            if f"{module}.{name}" in self.arrays:
                second = self.take(f"{module}.{name}", tuple(outer), (), (1,)).astype(mx.float32) / unit
                break
        row_scales = mx.contiguous(
            mx.broadcast_to(second[..., None, None] if outer else second, (*outer, rows, 1))
        )
        return Matrix(weight, scales, None, *forms[weight.shape, scales.shape], row_scales)

    def narrowed(self, array: mx.array) -> mx.array:
        """In a 16-bit compute type. For float32 it stays as stored, as products widen it exactly."""
        return array if self.dtype == mx.float32 else array.astype(self.dtype)

    def stage(self, built: Built) -> Built:
        """Note that the tensors taken since the last stage went into `built`."""
        self._stages.append(LoadStage(self._taken, list(arrays_in(built))))
        self._taken = {}
        return built

    def finish(self) -> None:
        if self.arrays:
            more = f" and {len(self.arrays) - 1} more" if len(self.arrays) > 1 else ""
            raise self.fault(
                f"unknown tensor {min(self.arrays)!r}{more}, which config.json does not account for"
            )

    def leave_unread(self, named: Callable[[str], bool], built: list[mx.array]) -> None:
        """Have `read` pass over some stored tensors, and the weights that were built of them."""
        unwanted = set(map(id, built))
        for stage in self._stages:
            stage.stored = {name: array for name, array in stage.stored.items() if not named(name)}
            stage.built = [array for array in stage.built if id(array) not in unwanted]

    def read(self, label: str) -> None:
        """Read stage by stage, so that only one layer at a time is held both as stored and as built."""
        total = sum(array.nbytes for stage in self._stages for array in stage.stored.values())
        with tqdm(
            total=total, desc=label, unit="B", unit_scale=True, delay=0.5, disable=not total
        ) as progress:
            for stage in self._stages:
                size = sum(array.nbytes for array in stage.stored.values())
                try:
                    mx.eval(stage.stored)  # apart, so that the GPU never waits for the disk and times out
                except RuntimeError as error:
                    raise CloverError(f"{self.folder}: reading failed ({error}). {AGAIN}") from None
                stage.stored.clear()
                mx.eval(stage.built)
                progress.update(size)
        mx.clear_cache()

    def fault(self, cause: str) -> CloverError:
        return CloverError(
            f"{self.folder}: {cause}. Its files are whole, but not in a layout that clover-serve reads. "
            "If none was edited or left out, use another release of this model."
        )

    def _pop(self, name: str) -> mx.array:
        if name not in self.arrays:
            raise self.fault(f"tensor {name} is missing")
        self._taken[name] = self.arrays.pop(name)
        return self._taken[name]


def arrays_in(value: object) -> Iterator[mx.array]:
    return instances_in(value, mx.array)


def instances_in(value: object, kind: type[Found]) -> Iterator[Found]:
    """All of that kind in nested dataclasses, lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from instances_in(getattr(value, field.name), kind)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from instances_in(item, kind)
