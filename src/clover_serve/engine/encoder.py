"""The vision encoder's runner, which encodes the images that waiting prefills need between others' passes."""

import logging
from collections.abc import Iterable
from time import monotonic

import mlx.core as mx
from cachetools import LRUCache

from clover_serve.core import Image
from clover_serve.model.positions import ImageEmbeddings
from clover_serve.model.vision import Encoding, VisionTower
from clover_serve.weights.tensors import arrays_in
from clover_serve.weights.vision import TowerFiles
from .cache.disk import identity

log = logging.getLogger(__name__)

KEPT_BYTES = 128 * 2**20
TURN_SECONDS = 0.05
"""The tower works for this long between two passes, or for as long as the last one took."""


class EncoderRunner:
    """The vision tower and a cache of its outputs. Its weights stay loaded until their memory is wanted."""

    def __init__(self, files: TowerFiles, borrowed: int = 0) -> None:
        """The tower works between passes, so it may use `borrowed` bytes of their scratch."""
        self.files = files
        self._borrowed = borrowed
        self.identity = identity([files.folder])
        self.encoded: LRUCache[bytes, mx.array] = LRUCache(KEPT_BYTES, getsizeof=lambda rows: rows.nbytes)
        self._unread = files.tower()  # for its sizes
        self._weight_bytes = sum(array.nbytes for array in arrays_in(self._unread))
        self._tower: VisionTower | None = None
        self._work: tuple[bytes, Encoding] | None = None
        self._last_turn = 0.0

    def nbytes(self, coming: Iterable[Image]) -> int:
        """What it holds, and will need for images that have yet to be encoded."""
        largest = max((each.tokens for each in coming if each.digest not in self.encoded), default=0)
        weights = self._weight_bytes if largest or self._tower else 0
        return int(self.encoded.currsize) + weights + self._scratch(largest)

    def room(self, tokens: int) -> int:
        """What it needs to encode an image of that many tokens, and hand over its rows."""
        rows = tokens * self.files.config.out * self._unread.dtype.size
        return self._weight_bytes + self._scratch(tokens) + 2 * rows

    def _scratch(self, tokens: int) -> int:
        return max(self._unread.scratch(tokens) - self._borrowed, 0)

    def release(self, coming: Iterable[Image]) -> bool:
        """Give up the tower if none of the images needs it, or else spare encodings. Returns whether it did."""
        wanted = {each.digest for each in coming}
        if self._tower and all(digest in self.encoded for digest in wanted):
            log.info("Memory is short, so the vision tower is unloaded until the next image.")
            self._tower = self._work = None
            return True
        spare = [digest for digest in self.encoded if digest not in wanted]
        for digest in spare:
            del self.encoded[digest]
        return bool(spare)

    def fill_from_cache(self, embeddings: ImageEmbeddings) -> None:
        for span in embeddings.missing:
            if (rows := self.encoded.get(span.image.digest)) is not None:
                embeddings.encoded[span.image.digest] = rows

    def drop_unfinished(self) -> None:
        """Nobody waits for an image, so any that is half done is dropped."""
        self._work = None

    def advance(self, embeddings: ImageEmbeddings) -> None:
        """Take one turn at the first image that the prefill lacks."""
        image, now = embeddings.missing[0].image, monotonic()
        if self._tower is None:
            log.info("Loading the vision tower: %.2f GB.", self._weight_bytes / 1e9)
            self._tower = self.files.tower()
        if self._work is None or self._work[0] != image.digest:
            self._work, self._last_turn = (image.digest, self._tower.encode(image)), now
        deadline = now + max(TURN_SECONDS, now - self._last_turn)
        try:
            next(self._work[1])
            while monotonic() < deadline:
                next(self._work[1])
        except StopIteration as end:
            embeddings.encoded[image.digest], self._work = end.value, None
            if end.value.nbytes <= KEPT_BYTES:
                self.encoded[image.digest] = end.value
        except BaseException:
            self._tower = self._work = None  # a weight may be half read
            raise
        self._last_turn = monotonic()
