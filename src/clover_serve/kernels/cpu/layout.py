"""The interleaved layout of weights, which `Matrix` describes, and the pages that they lie on."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from ctypes import CDLL, addressof, byref, c_size_t

from clover_serve.kernels.operands import Matrix
from .arrays import NotServedError, from_buffer
from .structs import matrix_struct

LEAST_ON_HUGE_PAGES = 1 << 18  # bytes
MOVER = "huge-pages"  # the thread's name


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
                library.interleave(byref(struct), 0, struct.experts)
                matrix.panel_rows = struct.panel_rows
    spans = [
        (array.nbytes, place)
        for matrix, own in places.items()
        for array, place in zip(matrix.arrays, own, strict=True)
        if array.nbytes >= LEAST_ON_HUGE_PAGES
    ]
    if spans:  # the system copies every byte, which the start need not wait for
        threading.Thread(
            target=use_huge_pages, args=(library, sorted(spans)), name=MOVER, daemon=True
        ).start()


def interleave_expert(library: CDLL, bank: Matrix, index: int) -> None:
    """Give one expert, which has just been written row by row, the layout of its bank."""
    if bank.panel_rows:
        library.interleave(byref(matrix_struct(bank)), index, 1)


def use_huge_pages(library: CDLL, spans: list[tuple[int, int]]) -> None:
    """Each span is a size and an address. It holds no array, so that a model can be unloaded meanwhile."""
    for size, start in spans:
        library.use_huge_pages(c_size_t(start), c_size_t(start + size))


def wait_for_huge_pages() -> None:
    """For benchmarks: passes are slower until the weights have moved."""
    for thread in threading.enumerate():
        if thread.name == MOVER:
            thread.join()
