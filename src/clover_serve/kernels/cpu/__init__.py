"""The `cpu` back end: C kernels with vector instructions and threads, compiled for the host on first use.

Kernels compute at once, on MLX's own memory. The Python here checks shapes and types, so that C can trust
them; csrc/tile.h explains the product that the large kernels share. With 16-bit activations, a quantized
product rounds them to 8 bits in blocks of 32. With float32, nothing is rounded. Either way, a row's result
does not depend on how many rows share the call, nor on the number of threads.
"""

import os
from functools import partial

from clover_serve.kernels.backend import Backend, Operation
from clover_serve.util.errors import CloverError
from . import attention, dense, layout, recurrence, selection
from .build import load_library, usable_instruction_sets
from .replay import Replayer

KERNELS: tuple[Operation, ...] = (
    dense.embed,
    dense.linear,
    dense.gated_linear,
    dense.precise_linear,
    dense.experts,
    dense.add_norm,
    dense.conv_in,
    dense.conv_out_norm,
    recurrence.delta_step,
    recurrence.delta_batch,
    recurrence.delta_chunk,
    recurrence.delta_preview,
    attention.split_heads,
    attention.split_batch,
    attention.split_context,
    attention.pack_heads,
    attention.attend,
    attention.attend_shared,
    attention.attend_chunk,
    selection.route,
    selection.penalize,
    selection.draw,
    selection.shortlist,
    selection.logsumexp,
    selection.select_chain,
)

MAX_THREADS = 1024
MAX_STREAMS = 16
"""In one call. Attention holds 4 MB for each of its rows at 128K tokens."""


def backend(instruction_set: str | None = None) -> Backend:
    """By default, the fastest build that this processor can run. Raises BackendUnavailableError."""
    threads = thread_count()
    library = load_library(instruction_set or usable_instruction_sets()[0])
    library.start_threads(threads)
    replayer = Replayer(library)
    return Backend(
        "cpu",
        {kernel.__name__: replayer.bind(kernel) for kernel in KERNELS},
        lazy=False,
        max_streams=MAX_STREAMS,
        replay=replayer.compile,
        interleave=partial(layout.interleave, library),
        interleave_expert=partial(layout.interleave_expert, library),
    )


def thread_count() -> int:
    """`CLOVER_THREADS`, or one for each core that this process may use."""
    if chosen := os.environ.get("CLOVER_THREADS", "").strip():
        if not chosen.isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
            raise CloverError(f"CLOVER_THREADS is {chosen!r}; set it to a number from 1 to {MAX_THREADS}.")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
