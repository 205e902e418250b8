"""The plan of a pack: the name, shape and format that each of the checkpoint's tensors gets."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from typing import Any

from numpy.typing import NDArray

from clover_serve.util.errors import CloverError
from clover_serve.weights.files import AGAIN
from clover_serve.weights.target import PREFIX
from .gptq import Gptq, Hessian
from .quantize import GROUP_SIZES, FloatType, quantize
from .recipe import Kind, QuantizationRecipe
from .source import AffineTensor, SourceTensor
from .writing import Piece, TensorSpec, affine_specs

VISION = ("visual.", "vision_tower.")
ONE_EXPERT = re.compile(r"(?P<mlp>.+)\.experts\.(?P<index>\d+)\.(?P<part>\w+\.\w+)")
EXPERT_BANK = re.compile(r"(?P<mlp>.+)\.experts\.(?P<matrix>[a-z_]+)(\.(?P<part>\w+))?")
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
MODEL, HEAD = "language_model.model", "language_model.lm_head"
EMBEDDING = f"{MODEL}.embed_tokens"

HessiansOf = Callable[[str], Iterable[Hessian]]
"""From a module's name to its Hessian, or to each expert's."""


@dataclass(frozen=True)
class PackTensor:
    """A tensor of the pack, before quantizing: its runs in the checkpoint, end to end. An expert is one run."""

    name: str
    shape: tuple[int, ...]
    runs: list[SourceTensor]


@dataclass(frozen=True)
class QuantizedModule:
    """A quantized matrix, or a gate and its up projection. The piece's `stats` hold the squared error and norm."""

    names: list[str]
    kind: Kind
    bits: int
    group_size: int
    piece: Piece


@dataclass(frozen=True)
class PackPlan:
    """Every piece to write, in order, and the quantized modules among them."""

    pieces: list[Piece]
    modules: list[QuantizedModule]


def make_plan(
    stored: Mapping[str, SourceTensor], recipe: QuantizationRecipe, hessians: HessiansOf | None = None
) -> PackPlan:
    """With `hessians`, the pieces come in the order that the model runs them, and are rounded by GPTQ."""
    tensors = sorted(pack_tensors(stored), key=lambda tensor: _natural(tensor.name))
    tied = not any(tensor.name.startswith(HEAD) for tensor in tensors)
    if hessians:
        tensors.sort(key=lambda tensor: tensor.name.startswith(EMBEDDING if tied else HEAD))
    plan = PackPlan([], [])
    # A gate and its up projection are made together, since each expert's Hessian is costly to build and factor.
    for _, neighbours in groupby(tensors, _pair_key):
        group = list(neighbours)
        if module := _quantized(group, recipe, tied, hessians):
            plan.modules.append(module)
        plan.pieces.extend([module.piece] if module else map(copied, group))
    return plan


def _pair_key(tensor: PackTensor) -> object:
    """Equal for a gate and its up projection, if they are stored alike."""
    run = tensor.runs[0]
    stored_as = (run.bits, run.group_size) if isinstance(run, AffineTensor) else None
    return tensor.name.replace(".up_proj.", ".gate_proj."), stored_as


def pack_tensors(stored: Mapping[str, SourceTensor]) -> Iterator[PackTensor]:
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
        if expert := ONE_EXPERT.fullmatch(name):
            apart.setdefault(f"{expert['mlp']}.switch_mlp.{expert['part']}", []).append(tensor)
            continue
        if bank := EXPERT_BANK.fullmatch(name):
            name = f"{bank['mlp']}.switch_mlp.{bank['matrix']}.{bank['part'] or 'weight'}"
        if ".switch_mlp." not in name or len(tensor.shape) != 3:
            yield PackTensor(name, tensor.shape, [tensor])
        elif ".gate_up_proj." in name and tensor.shape[1] % 2 == 0:
            experts, rows, width = tensor.shape
            halves = tensor.split(2 * experts)
            for half, runs in (("gate", halves[0::2]), ("up", halves[1::2])):
                yield PackTensor(name.replace("gate_up", half), (experts, rows // 2, width), runs)
        else:
            yield PackTensor(name, tensor.shape, tensor.split(tensor.shape[0]))
    for name, runs in apart.items():
        if len({(run.dtype, run.shape) for run in runs}) > 1:
            raise CloverError(f"The experts that make {name!r} differ in shape or type. {AGAIN}")
        yield PackTensor(name, (len(runs), *runs[0].shape), runs)


def _natural(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def copied(tensor: PackTensor) -> Piece:
    return Piece(
        {tensor.name: TensorSpec(tensor.runs[0].dtype, tensor.shape)},
        lambda: ({tensor.name: values} for run in tensor.runs for values in run.slices()),
    )


def _kept(group: Sequence[PackTensor], kind: Kind) -> QuantizedModule:
    """Matrices that are already as narrow as the recipe asks keep their bytes."""
    pieces, names = [], [tensor.name.removesuffix(".weight") for tensor in group]
    for name, tensor in zip(names, group, strict=True):
        runs = [run for run in tensor.runs if isinstance(run, AffineTensor)]
        for part, field in (("weight", "codes"), ("scales", "scales"), ("biases", "biases")):
            stored = [getattr(run, field) for run in runs]
            pieces.append(
                copied(PackTensor(f"{name}.{part}", (*tensor.shape[:-1], stored[0].shape[-1]), stored))
            )
    specs = {name: spec for piece in pieces for name, spec in piece.specs.items()}
    whole = Piece(
        specs, lambda: chain.from_iterable(piece.rows() for piece in pieces), {"error": 0, "norm": 0}
    )
    return QuantizedModule(names, kind, runs[0].bits, runs[0].group_size, whole)


def _quantized(
    group: Sequence[PackTensor], recipe: QuantizationRecipe, tied: bool, hessians: HessiansOf | None
) -> QuantizedModule | None:
    tensor = group[0]
    kind = next(
        (kind for ending, kind in KINDS.items() if re.search(rf"{ending}\.weight$", tensor.name)), None
    )
    kind = "head" if tied and kind == "embedding" else kind
    if len(tensor.shape) < 2 or not tensor.name.startswith("language_model."):
        kind = None
    source = tensor.runs[0]
    if isinstance(source, AffineTensor) and (kind is None or source.bits <= recipe.format_of(kind)[0]):
        return _kept(group, kind or "other")
    if kind is None:
        return None
    bits, largest = recipe.format_of(kind)
    group_size = max(
        (size for size in GROUP_SIZES if size <= largest and tensor.shape[-1] % size == 0), default=0
    )
    if not group_size:
        return None
    names = [each.name.removesuffix(".weight") for each in group]
    stored: FloatType = "F16" if source.dtype == "F16" else "BF16"
    specs = [
        affine_specs(name, each.shape, bits, group_size, stored)
        for name, each in zip(names, group, strict=True)
    ]
    calibrated = kind == "head" or names[0].startswith(f"{MODEL}.layers.")  # not the embedding, nor MTP

    def rows() -> Iterator[dict[str, NDArray[Any]]]:
        error = norm = 0.0
        quantizers = (
            (Gptq(hessian).quantize for hessian in hessians(HEAD if kind == "head" else names[0]))
            if hessians and calibrated
            else repeat(quantize, len(tensor.runs))
        )
        for quantizer, *runs in zip(quantizers, *(each.runs for each in group), strict=True):
            for name, keys, run in zip(names, specs, runs, strict=True):
                for values in run.floats():
                    try:
                        part = quantizer(values, bits, group_size, stored)
                    except ValueError as cause:
                        raise CloverError(
                            f"{run.path}: in {name}, {cause}. Download the checkpoint again."
                        ) from None
                    error, norm = error + part.squared_error, norm + part.squared_norm
                    yield dict(zip(keys, (part.weight, part.scales, part.biases), strict=True))
        piece.stats.update(error=error, norm=norm)

    piece = Piece({key: spec for each in specs for key, spec in each.items()}, rows)
    return QuantizedModule(names, kind, bits, group_size, piece)
