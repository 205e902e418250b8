"""Which of a folder's files hold its weights. No tensor is opened here, so the store can ask without MLX."""

import logging
import re
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TypeGuard

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"model(-\d{5}-of-(?P<count>\d{5}))?\.safetensors")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = re.compile(r"(\d+_)?adapters\.safetensors|adapter_model\.safetensors")
HOW_TO_FUSE = (
    "Fuse it into its base model first, with `mlx_lm.fuse --model BASE --adapter-path ADAPTER --save-path NEW` "
    "(for PEFT's, `merge_and_unload`), and serve the result."
)


def weight_files(folder: Path) -> list[Path]:
    """The index decides if there is one: Clover's names two side files that no shard pattern would find."""
    present = {
        path.name for path in folder.glob("[!.]*.safetensors") if not ADAPTER_WEIGHTS.fullmatch(path.name)
    }
    if not (folder / INDEX).exists():
        if not present:
            if (folder / ADAPTER_CONFIG).exists():
                raise adapter_alone(folder)
            raise CloverError(f"{folder} has no .safetensors files. Give a model's folder, with its weights.")
        names = _with_all_shards(present)
    else:
        names = indexed_files(JsonFields.read(folder / INDEX))
        listed, found = (set(filter(SHARD.fullmatch, each)) for each in (names, present))
        if listed and found and not listed & found:
            _warn_of_stale_index(folder)
            names = _with_all_shards(found) | {name for name in names - listed if (folder / name).exists()}
    return [folder / name for name in sorted(names)]


def indexed_files(index: JsonFields) -> set[str]:
    names = list(index.section("weight_map").values.values())
    usable = bool(names) and all(isinstance(name, str) for name in names) and all(map(is_below, set(names)))
    index.require(usable, "weight_map", "a map to files in the same folder or below it")
    return {str(PurePosixPath(name)) for name in set(names)}


def is_below(name: object) -> TypeGuard[str]:
    """Whether it is a relative path that stays inside its folder."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def side_files(config: JsonFields) -> dict[str, str]:
    """The files outside the index that an OptiQ pack's config names: that of its `mtp` head, and its `vision` tower."""
    extra, tower = config.section("mlx_lm_extra_tensors"), config.get("optiq_vision")
    if tower and not isinstance(tower, str):
        tower = (isinstance(tower, dict) and tower.get("sidecar")) or "optiq/optiq_vision.safetensors"
    names = {"mtp": extra.over(config).get("mtp_file"), "vision": tower}
    return {part: name for part, name in names.items() if name}


def side_file(folder: Path, part: str) -> Path | None:
    name = side_files(JsonFields.read(folder / "config.json")).get(part)
    if name is not None and not is_below(name):
        raise CloverError(
            f"{folder}/config.json names {str(name)[:80]!r}, which is not a file below it. Mend it."
        )
    return folder / name if name else None


def named_files(config: JsonFields, index: JsonFields | None) -> set[str]:
    """All the weight files that a model's config and index name."""
    return set(filter(is_below, side_files(config).values())) | (indexed_files(index) if index else set())


def named_files_in(folder: Path) -> set[str]:
    index = JsonFields.read(folder / INDEX) if (folder / INDEX).exists() else None
    return named_files(JsonFields.read(folder / "config.json"), index)


def adapter_alone(source: object) -> CloverError:
    return CloverError(f"{source} is a LoRA adapter, not a model. {HOW_TO_FUSE}")


def warn_of_adapters(folder: Path) -> None:
    for place in (folder, folder / "adapters"):
        if any(ADAPTER_WEIGHTS.fullmatch(path.name) for path in place.glob("*.safetensors")):
            log.warning(
                "The LoRA adapter in %s is not used: replies are the base model's. %s", place, HOW_TO_FUSE
            )


def _with_all_shards(names: set[str]) -> set[str]:
    """A shard's name says how many there are, so that a missing one can be named."""
    counts = {int(match["count"]) for name in names if (match := SHARD.fullmatch(name)) and match["count"]}
    if len(counts) != 1:
        return names
    [count] = counts
    first = 0 if f"model-00000-of-{count:05}.safetensors" in names else 1
    last = count if first else count - 1
    return names | {f"model-{number:05}-of-{count:05}.safetensors" for number in range(first, last + 1)}


@cache
def _warn_of_stale_index(folder: Path) -> None:
    log.warning("%s names shards that are not there. Reading the folder's own instead.", folder / INDEX)
