"""The launcher, which turns the `.metal` files in `shaders/` into kernel launches."""

import struct
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import mlx.core as mx

KernelFactory = Callable[..., Any]
"""`mx.fast.metal_kernel`, or something with its signature."""

Output = tuple[Sequence[int], mx.Dtype]

LANES = 32
"""Threads in a simdgroup."""


class Launcher:
    """A launcher of kernels by name. `NAME.metal` is the body, after `common.h` and any other `.h` asked for."""

    def __init__(self, factory: KernelFactory = mx.fast.metal_kernel) -> None:
        self._factory = factory
        self._kernels: dict[tuple[str, int], Any] = {}

    def __call__(
        self,
        name: str,
        *,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, Output],
        template: Mapping[str, int | mx.Dtype],
        groups: tuple[int, int, int],
        threads: int,
        headers: Sequence[str] = (),
        streams: int = 0,
    ) -> list[mx.array]:
        """Run a grid of whole threadgroups, each a row of `threads`. A kernel's argument names never vary.

        But with `streams`, some are numbered, one for each stream: `cache0`, `cache1` and so on.
        """
        if (name, streams) not in self._kernels:
            self._kernels[name, streams] = self._factory(
                name=name,
                input_names=list(inputs),
                output_names=list(outputs),
                header="".join(shader(f"{header}.h") for header in ("common", *headers)) + own_macro(streams),
                source=shader(f"{name}.metal"),
            )
        shapes, dtypes = zip(*outputs.values(), strict=True)
        results: list[mx.array] = self._kernels[name, streams](
            inputs=list(inputs.values()),
            template=list(template.items()),
            grid=(groups[0] * threads, groups[1], groups[2]),
            threadgroup=(threads, 1, 1),
            output_shapes=shapes,
            output_dtypes=dtypes,
        )
        return results


def own_macro(streams: int) -> str:
    """`OWN(name)` is the buffer of that name and of the number in `stream`. MLX binds no arrays of buffers."""
    choices = "".join(f"stream == {index} ? name##{index} : " for index in range(1, streams))
    return f"#define OWN(name) ({choices}name##0)\n" if streams else ""


def shader(file: str) -> str:
    return (resources.files(__package__) / "shaders" / file).read_text(encoding="utf-8")


def float_bits(value: float) -> int:
    """A constant of the model, not negative, as a template value. A kernel reads it with `as_type<float>`."""
    return int.from_bytes(struct.pack("<f", value), "little")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
