"""Operations that treat every row alike. Plain products are left to MLX, whose kernels are hard to beat."""

from collections.abc import Mapping

import mlx.core as mx

from clover_serve.kernels import reference
from clover_serve.kernels.operands import Matrix
from .launch import LANES, Launcher, ceil_div, float_bits

PIECE = 32
"""Kernels read a matrix in runs of this many weights; see `matrix.h`."""

MATRIX_HEADERS = ("matrix", "fp4")

FUSED_ROWS = (1, 2, 4, 8)
"""The row counts that `linear.metal` is compiled for."""

MATRIX_ROWS, SHALLOW_MATRIX = 4, 2048
"""From this many rows on, MLX multiplies a deeper matrix on the GPU's matrix units, which a kernel of ours lacks."""

FUSED_THREADS = 64
FUSED_TEAMS = 8  # in a threadgroup
QUAD_THREADS = 128
NORM_THREADS = 256
MAX_NORM_WIDTH = 8192  # what a threadgroup can hold in registers


def embed(launch: Launcher, ids: mx.array, table: Matrix, dtype: mx.Dtype) -> mx.array | None:
    if not readable(table) or ids.ndim == 0 or ids.size == 0:
        return None
    width = table.in_features
    return launch(
        "embed",
        inputs={"ids": ids, **matrix_inputs(table)},
        outputs={"out": ((*ids.shape, width), dtype)},
        template=matrix_format(table),
        groups=(ceil_div(width, PIECE * LANES), ids.size, 1),
        threads=LANES,
        headers=MATRIX_HEADERS,
    )[0]


def add_norm(
    launch: Launcher, x: mx.array, update: mx.array | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array] | None:
    width, other = x.shape[-1], x if update is None else update
    if width % 8 or width > MAX_NORM_WIDTH or x.size == 0 or (other.shape, other.dtype) != (x.shape, x.dtype):
        return None
    threads = min(NORM_THREADS, LANES * ceil_div(width, 4 * LANES))
    stream, normed = launch(
        "add_norm",
        inputs={"x": x, "update": other, "weight": weight},
        outputs={"stream": (x.shape, x.dtype), "normed": (x.shape, x.dtype)},
        template={
            "T": x.dtype,
            "WIDTH": width,
            "THREADS": threads,
            "ADD": int(update is not None),
            "EPS": float_bits(eps),
        },
        groups=(x.size // width, 1, 1),
        threads=threads,
    )
    return stream, normed


def router_linear(launch: Launcher, x: mx.array, matrix: Matrix) -> mx.array:
    """One launch for a few rows. MLX would split so narrow a product in two, unless it has a single row."""
    fused = fused_product(launch, x, matrix, outputs=1, gated=False) if x.shape[0] > 1 else None
    return reference.linear(x, matrix) if fused is None else fused


def gated_linear(launch: Launcher, x: mx.array, gate_up: Matrix) -> mx.array | None:
    """One fused launch for a few rows. For more, MLX's product of both halves, and a launch for the activation."""
    if x.ndim != 2 or x.size == 0 or gate_up.out_features % 8:
        return None
    on_matrix_units = x.shape[0] >= MATRIX_ROWS and gate_up.in_features > SHALLOW_MATRIX
    fused = None if on_matrix_units else fused_product(launch, x, gate_up, outputs=2)
    return swiglu(launch, reference.linear(x, gate_up)) if fused is None else fused


def fused_product(
    launch: Launcher, x: mx.array, matrix: Matrix, outputs: int, gated: bool = True
) -> mx.array | None:
    """A team of threads makes `outputs` outputs."""
    rows, width = x.shape[0], matrix.out_features // (1 + gated)
    if (
        x.ndim != 2
        or not 0 < rows <= FUSED_ROWS[-1]
        or width % (FUSED_TEAMS * outputs)
        or not readable(matrix)
    ):
        return None
    return launch(
        "linear",
        inputs={"x": x, **matrix_inputs(matrix)},
        outputs={"out": ((rows, width), x.dtype)},
        template={
            "T": x.dtype,
            **matrix_format(matrix),
            "GATED": int(gated),
            "WIDTH": width,
            "OUTPUTS": outputs,
            "ROWS": next(bucket for bucket in FUSED_ROWS if bucket >= rows),
        },
        groups=(width // (FUSED_TEAMS * outputs), 1, 1),
        threads=FUSED_THREADS,
        headers=MATRIX_HEADERS,
    )[0]


def gated_linear_light(launch: Launcher, x: mx.array, gate_up: Matrix) -> mx.array | None:
    """It reads x twice as often, but at 8 rows a thread holds about 52 values, where the default's 96 may spill."""
    return fused_product(launch, x, gate_up, outputs=1)


def swiglu(launch: Launcher, gate_up: mx.array) -> mx.array:
    shape = (*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    return by_quads(launch, "swiglu", {"gate_up": gate_up}, shape, gate_up.dtype, rows=shape[0])


def by_quads(
    launch: Launcher,
    name: str,
    inputs: Mapping[str, mx.array],
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    rows: int,
    **template: int,
) -> mx.array:
    """Launch a kernel that has a thread for every four columns of its output, in each of `rows`."""
    return launch(
        name,
        inputs=inputs,
        outputs={"out": (shape, dtype)},
        template={"WIDTH": shape[-1], **template},
        groups=(ceil_div(shape[-1], 4 * QUAD_THREADS), rows, 1),
        threads=QUAD_THREADS,
    )[0]


def readable(matrix: Matrix) -> bool:
    """Whether `matrix.h` can read it: in whole pieces, from device memory, with 32-bit indices."""
    return (
        matrix.in_features % PIECE == 0
        and matrix.mode != "mxfp8"
        and (matrix.group_size % PIECE == 0 or matrix.mode == "nvfp4")
        and all(8 <= array.size < 2**32 for array in matrix.arrays)
    )


def matrix_inputs(matrix: Matrix) -> dict[str, mx.array]:
    """A dense matrix stands in for its own scales and biases, unread. FP4's row scales go as the biases."""
    weight, scales, biases = matrix.arrays if matrix.bits else 3 * matrix.arrays
    return {"weight": weight, "scales": scales, "biases": biases}


def matrix_format(matrix: Matrix) -> dict[str, int | mx.Dtype]:
    return {
        "W": matrix.weight.dtype if matrix.row_scales is None else mx.uint8,
        "BITS": matrix.bits,
        "GROUP": matrix.group_size,
        "K": matrix.in_features,
    }


OPERATIONS = (embed, add_norm, router_linear, gated_linear)
VARIANTS = {"gated_linear": {"light": gated_linear_light}}
