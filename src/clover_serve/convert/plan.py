"""The plan of a pack: the name, shape and format that each of the checkpoint's tensors gets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from clover_serve.util.errors import CloverError
from clover_serve.weights.files import AGAIN
from clover_serve.weights.target import PREFIX
from .quantize import GROUP_SIZES, FloatType, quantize
from .recipe import Kind, QuantizationRecipe
from .source import SourceTensor
from .writing import Piece, TensorSpec, affine_specs

VISION = ("visual.", "vision_tower.")
ONE_EXPERT = re.compile(r"(?P<mlp>.+)\.experts\.(?P<index>\d+)\.(?P<part>\w+\.weight)")
KINDS: dict[str, Kind] = {
    r"\.switch_mlp\.\w+": "experts",
    r"\.shared_expert\.\w+": "shared expert",
    r"\.self_attn\.\w+_proj": "attention",
    r"\.linear_attn\.(in_proj_\w+|out_proj)": "deltanet",
    r"\.mlp\.\w+_proj": "mlp",
    r"\.mlp\.(gate|shared_expert_gate)": "router",
    r"\.embed_tokens": "embedding",
    r"\.lm_head": "head",
}


@dataclass(frozen=True)
class PackTensor:
    """A tensor of the pack, before quantizing: its runs in the checkpoint, end to end."""

    name: str
    shape: tuple[int, ...]
    runs: list[SourceTensor]


@dataclass(frozen=True)
class QuantizedModule:
    """A matrix that is quantized. Its piece's `stats` hold the squared error and the squared norm."""

    name: str
    kind: Kind
    bits: int
    group_size: int
    piece: Piece


@dataclass(frozen=True)
class PackPlan:
    """Every piece to write, in order, and the quantized modules among them."""

    pieces: list[Piece]
    modules: list[QuantizedModule]


def make_plan(stored: Mapping[str, SourceTensor], recipe: QuantizationRecipe) -> PackPlan:
    tensors = sorted(_renamed(stored), key=lambda tensor: _natural(tensor.name))
    tied = not any(tensor.name.endswith("lm_head.weight") for tensor in tensors)
    plan = PackPlan([], [])
    for tensor in tensors:
        if module := _quantized(tensor, recipe, tied):
            plan.modules.append(module)
        plan.pieces.append(module.piece if module else _copied(tensor))
    return plan


def _renamed(stored: Mapping[str, SourceTensor]) -> Iterator[PackTensor]:
    """With the pack's prefix, and the experts as three stacks. The vision tower stays wholly as it is."""
    apart: dict[str, list[SourceTensor]] = {}
    for old in sorted(stored, key=_natural):
        tensor, name = stored[old], PREFIX.sub("", old)
        if name.startswith(VISION):
            yield PackTensor(old, tensor.shape, [tensor])
            continue
        name = (
            "language_model." if name.startswith(("lm_head.", "mtp.")) else "language_model.model."
        ) + name
        mlp, _, part = name.rpartition(".experts.")
        if expert := ONE_EXPERT.fullmatch(name):
            apart.setdefault(f"{mlp}.switch_mlp.{expert['part']}", []).append(tensor)
        elif part == "gate_up_proj" and len(tensor.shape) == 3 and tensor.shape[1] % 2 == 0:
            experts, rows, width = tensor.shape
            halves = tensor.split(2 * experts)
            yield PackTensor(f"{mlp}.switch_mlp.gate_proj.weight", (experts, rows // 2, width), halves[0::2])
            yield PackTensor(f"{mlp}.switch_mlp.up_proj.weight", (experts, rows // 2, width), halves[1::2])
        else:
            yield PackTensor(
                f"{mlp}.switch_mlp.{part}.weight" if part == "down_proj" else name, tensor.shape, [tensor]
            )
    for name, runs in apart.items():
        if len({(run.dtype, run.shape) for run in runs}) > 1:
            raise CloverError(f"The experts that make {name!r} differ in shape or type. {AGAIN}")
        yield PackTensor(name, (len(runs), *runs[0].shape), runs)


def _natural(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _copied(tensor: PackTensor) -> Piece:
    return Piece(
        {tensor.name: TensorSpec(tensor.runs[0].dtype, tensor.shape)},
        lambda: ({tensor.name: values} for run in tensor.runs for values in run.slices()),
    )


def _quantized(tensor: PackTensor, recipe: QuantizationRecipe, tied: bool) -> QuantizedModule | None:
    kind = next(
        (kind for ending, kind in KINDS.items() if re.search(rf"{ending}\.weight$", tensor.name)), None
    )
    if kind is None or len(tensor.shape) < 2 or not tensor.name.startswith("language_model."):
        return None
    kind = "head" if tied and kind == "embedding" else kind
    bits, largest = recipe.format_of(kind)
    group_size = max(
        (size for size in GROUP_SIZES if size <= largest and tensor.shape[-1] % size == 0), default=0
    )
    if not group_size:
        return None
    name = tensor.name.removesuffix(".weight")
    stored: FloatType = "F16" if tensor.runs[0].dtype == "F16" else "BF16"
    specs = affine_specs(name, tensor.shape, bits, group_size, stored)

    def rows() -> Iterator[dict[str, NDArray[Any]]]:
        error = norm = 0.0
        for run in tensor.runs:
            for values in run.floats():
                try:
                    part = quantize(values, bits, group_size, stored)
                except ValueError as cause:
                    raise CloverError(
                        f"{run.path}: in {name}, {cause}. Download the checkpoint again."
                    ) from None
                error, norm = error + part.squared_error, norm + part.squared_norm
                yield dict(zip(specs, (part.weight, part.scales, part.biases), strict=True))
        piece.stats.update(error=error, norm=norm)

    piece = Piece(specs, rows)
    return QuantizedModule(name, kind, bits, group_size, piece)
