"""Finds or downloads the checkpoint or the pack that `convert` reads."""

import logging
from pathlib import Path

from clover_serve.convert.job import convertible_config
from clover_serve.convert.recipe import QuantizationRecipe
from clover_serve.convert.writing import check_destination
from clover_serve.util.disk import same_disk
from clover_serve.util.errors import CloverError
from .download import Download, check_disk
from .external import HUB_CACHE, ExternalModel
from .locate import locate, path_of
from .names import is_gguf, named_model, short_form

log = logging.getLogger(__name__)


def fetch_checkpoint(
    source: str, destination: Path, recipe: QuantizationRecipe
) -> tuple[Path, dict[str, str]]:
    """The folder of `source`, and how conversion.json names it if it is a repository."""
    check_destination(destination, 0)
    located = locate(repository := named_model(source).pack.source, "model")
    if isinstance(located, Download):
        gguf = any(is_gguf(file.name) for file in located.snapshot.files)
    else:
        gguf = path_of(located).is_file()
    if gguf:
        raise CloverError(
            f"{source} is GGUF, or in Ollama. Use `clover-serve import`, or give it to --model."
        )
    if isinstance(located, Path) or (isinstance(located, ExternalModel) and located.holder != HUB_CACHE):
        return path_of(located), {}
    if isinstance(located, Download):
        stored_bits = (
            convertible_config(located.begin().folder, recipe).section("quantization").get("bits", 16)
        )
        bits = max(recipe.bits, recipe.expert_bits) + 0.5  # with the scales and biases
        most = int(located.snapshot.size * min(bits / stored_bits, 1))
        check_destination(destination, most)
        log.info(check_disk([located], most if same_disk(located.snapshot.folder, destination) else 0))
        located = located.finish()
        log.info("The source stays in the cache until `clover-serve rm %s`.", source)
    folder = path_of(located)
    return folder, {"source": short_form(repository).partition("@")[0], "revision": folder.name}
