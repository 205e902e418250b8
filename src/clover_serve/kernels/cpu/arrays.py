"""How MLX's arrays reach C: by address, without a copy."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

FLOAT_TYPES = {mx.float32: 0, mx.bfloat16: 1, mx.float16: 2}
"""The numbers that simd.h gives them."""

MAX_WIDTH = 1 << 15
"""Kernels keep a few rows on the stack, so they serve none wider than this."""

Address = ctypes.Array[ctypes.c_char]
from_buffer: Callable[[Any], Address] = (ctypes.c_char * 0).from_buffer

SMALL_ARRAY = 1 << 18

ZERO_PAGES = np.zeros(3 << 18, dtype=np.float32)
"""Enough for a recurrent memory. It is never written, so the system backs all of it with one cached page."""


class NotServedError(Exception):
    """The kernel does not handle these operands, so the call goes to `reference`."""


def require(condition: object) -> None:
    if not condition:
        raise NotServedError


def address(array: mx.array) -> Address:
    """Evaluates the array. The result keeps it alive, and keeps MLX from reusing its memory."""
    try:
        return from_buffer(array)
    except TypeError:  # a view with gaps or repeats
        return from_buffer(mx.contiguous(array))


def checked(array: mx.array, dtype: mx.Dtype, *shape: int) -> Address:
    """The address of an array that must have exactly this type and shape."""
    if array.shape != shape or array.dtype != dtype:
        raise NotServedError
    return address(array)


def float_type(array: mx.array, axes: int) -> int:
    """C's number for the type of an array that must hold floats, have this many axes and not be empty."""
    number = FLOAT_TYPES.get(array.dtype)
    if number is None or array.ndim != axes or not array.size:
        raise NotServedError
    return number


def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """A new array for a kernel to write in. MLX has no way to leave one uninitialised.

    `mx.zeros` is evaluated on MLX's worker thread. Copying zeros on this thread spares that hand-over.
    """
    size = math.prod(shape)
    if size <= SMALL_ARRAY:
        return mx.from_dlpack(template(shape, dtype), copy=True)
    if size <= ZERO_PAGES.size and dtype == mx.float32:
        return mx.from_dlpack(ZERO_PAGES[:size].reshape(shape), copy=True)
    return mx.zeros(shape, dtype)


@functools.lru_cache(maxsize=256)
def template(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros to copy. All of one type are views of the same memory."""
    array = small_zeros(dtype)[: math.prod(shape)].reshape(shape)
    mx.eval(array)
    return array


@functools.cache
def small_zeros(dtype: mx.Dtype) -> mx.array:
    array = mx.zeros(SMALL_ARRAY, dtype)
    mx.eval(array)
    return array


def finish(status: int) -> None:
    """C declines a call if an index is out of range or memory runs out."""
    if status:
        raise NotServedError
