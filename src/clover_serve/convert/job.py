"""One conversion: check the checkpoint, and write the pack."""

import hashlib
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clover_serve import __version__
from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.kernels.dispatch import REFERENCE
from clover_serve.model.config import TargetConfig
from clover_serve.util.disk import LICENCE_FILE, amount, fingerprint
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields, read_small
from clover_serve.weights.checkpoint import Checkpoint
from .activations import Calibrator
from .plan import QuantizedModule, make_plan
from .recipe import GROUP_SIZE, ROUTER_BITS, QuantizationRecipe
from .source import not_convertible, stored_tensors
from .writing import as_json, check_destination, write_pack

log = logging.getLogger(__name__)

CARRIED = re.compile(
    r"(generation|tokenizer|(video_)?(pre)?processor)_config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    rf"|merges\.txt|chat_template\.(jinja|json)|{LICENCE_FILE.pattern}"
)


@dataclass(frozen=True)
class KindSummary:
    """The size of one kind of matrix in the pack, and the RMS error added to it, over the RMS weight."""

    kind: str
    bits: int
    nbytes: int
    error: float


def convert(
    folder: Path,
    destination: Path,
    recipe: QuantizationRecipe,
    origin: dict[str, str] | None = None,
    passages: Sequence[Sequence[int]] = (),
) -> list[KindSummary]:
    """`destination` must not exist yet. `origin` is how conversion.json names a downloaded checkpoint.

    `passages` are the tokens to calibrate on, if any.
    """
    check_destination(destination, 0)
    config = convertible_config(folder, recipe)
    stored = stored_tensors(folder)
    Checkpoint.open(EngineOptions(folder), Kernels(REFERENCE))  # refuses now what a server would refuse later
    plan = make_plan(stored, recipe, Calibrator(folder, stored, passages).hessians if passages else None)

    files = {path.name: read_small(path) for path in sorted(folder.iterdir()) if CARRIED.fullmatch(path.name)}
    if "tokenizer.json" not in files:
        log.warning("%s has no tokenizer.json. Put one in the pack before serving it.", folder)
    files["config.json"] = as_json(_pack_config(config, recipe, plan.modules))
    folded = any(name.endswith("conv1d.weight") and tensor.shape[-1] == 1 for name, tensor in stored.items())
    record = {
        **(origin or {"source": folder.name}),  # its path is private
        "source_fingerprint": fingerprint(folder),
        "recipe": {
            "group_size": GROUP_SIZE,
            **vars(recipe),
            "router": ROUTER_BITS,
            "shared_expert_gate": ROUTER_BITS,
            "quantizer": f"clover-serve {__version__} {'GPTQ' if passages else 'least-squares search'}",
        },
        **({"calibration": _calibration_record(passages)} if passages else {}),
        "norms": "1 + w" if folded else "zero-centred",
    }
    log.info("Writing %s to %s.", amount(sum(piece.nbytes for piece in plan.pieces)), destination)

    def errors() -> dict[str, Any]:
        return {
            "relative_rms_error": {
                summary.kind: round(summary.error, 6) for summary in _summaries(plan.modules)
            }
        }

    write_pack(destination, plan.pieces, files, record, errors, "Converting")
    return _summaries(plan.modules)


def convertible_config(folder: Path, recipe: QuantizationRecipe) -> JsonFields:
    """That of a bf16 checkpoint, or of an MLX pack that the recipe would make smaller. It needs no weights."""
    config = JsonFields.read(folder / "config.json")
    target = TargetConfig.read(config)
    if (formats := config.section("quantization")).values and formats.get("mode", "affine") == "affine":
        widths = [
            recipe.bits,
            recipe.head_bits,
            recipe.embedding_bits,
            *([recipe.expert_bits] if target.moe else []),
        ]
        if min(widths) >= (bits := formats.integer("bits")):
            raise CloverError(
                f"{folder} is already quantized to {bits} bits, and this recipe would not make it smaller. "
                "Serve it as it is, or give the bf16 checkpoint."
            )
    elif formats.values or config.get("quantization_config") or (folder / "hf_quant_config.json").exists():
        raise not_convertible(folder)
    return config


def _calibration_record(passages: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Enough to tell one text from another, and nothing of the user's words or file names."""
    return {"tokens": sum(map(len, passages)), "sha256": hashlib.sha256(as_json(passages)).hexdigest()}


def _pack_config(
    config: JsonFields, recipe: QuantizationRecipe, modules: Sequence[QuantizedModule]
) -> dict[str, Any]:
    """No code goes into the pack, so neither do the keys that point to it."""
    quantization: dict[str, Any] = {"group_size": GROUP_SIZE, "bits": recipe.bits, "mode": "affine"}
    for module in modules:
        if (module.bits, module.group_size) != (recipe.bits, GROUP_SIZE):
            quantization |= {
                name: {"bits": module.bits, "group_size": module.group_size} for name in module.names
            }
    kept = {key: value for key, value in config.values.items() if key not in ("auto_map", "model_file")}
    return kept | {"quantization": quantization, "quantization_config": quantization}


def _summaries(modules: Sequence[QuantizedModule]) -> list[KindSummary]:
    summaries = []
    for kind in dict.fromkeys(module.kind for module in modules):
        alike = [module for module in modules if module.kind == kind]
        error, norm = (sum(module.piece.stats[key] for module in alike) for key in ("error", "norm"))
        nbytes = sum(module.piece.nbytes for module in alike)
        summaries.append(KindSummary(kind, alike[0].bits, nbytes, math.sqrt(error / norm) if norm else 0.0))
    return sorted(summaries, key=lambda summary: -summary.nbytes)
