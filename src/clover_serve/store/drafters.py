"""Which models the published drafter fits, and whether it is on this machine."""

from contextlib import suppress
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from .external import find_external
from .names import DFLASH2
from .receipts import all_receipts

PUBLISHED_FOR = {"hidden_size": 2048, "vocab_size": 248320, "num_target_layers": 40}
"""What its config.json asks of a target: the shape of Qwen3.6-35B-A3B, and so of Clover."""


def stored_drafter() -> Path | None:
    """The published drafter's folder: at its pinned revision, or else at its latest."""
    repo = DFLASH2.partition("@")[0]
    receipts = {receipt.source: receipt for receipt in all_receipts()}
    for source in (DFLASH2, repo):
        if source in receipts and receipts[source].whole:
            return receipts[source].folder
        if (external := find_external(source, "drafter")) and external.path.is_dir():
            return external.path
    return None


def drafter_fits(model: Path, drafter: Path | None) -> bool:
    """`drafter` is the published one's folder, or None if it is not stored."""
    with suppress(CloverError):
        wanted = JsonFields.read(drafter / "config.json").values if drafter else PUBLISHED_FOR
        top = JsonFields.read(model / "config.json")
        fields = top.section("text_config").over(top)
        shape = {**fields.values, "num_target_layers": fields.get("num_hidden_layers")}
        is_target = str(top.get("model_type")).removesuffix("_text") in ("clover_moe", "qwen3_5_moe")
        return is_target and all(shape.get(key) == wanted.get(key) for key in PUBLISHED_FOR)
    return False
