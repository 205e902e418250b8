"""Reads single experts from any layout that the loader takes, to the very bytes that it would have made."""

import re
from collections import defaultdict
from itertools import islice
from pathlib import Path

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Matrix
from clover_serve.model.layers import Moe
from clover_serve.weights.exports import from_export
from clover_serve.weights.index import weight_files
from clover_serve.weights.target import PREFIX, build_mlp
from clover_serve.weights.tensors import Tensors
from .cache import Bytes, ExpertBuffers, copy_entry, host_rows
from .extents import Extent, OpenFile, Read, ReaderPool

EXPERT_TENSOR = re.compile(r"layers\.(\d+)\.mlp\.(experts\.\d+|experts|switch_mlp|shared_expert)\.(.+)")
TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32, "F64": mx.float64}
TYPES |= {"U32": mx.uint32, "I32": mx.int32, "I64": mx.int64}
"""Whatever else the loader lets through, it takes as bytes."""

CONVERTED_AT_ONCE = 16

ExpertExtents = dict[str, Extent]
"""Tensors by the end of their names, such as `up_proj.scales`."""


class ExpertFiles:
    """An index of where each layer's expert tensors lie in a folder's files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.readers = ReaderPool()
        self.layers: dict[int, dict[str, ExpertExtents]] = defaultdict(dict)
        for path in weight_files(folder):
            for name, extent in OpenFile(path).tensors():
                if match := EXPERT_TENSOR.fullmatch(PREFIX.sub("", name)):
                    self.layers[int(match[1])].setdefault(match[2], {})[match[3]] = extent


class ExpertReader:
    """Reads one layer's experts. `moe` is that layer as the loader built it, with its banks unread."""

    def __init__(self, files: ExpertFiles, layer: int, moe: Moe, dtype: mx.Dtype) -> None:
        self._readers, self._folder, self._dtype = files.readers, files.folder, dtype
        self._width, self._hidden = moe.down.in_features, moe.down.out_features
        count = moe.down.weight.shape[0]
        self._modules = [stored_expert(files.layers[layer], id_, moe.experts) for id_ in range(count)]
        self._runs = [runs_as_stored(module, moe) for module in self._modules]
        # FP4's row scales are made by the loader, and are small. They stay, by their place in an entry.
        arrays = [*moe.gate_up.arrays, *moe.down.arrays]
        self._kept: dict[int, Bytes] = {
            place: host_rows(array)
            for place, array in enumerate(arrays)
            if array is moe.gate_up.row_scales or array is moe.down.row_scales
        }

    def __call__(self, entries: dict[int, ExpertBuffers]) -> None:
        reads: list[Read] = []
        for expert, entry in entries.items():
            for place, offset, extent in self._runs[expert]:
                reads.append((extent, entry[place][offset : offset + extent.nbytes]))
            for place, rows in self._kept.items():
                entry[place][:] = rows[expert]
        self._readers.read(reads)
        others = (expert for expert in entries if not self._runs[expert])
        while some := {expert: entries[expert] for expert in islice(others, CONVERTED_AT_ONCE)}:
            self._convert(some)

    def _convert(self, entries: dict[int, ExpertBuffers]) -> None:
        """Have the loader make the experts again, as they change type or format on the way."""
        reads = {
            f"{expert}.{name}": (extent, np.empty(extent.nbytes, np.uint8))
            for expert in entries
            for name, extent in self._modules[expert].items()
        }
        self._readers.read(list(reads.values()))
        arrays = {
            name: mx.array(data).view(stored_type(extent)).reshape(extent.shape)
            for name, (extent, data) in reads.items()
        }
        tensors = Tensors(self._folder, from_export(arrays), self._dtype)
        mlps = [build_mlp(tensors, str(expert), self._width, self._hidden) for expert in entries]
        made = [
            [mx.contiguous(array)[None] for array in mlp.gate_up.arrays + mlp.down.arrays] for mlp in mlps
        ]
        mx.eval(made)
        for entry, parts in zip(entries.values(), made, strict=True):
            copy_entry(entry, [host_rows(part)[0] for part in parts])


def stored_type(extent: Extent) -> mx.Dtype:
    return TYPES.get(extent.dtype, mx.uint8)


def stored_expert(modules: dict[str, ExpertExtents], expert: int, experts: int) -> ExpertExtents:
    """Its tensors, as if it were stored on its own. The shared expert follows the others."""
    if own := modules.get("shared_expert" if expert == experts else f"experts.{expert}"):
        return own
    module = {
        name: extent.part(expert, extent.shape[1:], experts) if extent.shape[:1] == (experts,) else extent
        for name, extent in (modules.get("switch_mlp") or modules["experts"]).items()
    }
    if joined := module.get("gate_up_proj"):
        gate, up = (joined.part(half, (joined.shape[0] // 2, joined.shape[1]), 2) for half in range(2))
        return {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": module["down_proj"]}
    return module


def runs_as_stored(module: ExpertExtents, moe: Moe) -> list[tuple[int, int, Extent]]:
    """Where each tensor goes: which part of an entry, and how far in. Empty if the loader changes any."""
    runs, first = [], 0
    for matrix, projections in ((moe.gate_up, ("gate", "up")), (moe.down, ("down",))):
        for place, (suffix, array) in enumerate(zip(suffixes(matrix), matrix.arrays, strict=False), first):
            size = array.nbytes // array.shape[0] // len(projections)
            for index, projection in enumerate(projections):
                extent = module.get(f"{projection}_proj.{suffix}")
                if suffix == "scales" and not extent:
                    extent = module.get(f"{projection}_proj.weight_scale")  # ModelOpt's name
                is_fp4 = matrix.row_scales is not None  # its codes may be stored as bytes or as words
                if not extent or extent.nbytes != size or not (is_fp4 or stored_type(extent) == array.dtype):
                    return []
                runs.append((place, index * size, extent))
        first += len(matrix.arrays)
    return runs


def suffixes(matrix: Matrix) -> tuple[str, ...]:
    return ("weight", "scales", "biases") if matrix.row_scales is None else ("weight", "scales")
