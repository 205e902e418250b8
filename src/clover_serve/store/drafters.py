"""Chooses the drafter for a model whose user named none."""

import logging
from collections.abc import Callable
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import Published
from .external import find_external
from .receipts import Receipt
from .tuned import tuned_drafter

log = logging.getLogger(__name__)


def default_drafter(model: Path, published: Published, fetch: Callable[[str], Path] | None) -> Path | None:
    """The published drafter's folder, or that of its tuned copy. Without `fetch`, only one that is stored."""
    drafter = _stored(published.source)
    if not drafter and not fetch:
        log.warning(
            "Replies would be faster with this model's drafter (%.1f GB): clover-serve pull %s",
            published.gigabytes,
            published.source,
        )
    elif not drafter and fetch:
        try:
            drafter = fetch(published.source)
        except CloverError as error:
            log.warning("Going on without the drafter, so replies will be slower. %s", error)
    if drafter and (tuned := tuned_drafter(model, drafter)):
        log.info(
            "Using the tuned drafter in %s. For the published one, give --drafter %s.",
            tuned,
            published.source,
        )
        return tuned
    return drafter


def _stored(source: str) -> Path | None:
    """At its pinned revision, or else at its latest."""
    for name in (source, source.partition("@")[0]):
        if (receipt := Receipt.read(name)) and receipt.whole:
            return receipt.folder
        if (external := find_external(name, "drafter")) and external.path.is_dir():
            return external.path
    return None
