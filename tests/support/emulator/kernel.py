"""`mx.fast.metal_kernel`, on a machine without Metal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from tests.support.emulator.compiler import compile_kernel
from tests.support.emulator.errors import KernelFault
from tests.support.emulator.execution import Buffer, run

_real_metal_kernel = mx.fast.metal_kernel  # bound now: a test may put the emulator in its place
_POISON = 0xFF  # NaN in every floating type
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    **options: Any,
) -> Callable[..., list[mx.array]]:
    """The kernel runs when it is called, so it cannot be traced by `mx.compile`."""
    real = _real_metal_kernel(
        name, input_names, output_names, source, header, ensure_row_contiguous, atomic_outputs, **options
    )

    def call(*, inputs: Sequence[Any], **launch: Any) -> list[mx.array]:
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        text, grid, group = _generated(real, arrays, launch)
        program = compile_kernel(text)

        buffers = {}
        for input_name, array in zip(input_names, arrays, strict=True):
            buffers |= _input_buffers(input_name, array, ensure_row_contiguous)
        outputs = list(zip(output_names, launch["output_shapes"], launch["output_dtypes"], strict=True))
        for output_name, shape, dtype in outputs:
            buffers[output_name] = _output_buffer(math.prod(shape), dtype, launch.get("init_value"))

        run(program, [buffers[parameter] for parameter in program.buffers], grid, group)
        return [_result(f"{name}: `{key}`", buffers[key], shape, dtype) for key, shape, dtype in outputs]

    return call


def _generated(
    kernel: Any, arrays: list[mx.array], launch: dict[str, Any]
) -> tuple[str, list[int], list[int]]:
    """The source, grid and threadgroup that MLX would hand to Metal."""
    records: list[dict[str, Any]] = []
    mx.export_function(
        records.append, lambda _, *traced: kernel(inputs=traced, **launch), mx.array(0), *arrays
    )
    [arguments] = [record["arguments"] for record in records if record.get("name") == "CustomKernel"]
    return arguments[1], arguments[3:6], arguments[6:9]


def _input_buffers(name: str, array: mx.array, contiguous: bool) -> dict[str, Buffer]:
    data = np.asarray(array.view(_UNSIGNED[array.itemsize]))
    if contiguous:
        data = np.require(data, requirements="C")
    return {
        name: Buffer(data),
        f"{name}_shape": Buffer(np.array(data.shape, np.int32)),
        f"{name}_strides": Buffer(np.array(data.strides, np.int64) // data.itemsize),
        f"{name}_ndim": Buffer(np.array(data.ndim, np.int32)),
    }


def _output_buffer(size: int, dtype: mx.Dtype, init_value: float | None) -> Buffer:
    if init_value is None:
        return Buffer(np.full(size * dtype.size, _POISON, np.uint8), np.zeros(size * dtype.size, bool))
    filled = mx.full(size, init_value).astype(dtype)
    return Buffer(np.array(filled.view(mx.uint8)), np.ones(size * dtype.size, bool))


def _result(label: str, buffer: Buffer, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    if not buffer.written.all():
        missed = ~buffer.written.reshape(-1, dtype.size).all(axis=1)
        first = [int(index) for index in np.unravel_index(missed.argmax(), shape)]
        raise KernelFault(
            f"{label} has {missed.sum()} of {missed.size} elements unwritten, the first at {first}"
        )
    return mx.array(buffer.data.view(f"u{dtype.size}").reshape(shape)).view(dtype)
