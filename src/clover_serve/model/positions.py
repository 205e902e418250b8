"""M-RoPE: the positions of a prompt's rows when it holds images.

A row has three positions: time, down and across. For text they are equal. An image's rows share a time, and
spread over the other two, so it uses up only as many positions as its longer side has tokens. The text after it
therefore stands behind its index in the cache, by a lag that follows from the prompt alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from clover_serve.core import ImageSpan
from .config import TargetConfig


class RopeAngles(NamedTuple):
    """A rotary embedding with an angle of its own for each row and pair."""

    cos: mx.array  # [rows, pairs]
    sin: mx.array

    @classmethod
    def by(cls, angles: npt.NDArray[np.floating]) -> "RopeAngles":
        return cls(mx.array(np.cos(angles).astype(np.float32)), mx.array(np.sin(angles).astype(np.float32)))

    def rotate(self, x: mx.array) -> mx.array:
        """Turn the first 2n numbers of each head [..., rows, head dim], pairing j with j + n."""
        n = self.cos.shape[1]
        a, b, rest = x[..., :n], x[..., n : 2 * n], x[..., 2 * n :]
        turned = [a * self.cos - b * self.sin, a * self.sin + b * self.cos]
        return mx.concatenate([*(half.astype(x.dtype) for half in turned), rest], axis=-1)


def lag_at(images: Sequence[ImageSpan], index: int) -> int:
    """How far behind its index the text there stands."""
    return sum(
        span.image.tokens - max(span.image.rows, span.image.columns) for span in images if span.end <= index
    )


def positions(images: Sequence[ImageSpan], start: int, stop: int) -> npt.NDArray[np.int_]:
    """[3, rows] for the prompt's rows from `start` to `stop`."""
    places = np.tile(np.arange(start, stop) - lag_at(images, start), (3, 1))
    for span in images:
        if span.start < stop and start < span.end:
            first, last = max(span.start, start), min(span.end, stop)
            down, across = np.divmod(np.arange(first, last) - span.start, span.image.columns)
            time = span.start - lag_at(images, span.start)
            places[:, first - start : last - start] = time + np.stack([0 * down, down, across])
            places[:, last - start :] -= lag_at([span], span.end)
    return places


@dataclass(frozen=True)
class ImageEmbeddings:
    """The images in a prefill of the prompt. It cannot run until the engine has put their rows in `encoded`."""

    images: Sequence[ImageSpan]  # all of the prompt's
    start: int
    stop: int
    encoded: dict[bytes, mx.array]  # by digest: [tokens, hidden]

    @property
    def own(self) -> list[ImageSpan]:
        return [span for span in self.images if span.start < self.stop and self.start < span.end]

    @property
    def missing(self) -> list[ImageSpan]:
        return [span for span in self.own if span.image.digest not in self.encoded]

    def merged_into(self, embedded: mx.array) -> mx.array:
        """The prefill's embeddings, with the images' rows in place of their placeholders'."""
        pieces, done = [], self.start
        for span in self.own:
            first, last = max(span.start, self.start), min(span.end, self.stop)
            rows = self.encoded[span.image.digest][first - span.start : last - span.start]
            pieces += [embedded[done - self.start : first - self.start], rows.astype(embedded.dtype)]
            done = last
        return mx.concatenate([*pieces, embedded[done - self.start :]])

    def angles(self, config: TargetConfig) -> RopeAngles:
        """The three positions take turns along a head's pairs, and time has those that are left over."""
        shape = config.attention
        pairs = np.arange(shape.rotated_dims // 2)
        axes = np.where(pairs < 3 * np.take(shape.sections, pairs % 3), pairs % 3, 0)
        places = positions(self.images, self.start, self.stop)[axes].T
        # Rounded as for text.
        return RopeAngles.by(places.astype(np.float32) * (1 / np.array(config.periods())))
