"""Replay, which is this back end's `mx.compile`: a function's calls to C are recorded, and repeated without its Python.

A recording sees only C, so it holds only for a function that leaves all its work to the kernels. That is tested by
recording twice. Any array that MLX made on the way then has another address, and the function stays as it is.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from clover_serve.kernels.backend import Operation
from .arrays import NotServedError, address
from .recycling import blank

ARENA_BYTES, ALIGNMENT = 64 << 20, 64
"""A verify of 24 rows needs 24 MB for its logits. The rest is never touched, and takes no memory."""

Function = Callable[..., Any]


class Place(NamedTuple):
    """An address within one of the arrays that change from call to call: the arguments, then the results."""

    slot: int
    offset: int


class Recording:
    """One run of a function. It stands in for the library, and keeps alive all that C was shown."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.calls: list[tuple[Function, tuple[object, ...]]] = []
        self.made: list[mx.array] = []  # what the kernels returned

    def __getattr__(self, name: str) -> Function:
        return partial(self._call, getattr(self._library, name))

    def _call(self, function: Function, *args: object) -> object:
        self.calls.append((function, args))
        return function(*args)


class Replay:
    """A recording, ready to run on other arrays of the same shapes. Its intermediates lie in the arena."""

    def __init__(self, recording: Recording, given: list[mx.array], result: object, arena: int) -> None:
        """Raises NotServedError if a result is not a kernel's own, or the arena is too small."""
        made = {id(array): array for array in recording.made if not any(array is each for each in given)}
        fresh = [made.pop(id(array)) for array in arrays_of(result) if id(array) in made]
        slots = {id(array): slot for slot, array in enumerate((*given, *fresh))}
        if any(id(array) not in slots for array in arrays_of(result)):
            raise NotServedError
        self._fresh = [(array.shape, array.dtype) for array in fresh]
        self._result = tree_map(lambda leaf: slots[id(leaf)] if isinstance(leaf, mx.array) else None, result)

        homes, free = {}, arena
        for key, array in made.items():
            homes[key], free = free, free + -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        if free > arena + ARENA_BYTES:
            raise NotServedError
        spans = [(number(address(each)), each.nbytes, id(each)) for each in (*given, *fresh, *made.values())]
        self._moving: dict[Place, ctypes.c_void_p] = {}
        self.signature: list[object] = [self._fresh, self._result]  # equal for two runs that did the same

        def operand(value: object) -> object:
            own = number(value)
            for start, size, key in () if isinstance(value, int | ctypes.c_float | None) else spans:
                if start <= own < start + size and key in slots:
                    self.signature.append(place := Place(slots[key], own - start))
                    return self._moving.setdefault(place, ctypes.c_void_p())
                if start <= own < start + size:
                    value = ctypes.c_void_p(homes[key] + own - start)
            self.signature.append(number(value))
            return value

        self._calls = [(function, tuple(map(operand, args))) for function, args in recording.calls]
        self.signature.append([function.__name__ for function, _ in self._calls])

    def __call__(self, given: list[mx.array]) -> object:
        """None if C declines a call."""
        arrays = [*given, *[blank(*like) for like in self._fresh]]
        held = {slot: address(arrays[slot]) for slot, _ in self._moving}
        for (slot, offset), pointer in self._moving.items():
            pointer.value = ctypes.addressof(held[slot]) + offset
        for function, args in self._calls:
            if function(*args):
                return None
        return tree_map(lambda slot: None if slot is None else arrays[slot], self._result)


class Replayer:
    """The kernels' way to the library, which can record them. One thread at a time may use it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._recording: Recording | None = None
        self._arena = np.empty(ARENA_BYTES + ALIGNMENT, np.uint8)

    def bind(self, kernel: Operation) -> Operation:
        def operation(*args: object) -> object:
            recording = self._recording
            try:
                result = kernel(recording or self._library, *args)
            except NotServedError:
                return None
            if recording:
                recording.made += arrays_of(result)
            return result

        return operation

    def compile(self, function: Function) -> Function:
        """As for `mx.compile`, it must be pure. It returns arrays and Nones, and may read no array's values itself."""
        first_runs: dict[object, Replay] = {}
        replays: dict[object, Replay | None] = {}

        def replayed(*args: object) -> object:
            found = leaves(args)
            key = tuple([(leaf.shape, leaf.dtype) if isinstance(leaf, mx.array) else leaf for leaf in found])
            if key in replays:
                replay = replays[key]
                result = replay([leaf for leaf in found if isinstance(leaf, mx.array)]) if replay else None
                return function(*args) if result is None else result
            result, replay = self._record(function, args)
            if replay and key not in first_runs:
                first_runs[key] = replay
            else:
                first = first_runs.pop(key, None)
                replays[key] = replay if first and replay and first.signature == replay.signature else None
            return result

        return replayed

    def _record(self, function: Function, args: tuple[object, ...]) -> tuple[object, Replay | None]:
        """It runs on copies, so that no two arguments share an address."""
        args = tree_map(
            lambda leaf: mx.from_dlpack(leaf, copy=True) if isinstance(leaf, mx.array) else leaf, args
        )
        given = arrays_of(args)
        self._recording = recording = Recording(self._library)
        try:
            result = function(*args)
        finally:
            self._recording = None
        try:
            return result, Replay(
                recording, given, result, -(-self._arena.ctypes.data // ALIGNMENT) * ALIGNMENT
            )
        except NotServedError:
            return result, None


def leaves(tree: object) -> list[Any]:
    if not isinstance(tree, list | tuple):
        return [tree]
    found = []
    for each in tree:
        found += leaves(each) if isinstance(each, (list, tuple)) else [each]
    return found


def arrays_of(tree: object) -> list[mx.array]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, mx.array)]


def number(operand: Any) -> Any:
    """What C receives for it."""
    if isinstance(operand, int | None):
        return operand
    return (
        operand.value if isinstance(operand, ctypes.c_float) else ctypes.cast(operand, ctypes.c_void_p).value
    )
