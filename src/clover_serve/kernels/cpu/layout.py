"""The interleaved layout of weights, which `Matrix` describes."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from ctypes import CDLL, addressof, byref

from clover_serve.kernels.operands import Matrix
from .arrays import NotServedError, from_buffer
from .structs import matrix_struct


def interleave(library: CDLL, matrices: Iterable[Matrix]) -> None:
    """Rewrite the quantized ones in place. Those that share an array, or do not fit the layout, stay as they are."""
    places = {}
    for matrix in matrices:
        if matrix.bits and not matrix.panel_rows:
            with suppress(TypeError):  # a view with gaps or repeats
                places[matrix] = [addressof(from_buffer(array)) for array in matrix.arrays]
    owners = Counter(place for own in places.values() for place in own)
    for matrix, own in places.items():
        if all(owners[place] == 1 for place in own):
            with suppress(NotServedError):
                struct = matrix_struct(matrix)
                library.interleave(byref(struct))
                matrix.panel_rows = struct.panel_rows
