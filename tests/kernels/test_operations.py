"""Every operation, on every back end, against `reference` computed in float32."""

import dataclasses
import functools
import importlib
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from clover_serve.kernels import reference
from clover_serve.kernels.backend import Backend, BackendUnavailableError
from clover_serve.kernels.check import disagreement
from tests.kernels.case import DTYPES, Case

CASES: dict[str, Case] = {
    f"{case.operation}-{case.id}": case
    for file in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in importlib.import_module(f"tests.kernels.{file.stem}").CASES
}

# A case's back ends are neighbours, so that they share its arguments and its expected result.
RUNS = [
    (name, backend)
    for name, case in CASES.items()
    for backend in ("reference", "metal", "cpu")
    if backend != "reference" or case.oracle is None
]


@functools.cache
def load(name: str) -> Backend:
    if name == "metal":
        from clover_serve.kernels import metal
        from tests.support.emulator import kernel_factory

        return metal.backend(kernel_factory())
    if name == "cpu":
        from clover_serve.kernels import cpu

        return cpu.backend()
    return Backend(name, {operation: getattr(reference, operation) for operation in reference.__all__})


def in_float32(value):
    """The same arguments, with no 16-bit float left in them."""
    if isinstance(value, mx.array):
        return value.astype(in_float32(value.dtype))
    if isinstance(value, mx.Dtype):
        return mx.float32 if value in DTYPES.values() else value
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{key: in_float32(part) for key, part in vars(value).items()})
    if isinstance(value, tuple | list):
        parts = [in_float32(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


@functools.lru_cache(maxsize=1)
def arguments(name: str) -> tuple:
    return CASES[name].build()


@functools.lru_cache(maxsize=1)
def expected(name: str):
    case = CASES[name]
    return (case.oracle or getattr(reference, case.operation))(*in_float32(arguments(name)))


def activation_type(args: tuple) -> mx.Dtype:
    types = (arg.dtype if isinstance(arg, mx.array) else arg for arg in args)
    return next((t for t in types if isinstance(t, mx.Dtype) and t in DTYPES.values()), mx.float32)


def layout(result) -> list:
    return [(part.shape, part.dtype) for _, part in tree_flatten(result) if part is not None]


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_a_back_end_agrees_with_the_reference(name, backend):
    case, args = CASES[name], arguments(name)
    try:
        operation = load(backend).operations.get(case.operation)
    except BackendUnavailableError as error:
        pytest.skip(str(error))

    actual = None if operation is None else operation(*args)
    if actual is None:
        assert backend not in case.served_by, "it declined a case that it must serve"
        return
    assert layout(actual) == layout(getattr(reference, case.operation)(*args))  # traced, not computed
    assert disagreement(actual, expected(name), case.dtype or activation_type(args)) is None


LIGHT_CASES = [
    *(
        f"delta_step-{name}"
        for name in ("f32", "nothing-kept", "all-kept", "long-tape", "uneven-heads", "true-3")
    ),
    *(f"gated_linear-{name}" for name in ("f32-3bit-g32-2", "bf16-nvfp4-2", "narrow-5", "true-1", "true-8")),
]


@pytest.mark.parametrize("name", LIGHT_CASES)
def test_a_light_variant_agrees_with_the_reference(name):
    operation, args = CASES[name].operation, arguments(name)
    actual = load("metal").variants[operation]["light"](*args)
    assert layout(actual) == layout(getattr(reference, operation)(*args))
    assert disagreement(actual, expected(name), activation_type(args)) is None
