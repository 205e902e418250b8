"""What MLX's Metal back end launches for a primitive, beyond the primitive's own kernel.

The extras are copies of inputs whose layout a kernel cannot read, and second passes. The rules follow the
source of MLX 0.32.2, but attention's are those of 0.32.5, and all are for an M5 Max where chips differ. Layouts
are followed with NumPy views that have strides but no memory.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

Shape = tuple[int, ...]

RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
VIEWS = RESHAPES | {
    *("AsStrided", "Broadcast", "BroadcastAxes", "Contiguous", "Copy", "CustomTransforms", "Depends"),
    *("NumberOfElements", "Slice", "Split", "StopGradient", "Transpose", "View"),
}
_UPDATES = {"SliceUpdate", "DynamicSliceUpdate", "Scatter", "ScatterAxis"}
_SORTS = {"Sort", "ArgSort", "Partition", "ArgPartition"}
_KEEPS_LAYOUT = {
    *("Abs", "Add", "AsType", "Cos", "Divide", "Exp", "Log", "Log1p", "Maximum", "Minimum", "Multiply"),
    *("Negative", "RMSNorm", "Scan", "Sigmoid", "Sin", "Softmax", "Sqrt", "Square", "Subtract", "Tanh"),
}


@dataclass(frozen=True)
class Operand:
    layout: np.ndarray  # one byte per element; never read
    itemsize: int
    reusable: bool  # nothing else reads its buffer, so a primitive may write there
    sliced: bool  # its buffer is larger than it is

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def in_rows(self) -> bool:
        return self.layout.flags.c_contiguous

    @property
    def gapless(self) -> bool:
        """MLX's `contiguous` flag: axes may be permuted or broadcast."""
        axes = zip(self.layout.strides, self.shape, strict=True)
        axes = [(stride, size) for stride, size in axes if stride and size > 1]
        return sum(stride * (size - 1) for stride, size in axes) + 1 == math.prod(size for _, size in axes)


@dataclass(frozen=True)
class Node:
    name: str
    arguments: Sequence[Any]
    inputs: Sequence[Operand]
    shapes: Sequence[Shape]  # of its outputs


def row_major(shape: Shape) -> np.ndarray:
    return _strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _strided(shape: Shape, strides: Sequence[int]) -> np.ndarray:
    return as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)


def output_layouts(node: Node) -> list[np.ndarray]:
    if node.name in VIEWS and not copies(node):
        return [_view(node, index) for index in range(len(node.shapes))]
    if node.name in _KEEPS_LAYOUT:
        arrays = [x for x in node.inputs if any(x.layout.strides) and x.shape == node.shapes[0]]
        if len(arrays) == 1 and arrays[0].gapless and not copies(node):
            return [arrays[0].layout]
    if node.name == "ScaledDotProductAttention" and node.shapes[0][2] > 8:
        batch, heads, rows, dim = node.shapes[0]
        return [row_major((batch, rows, heads, dim)).swapaxes(1, 2)]
    return [row_major(shape) for shape in node.shapes]


def _view(node: Node, index: int) -> np.ndarray:
    source, shape = node.inputs[0].layout, node.shapes[index]
    match node.name:
        case name if name in RESHAPES:
            return source.reshape(shape, copy=False)
        case "Broadcast":
            return np.broadcast_to(source, shape)
        case "Transpose":
            return source.transpose(node.arguments[0])
        case "Slice":
            return _strided(shape, np.multiply(source.strides, node.arguments[2]))
        case "AsStrided":
            return _strided(shape, node.arguments[1])
        case "View" if shape != source.shape:
            outer = [stride * shape[-1] // source.shape[-1] for stride in source.strides[:-1]]
            return _strided(shape, [*outer, 1])
        case "Depends":
            return node.inputs[index].layout
        case "NumberOfElements":
            return row_major(shape)
    return _strided(shape, source.strides)


def extra_launches(node: Node) -> Counter[str]:
    return +Counter({node.name: _further_passes(node), f"copy for {node.name}": copies(node)})


def copies(node: Node) -> int:
    if not node.inputs:
        return 0
    x = node.inputs[0]
    match node.name:
        case name if name in RESHAPES:
            try:
                x.layout.reshape(node.shapes[0], copy=False)
            except ValueError:
                return 1
        case "Contiguous":
            return int(x.sliced or not x.in_rows)
        case "View":
            narrows = node.shapes[0] > x.shape and x.layout.strides[-1] == 1
            return int(not (node.shapes[0] == x.shape or narrows or x.in_rows))
        case name if name in _UPDATES:
            return int(not (x.reusable and x.in_rows))
        case "CustomKernel" | "Convolution" | "GatedDeltaUpdate" | "Quantize" | "Dequantize":
            return sum(not operand.in_rows for operand in node.inputs)
        case "QuantizedMatmul":
            return sum(not _has_dense_matrices(operand) for operand in node.inputs)
        case "GatherQMM":
            return sum(not _has_dense_matrices(operand) for operand in node.inputs[:-2])
        case "Matmul" | "AddMM" | "GatherMM":
            return sum(1 not in operand.layout.strides[-2:] for operand in node.inputs[:2])
        case "RMSNorm" | "LayerNorm":
            return int(not (x.gapless and _has_dense_matrices(x)))
        case "Softmax" | "LogSumExp":
            return int(not (x.gapless and x.layout.strides[-1] == 1))
        case "Scan":
            return int(not (x.gapless and x.layout.strides[node.arguments[1]]))
        case "Reduce":
            return int(not x.gapless and all(x.layout.strides[axis] != 1 for axis in node.arguments[1]))
        case "RoPE":
            if node.arguments[0] < x.shape[-1]:  # turned in place, in a copy if need be
                return int(not (x.reusable and x.in_rows))
            return int(
                not (x.in_rows or math.prod(x.shape[:-3]) == 1 or x.layout.swapaxes(1, 2).flags.c_contiguous)
            )
        case "ScaledDotProductAttention":
            if x.shape[2] <= 8 and not (x.in_rows or x.layout.swapaxes(1, 2).flags.c_contiguous):
                return 1
    return 0


def _has_dense_matrices(x: Operand) -> bool:
    return _strided(x.shape[-2:], x.layout.strides[-2:]).flags.c_contiguous


def _further_passes(node: Node) -> int:
    match node.name:
        case "Concatenate":
            return sum(operand.layout.size > 0 for operand in node.inputs) - 1
        case "DynamicSlice" | "DynamicSliceUpdate" | "Pad":  # the offset is computed, or the border filled
            return 1
        case name if name in _SORTS:
            x = node.inputs[0]
            blocks = math.ceil(x.shape[node.arguments[-1]] / (2048 if x.itemsize <= 4 else 1024))
            return 2 * math.ceil(math.log2(blocks)) + 1 if blocks > 1 else 0  # rounds of merging, then a copy
        case "Reduce":
            return int(_reduces_twice(node.inputs[0], node.arguments[1]))
        case "ScaledDotProductAttention":
            queries, keys = node.inputs[:2]
            if is_vector_attention(queries.shape, keys.shape):
                return int(keys.shape[2] >= 1024)
            return int(queries.shape[2] <= 8)  # the splits of the keys are merged
        case "Matmul" | "AddMM":
            *batch, rows, columns = node.shapes[0]
            depth, longer = node.inputs[0].shape[-1], max(rows, columns)
            deep = depth >= 3 * longer or (longer <= 1024 and depth > 2 * longer)
            return int(deep and math.prod(batch) == 1 and min(rows, columns) > 1)
        case "QuantizedMatmul":
            return int(_splits_depth(node))
    return 0


def is_vector_attention(queries: Shape, keys: Shape) -> bool:
    """Whether MLX's vector kernel takes it. At Clover's heads that is 1 to 4 rows."""
    return queries[2] <= 8 and queries[2] * queries[1] // keys[1] <= 32


def _reduces_twice(x: Operand, axes: Sequence[int]) -> bool:
    length = math.prod(x.shape[axis] for axis in axes)
    if len(axes) == len(x.shape):
        return length > 4096
    along_rows = any(x.layout.strides[axis] == 1 for axis in axes)
    return not along_rows and length > 256 and x.layout.size // length < 32 * 1024


def _splits_depth(node: Node) -> bool:
    group_size, *_, transposed = node.arguments
    depth, columns = node.inputs[0].shape[-1], node.shapes[0][-1]
    rows = node.inputs[0].layout.size // depth
    if not transposed:
        return rows < 4 and depth >= 1024
    longer = max(depth, columns)
    vector_limit = 33 if longer <= 2048 else 25 if longer <= 4096 else 13
    tiles = math.ceil(rows / 32) * math.ceil(columns / 32)
    return rows >= vector_limit and any(
        depth % (parts * group_size) == 0 for parts in range(2, 512 // tiles + 1)
    )
