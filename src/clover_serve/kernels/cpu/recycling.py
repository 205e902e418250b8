"""Large outputs that need not be filled with zeros first. MLX has no way to leave a new array uninitialised."""

import copy
import weakref
from collections import deque

import mlx.core as mx

from .arrays import template, zeros

MOST_DROPPED = 64
"""The recurrent memories that two streams drop in a cycle: 134 MB at Clover's size."""


class Recycler:
    """A source of float32 arrays of one shape, made of the memory of those that have been dropped.

    A view or a lazy graph may still refer to that memory. MLX updates an array in place only if nothing else
    does, and copies it otherwise, so a trivial update makes each one safe to overwrite.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._dropped: deque[mx.array] = deque(maxlen=MOST_DROPPED)
        self._safe: list[mx.array] = []

    def take(self) -> mx.array:
        """An array of unspecified values."""
        if not self._safe:
            corner, start = template((1,) * len(self._shape), mx.float32), template((1,), mx.int32)
            safe = [
                mx.slice_update(self._dropped.pop(), corner, start, (0,)) for _ in range(len(self._dropped))
            ]
            mx.eval(safe)  # together, as each evaluation is a hand-over to MLX's thread
            self._safe = safe
        array = self._safe.pop() if self._safe else zeros(self._shape, mx.float32)
        weakref.finalize(array, keep, weakref.ref(self._dropped), copy.copy(array))
        return array


def keep(dropped: "weakref.ref[deque[mx.array]]", array: mx.array) -> None:
    if (arrays := dropped()) is not None:
        arrays.append(array)


RECYCLERS: weakref.WeakValueDictionary[tuple[int, ...], Recycler] = weakref.WeakValueDictionary()


def recycler(*shape: int) -> Recycler:
    """The one for that shape. It and its memory go with its last holder."""
    return RECYCLERS.setdefault(shape, Recycler(shape))


def blank(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """An output as its kernel would make it: recycled if there is a source of that shape, and otherwise zeros."""
    source = RECYCLERS.get(shape) if dtype == mx.float32 else None
    return source.take() if source else zeros(shape, dtype)
