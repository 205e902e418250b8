"""How each tensor is kept in the pack, and what that costs in bytes and in error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from clover_serve.convert.quantize import FloatType, Quantized, pack, quantize, rounded
from clover_serve.convert.writing import Piece, TensorSpec, affine_specs
from .blocks import LAYOUTS
from .header import damaged
from .views import Indices, TensorView

ImportChoice = Literal["default", "exact", 4, 5, 6, 8]
"""What becomes of the types that MLX cannot hold at their size.

A number is the bits to quantize them to, and asks for the same of matrices that the file left in floats.
"""

WIDTHS: tuple[Literal[4, 5, 6, 8], ...] = (4, 5, 6, 8)
FLOAT_TYPES: dict[Type, FloatType] = {Type.F32: "F32", Type.F16: "F16", Type.BF16: "BF16"}
UNEVEN = (Type.IQ4_NL, Type.IQ4_XS)
ROUTERS = ("mlp.gate", "mlp.shared_expert_gate")  # small, and an error there changes which experts run
JOINED = (
    ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"),
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
)
"""The loader makes one matrix of each of these, and so saves launches, if they have one format."""

SAMPLE_VALUES = 2**15


@dataclass(frozen=True)
class TensorFormat:
    """The format of one tensor in the pack."""

    floats: FloatType  # of a dense tensor, or of affine scales
    mode: str = "dense"  # or one of MLX's modes
    bits: int = 0
    group_size: int = 0
    requantized: bool = False  # otherwise the file's own codes are kept


def format_for(part: TensorView, choice: ImportChoice) -> TensorFormat:
    kind, floats = part.stored.type, float_type(choice)
    if part.undo or part.sibling_axis:
        return TensorFormat("F32")
    shrinkable = part.matrix and part.width % 32 == 0 and not part.module.endswith(ROUTERS)
    if kind in FLOAT_TYPES and not (shrinkable and isinstance(choice, int)):
        return TensorFormat(floats if part.second_scale else FLOAT_TYPES[kind])
    if part.matrix and (layout := LAYOUTS.get(kind)):
        whole_groups = part.columns is None or part.columns.size % layout.group_size == 0
        scalable = layout.mode != "affine" or part.second_scale is None
        if whole_groups and scalable and (kind not in UNEVEN or choice in ("exact", 8)):
            return TensorFormat(floats, layout.mode, layout.bits, layout.group_size)
    if choice == "exact" or not part.matrix:
        return TensorFormat(floats)
    values, size = GGML_QUANT_SIZES[kind]
    finer = next((bits for bits in WIDTHS if bits > 8 * size / values), 8)
    bits = finer if choice == "default" else choice
    return TensorFormat(floats, "affine", bits, 32 if part.width % 64 else 64, requantized=True)


def float_type(choice: ImportChoice) -> FloatType:
    """MLX computes in the scales' type, and only float32 holds the product of a block's two scales."""
    return "F32" if choice == "exact" else "BF16"


def choose_formats(parts: Sequence[TensorView], choice: ImportChoice) -> list[TensorFormat]:
    """A matrix that is quantized again takes the format of a neighbour that is not, if that is no coarser."""
    forms = {part.module: format_for(part, choice) for part in parts}

    def matched(module: str) -> TensorFormat:
        own, (parent, _, name) = forms[module], module.rpartition(".")
        neighbours = [forms.get(f"{parent}.{other}") for names in JOINED if name in names for other in names]
        for other in neighbours if own.requantized else ():
            if other and other.mode == "affine" and not other.requantized and other.bits >= own.bits:
                return replace(other, requantized=True)
        return own

    return [matched(part.module) for part in parts]


def specs_of(part: TensorView, form: TensorFormat) -> dict[str, TensorSpec]:
    if form.mode == "dense":
        return {part.name: TensorSpec(form.floats, part.shape)}
    specs = affine_specs(part.module, part.shape, form.bits, form.group_size, form.floats)
    if form.mode != "affine":
        specs[f"{part.module}.scales"] = TensorSpec("U8", specs.pop(f"{part.module}.biases").shape)
        if part.second_scale:
            specs[f"{part.module}.weight_scale_2"] = TensorSpec("F32", part.shape[:-2])
    return specs


def piece_of(part: TensorView, form: TensorFormat) -> Piece:
    specs = specs_of(part, form)

    def rows() -> Iterator[dict[str, NDArray[Any]]]:
        for indices in part.slices():
            yield dict(zip(specs, encode(part, form, indices), strict=False))
        if (name := f"{part.module}.weight_scale_2") in specs:
            yield {name: part.multipliers()}

    return Piece(specs, rows)


def encode(part: TensorView, form: TensorFormat, rows: Indices) -> list[NDArray[Any]]:
    """These rows of the weight, then of the scales and biases if the form has them."""
    if form.mode == "dense":
        return [part.values(rows)]
    if form.requantized:
        result = requantize(part, form, rows)
        return [result.weight, result.scales, result.biases]
    codes, *per_group = part.codes(rows)
    return [pack(codes, form.bits), *(array for array in per_group if array is not None)]


def requantize(part: TensorView, form: TensorFormat, rows: Indices) -> Quantized:
    try:
        return quantize(part.values(rows), form.bits, form.group_size, form.floats)
    except ValueError as error:
        raise damaged(part.stored.path, f"in tensor {part.stored.name!r}, {error}") from None


def sampled_error(part: TensorView, form: TensorFormat) -> float:
    """The relative squared error that the form adds, on some rows from the tensor's middle."""
    rows = next(islice(part.slices(SAMPLE_VALUES), part.size // max(SAMPLE_VALUES, part.width) // 2, None))
    values = part.values(rows).astype(np.float64)
    if form.requantized:
        error = requantize(part, form, rows).squared_error
    elif form.mode == "affine":
        codes, scales, biases = part.codes(rows)
        assert biases is not None
        scales, biases = (
            rounded(array, form.floats).repeat(form.group_size, -1) for array in (scales, biases)
        )
        error = np.square(scales * codes + biases - values).sum()
    elif form.mode == "dense":
        error = np.square(rounded(values.astype(np.float32), form.floats) - values).sum()
    else:
        error = 0
    return float(error / max(np.square(values).sum(), 1e-300))
