"""Runs a compiled kernel over buffers, and puts its faults into words."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.support.emulator.compiler import MAX_FRAME_BYTES, Program
from tests.support.emulator.errors import CompileError, KernelFault

MAX_THREADS = 1024
# Not a power of two, so that the tops of the stacks fall in different cache sets.
_STACK_BYTES = 4 * MAX_FRAME_BYTES + 320

_Triple = ctypes.c_int64 * 3


class _Region(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_int64), ("written", ctypes.c_void_p))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", _Triple),
        ("group", _Triple),
        ("buffers", ctypes.POINTER(_Region)),
        ("buffer_count", ctypes.c_int64),
        ("stacks", ctypes.c_void_p),
        ("stack_size", ctypes.c_int64),
        ("fault", ctypes.c_int64),
        ("details", _Triple),
        ("thread_index", ctypes.c_int64),
        ("group_position", _Triple),
    )


@dataclass(frozen=True)
class Buffer:
    data: np.ndarray
    written: np.ndarray | None = None  # for an output: a flag per byte

    def region(self) -> _Region:
        low, high = np.lib.array_utils.byte_bounds(self.data)
        written = None if self.written is None else self.written.ctypes.data
        return _Region(self.data.ctypes.data, high - self.data.ctypes.data if high > low else 0, written)


# In the order of `Fault` in runtime.h.
_FAULTS = (
    None,
    "out-of-bounds read of {c} bytes at byte {b} of `{array}`",
    "out-of-bounds write of {c} bytes at byte {b} of `{array}`",
    "write to the input `{array}`, at byte {b}",
    "misaligned access at byte {b} of `{array}`: its type needs a multiple of {c}",
    "race at byte {b} of `{array}`: another thread {other_access} it, with no barrier between",
    "divergent barrier: this thread {own_place}, but thread {c} {other_place}",
    "divergent simd operation: this thread {own_place}, but thread {c} {other_place}",
    "the kernel declares {a} bytes of threadgroup memory, and Metal allows 32768",
    "{trap}",
    "an argument that must be the same in every lane is not: the simdgroup {own_place}",
)
_TOO_MUCH_MEMORY = 8
# By the numbers of clang's run-time checks.
_TRAPS = {3: "integer division by zero", 20: "shift by the type's width or more"}


def run(program: Program, buffers: Sequence[Buffer], grid: Sequence[int], group: Sequence[int]) -> None:
    if not 0 < math.prod(group) <= MAX_THREADS:
        raise ValueError(f"A threadgroup has 1 to {MAX_THREADS} threads, not {math.prod(group)}.")
    if not math.prod(grid):
        return
    regions = (_Region * len(buffers))(*(buffer.region() for buffer in buffers))
    sizes = _Triple(*grid), _Triple(*map(min, group, grid))
    launch = _Launch(*sizes, regions, len(buffers), _stacks().ctypes.data, _STACK_BYTES)
    program.library.emu_run(ctypes.byref(launch))
    if launch.fault == _TOO_MUCH_MEMORY:
        raise CompileError(_describe(launch, program))
    if launch.fault:
        where = f"thread {launch.thread_index} of threadgroup {tuple(launch.group_position)}"
        raise KernelFault(f"{program.name}: {_describe(launch, program)} ({where})")


def _describe(launch: _Launch, program: Program) -> str:
    def place(site: int) -> str:
        return f"waits at line {site // 1024}" if site else "has left"

    a, b, c = launch.details
    return _FAULTS[launch.fault].format(
        a=a,
        b=b,
        c=c,
        array=program.regions.get(a, "no array"),
        other_access="read" if c else "wrote",
        own_place=place(a),
        other_place=place(b),
        trap=_TRAPS.get(a, "out-of-bounds index into an array or vector"),
    )


@cache
def _stacks() -> np.ndarray:
    return np.empty(MAX_THREADS * _STACK_BYTES, np.uint8)
