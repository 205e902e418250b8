"""One conversion: find the checkpoint, check it, and write the pack."""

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
from clover_serve.store.download import Download, check_disk
from clover_serve.store.names import PAPERS, is_gguf
from clover_serve.store.receipts import Receipt
from clover_serve.store.resolve import locate
from clover_serve.store.tuned import fingerprint
from clover_serve.util.disk import amount, as_path, same_disk
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields, read_small
from clover_serve.weights.checkpoint import Checkpoint

from .plan import QuantizedModule, make_plan
from .recipe import GROUP_SIZE, ROUTER_BITS, QuantizationRecipe
from .source import stored_tensors
from .writing import as_json, check_destination, write_pack

log = logging.getLogger(__name__)

CARRIED = re.compile(
    r"(generation|tokenizer|(video_)?(pre)?processor)_config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    rf"|merges\.txt|chat_template\.(jinja|json)|{PAPERS.pattern}"
)


@dataclass(frozen=True)
class KindSummary:
    """The size and error of one kind of matrix in the pack. `error` is the RMS error over the RMS weight."""

    kind: str
    bits: int
    nbytes: int
    error: float


def convert(source: str, out: str, recipe: QuantizationRecipe) -> list[KindSummary]:
    """`source` is a folder or `OWNER/REPO[@REVISION]`, and `out` a folder that does not exist yet."""
    destination = as_path(out)
    check_destination(destination, 0)
    folder, origin = _checkpoint(source, destination, recipe)
    config = _unquantized_config(folder)
    stored = stored_tensors(folder)
    Checkpoint.open(EngineOptions(folder), Kernels(REFERENCE))  # refuses now what a server would refuse later
    plan = make_plan(stored, recipe)

    files = {path.name: read_small(path) for path in sorted(folder.iterdir()) if CARRIED.fullmatch(path.name)}
    if "tokenizer.json" not in files:
        log.warning("%s has no tokenizer.json. Put one in the pack before serving it.", source)
    files["config.json"] = as_json(_pack_config(config, recipe, plan.modules))
    folded = any(name.endswith("conv1d.weight") and tensor.shape[-1] == 1 for name, tensor in stored.items())
    record = {
        **origin,
        "source_fingerprint": fingerprint(folder),
        "recipe": {
            "group_size": GROUP_SIZE,
            **vars(recipe),
            "router": ROUTER_BITS,
            "shared_expert_gate": ROUTER_BITS,
            "quantizer": f"clover-serve {__version__} least-squares search",
        },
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


def _checkpoint(source: str, destination: Path, recipe: QuantizationRecipe) -> tuple[Path, dict[str, str]]:
    """Its folder, and how conversion.json names it. A folder's path is private, so only its name is given."""
    located = locate(source, "model")
    if isinstance(located, Download):
        names = [file.name for file in located.snapshot.files]
    else:
        names = [(located.entry if isinstance(located, Receipt) else located).name]
    if any(map(is_gguf, names)):
        raise CloverError(f"{source} is GGUF. Use `clover-serve import`, or give it to --model.")
    if isinstance(located, Path):
        return located, {"source": located.name}
    if isinstance(located, Download):
        _unquantized_config(located.begin().folder)
        bits = max(recipe.bits, recipe.expert_bits) + 0.5  # with the scales and biases
        most = int(located.snapshot.size * bits / 16)
        check_destination(destination, most)
        log.info(check_disk([located], most if same_disk(located.snapshot.folder, destination) else 0))
        located = located.finish()
        log.info("The checkpoint stays in the cache until `clover-serve rm %s`.", source)
    return located.folder, {"source": source.partition("@")[0], "revision": located.folder.name}


def _unquantized_config(folder: Path) -> JsonFields:
    config = JsonFields.read(folder / "config.json")
    TargetConfig.read(config)
    if (
        config.get("quantization")
        or config.get("quantization_config")
        or (folder / "hf_quant_config.json").exists()
    ):
        raise CloverError(f"{folder} is already quantized. Serve it as it is, or give the bf16 checkpoint.")
    return config


def _pack_config(
    config: JsonFields, recipe: QuantizationRecipe, modules: Sequence[QuantizedModule]
) -> dict[str, Any]:
    """No code goes into the pack, so neither do the keys that point to it."""
    quantization: dict[str, Any] = {"group_size": GROUP_SIZE, "bits": recipe.bits, "mode": "affine"}
    for module in modules:
        if (module.bits, module.group_size) != (recipe.bits, GROUP_SIZE):
            quantization[module.name] = {"bits": module.bits, "group_size": module.group_size}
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
