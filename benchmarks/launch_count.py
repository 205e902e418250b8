"""Counts the kernels that a function would launch on Metal, on any machine and without running it.

The function's graph is built twice. As MLX would evaluate it, after any `mx.compile` has fused it, the graph
gives a launch for every primitive that is not a view. As `mx.export_function` reports it, with shapes and
arguments, it gives the copies and second passes that `launch_costs` knows of.

Export merges identical operations on identical inputs, so the extras of such twins are counted once. State is
taken to be updated in place when the graph reads it once, which holds if the caller drops the old arrays.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

import mlx.core as mx

from benchmarks.launch_costs import (
    VIEWS,
    Node,
    Operand,
    extra_launches,
    is_vector_attention,
    output_layouts,
    row_major,
)

T = TypeVar("T")

_STAND_IN = "stand_in_"
# A graph's labels name the variant of a primitive; export names the primitive.
_FAMILIES = {"Reduce": "And|Or|Sum|Prod|Min|Max", "Scan": r"Cum\w+", "Compiled": r"Compiled\w*"}


class Launches(Counter[str]):
    """Launches by primitive or custom kernel. Fused elementwise operations are under "Compiled"."""

    sources: frozenset[str] = frozenset()
    """Each distinct text that Metal would have to compile for a custom kernel."""


def count_launches(fn: Callable[..., Any], *examples: Any, compiled: bool = False) -> Launches:
    """The launches that produce every array in the result of `fn(*examples)`.

    `fn` is called twice and must not keep what it computes. The examples are arrays, or lists, tuples and
    dicts of them, and only their shapes matter. Weights that `fn` reaches by itself must be evaluated or
    `hollow`. With `compiled`, the count is that of `mx.compile(fn)`.
    """
    arguments = _placeholders(examples)

    def outputs(*given: Any) -> list[mx.array]:
        return list(_arrays(fn(*given)))

    with mock.patch.multiple(mx.fast, **_FAST), mock.patch.multiple(mx, **_CORE):
        with _compilation(enabled=True):
            labels = with_metal_kernels(
                lambda: _labels((mx.compile(outputs) if compiled else outputs)(*arguments))
            )
        with _compilation(enabled=False):
            records = _export(lambda: outputs(*arguments))

    launches = _count_from_export(records)
    launches.update(label for label in labels if label not in VIEWS and label != "CustomKernel")
    return launches


def hollow(holder: T) -> T:
    """Empties, in place, every array that `holder` reaches: each keeps its shape and type, in a few bytes.

    Build a model of any size from lazy arrays and hollow it. The operations that made its weights are
    forgotten without being run, and the weights count as ordinary dense arrays.
    """
    for array in _arrays(holder):
        array[...] = _placeholder(array)
        mx.eval(array)
    return holder


def with_metal_kernels(fn: Callable[[], T]) -> T:
    """Calls `fn` where `mx.fast.metal_kernel` builds its graph even without Metal."""
    results = []
    _export(lambda: results.append(fn()) or [mx.array(0)])
    return results[0]


# ---- The two graphs


def _export(outputs: Callable[[], list[mx.array]]) -> list[dict[str, Any]]:
    """Each thread has its own cache of `mx.compile` traces, so stand-ins never leak into the caller's."""
    records: list[dict[str, Any]] = []
    with ThreadPoolExecutor(1) as thread:
        traced = thread.submit(mx.export_function, records.append, lambda _: outputs(), mx.array(0))
        thread.submit(mx.clear_streams)  # left to the thread's exit, this can abort a closing interpreter
    traced.result()
    return records


@contextmanager
def _compilation(enabled: bool) -> Iterator[None]:
    traces: list[None] = []
    probe = mx.compile(lambda x: traces.append(None) or x)
    probe(probe(mx.array(0)))  # MLX has no getter for this switch
    (mx.enable_compile if enabled else mx.disable_compile)()
    try:
        yield
    finally:
        (mx.enable_compile if len(traces) == 1 else mx.disable_compile)()


def _labels(outputs: list[mx.array]) -> list[str]:
    dot = io.StringIO()
    mx.export_to_dot(dot, *outputs)
    labels = re.findall(r'\[label ="(\w+)[^"]*", shape=rectangle\]', dot.getvalue())
    return [
        next((name for name, of in _FAMILIES.items() if re.fullmatch(of, label)), label) for label in labels
    ]


def _count_from_export(records: list[dict[str, Any]]) -> Launches:
    """Custom kernels and stand-ins, and the extra launches of every primitive."""
    primitives = [record for record in records if record["type"] == "primitive"]
    [results] = [record["outputs"] for record in records if record["type"] == "outputs"]
    reads = Counter(name for read in (results, *(r["inputs"] for r in primitives)) for name, _, _ in read)
    operands: dict[str, Operand] = {}
    launches, sources = Launches(), set()

    for record in primitives:
        inputs = [
            operands.get(name) or Operand(row_major(shape), dtype.size, reads[name] == 1, sliced=False)
            for name, shape, dtype in record["inputs"]
        ]
        node = Node(record["name"], record["arguments"], inputs, [shape for _, shape, _ in record["outputs"]])
        if node.name == "CustomKernel":
            source = node.arguments[1]
            if stand_in := re.search(rf"// {_STAND_IN}(\w+)(.*)", source):
                node = Node(stand_in[1], [int(word) for word in stand_in[2].split()], inputs, node.shapes)
                launches[node.name] += node.name not in VIEWS
            else:
                sources.add(source)
                launches[_kernel_name(node.arguments[0])] += 1
        launches.update(extra_launches(node))

        shared = inputs[0] if node.name in VIEWS and not extra_launches(node) else None
        for (name, _, dtype), layout in zip(record["outputs"], output_layouts(node), strict=True):
            reusable = reads[name] == 1 and (shared is None or (shared.reusable and len(node.shapes) == 1))
            lost_bytes = shared.layout.size * shared.itemsize - layout.size * dtype.size if shared else 0
            operands[name] = Operand(
                layout, dtype.size, reusable, bool(shared and shared.sliced) or lost_bytes > 16384
            )

    launches = Launches(+launches)
    launches.sources = frozenset(sources)
    return launches


def _kernel_name(full_name: str) -> str:
    """MLX follows a kernel's name with its template values and its arguments' types."""
    suffix = r"(?:\d+|(?:bool|half|float|b?float16_t|u?int\d+_t)[cs]?)"
    return re.match(rf"custom_kernel_(\w+?)_+{suffix}(?:_|$)", full_name)[1]


# ---- Arrays without memory


def _placeholder(like: mx.array) -> mx.array:
    array = mx.broadcast_to(mx.array(0, like.dtype), like.shape)
    mx.eval(array)
    return array


def _placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _placeholders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(map(_placeholders, value))
    return _placeholder(value) if isinstance(value, mx.array) else value


def _arrays(holder: Any) -> Iterator[mx.array]:
    """Every array in `holder`, through containers and attributes."""
    pending, seen = [holder], {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, mx.array):
            yield value
            continue
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        pending += getattr(value, "__dict__", {}).values()
        pending += (getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ()))


# ---- Stand-ins for calls that are one primitive on Metal, but that other builds expand or export refuses


def _stand_in(primitive: str, inputs: Sequence[Any], result: Any, *arguments: int) -> Any:
    """One node with the shape of `result`, which is an array or a list of them."""
    inputs = [value for value in inputs if isinstance(value, mx.array)]
    like = [result] if isinstance(result, mx.array) else result
    kernel = mx.fast.metal_kernel(
        name=primitive,
        input_names=[f"input{i}" for i in range(len(inputs))],
        output_names=[f"output{i}" for i in range(len(like))],
        source=" ".join([f"// {_STAND_IN}{primitive}", *map(str, arguments)]),
    )
    outputs = kernel(
        inputs=inputs,
        output_shapes=[array.shape for array in like],
        output_dtypes=[array.dtype for array in like],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
    return outputs[0] if isinstance(result, mx.array) else outputs


def _one_node(primitive: str, real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _stand_in(primitive, [*args, *kwargs.values()], real(*args, **kwargs))


def _norm(primitive: str, real: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def norm(x: mx.array, weight: mx.array | None, *args: Any, **kwargs: Any) -> mx.array:
        result = real(x, weight, *args, **kwargs)
        operands = [
            a.astype(result.dtype) for a in (x, weight, *args, *kwargs.values()) if isinstance(a, mx.array)
        ]
        return _stand_in(primitive, operands, result)

    return norm


def _rope(x: mx.array, dims: int, *, real: Callable[..., mx.array] = mx.fast.rope, **kwargs: Any) -> mx.array:
    return _stand_in("RoPE", [x, *kwargs.values()], real(x, dims, **kwargs), dims)


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, real: Any = mx.fast.scaled_dot_product_attention, **kwargs: Any
) -> mx.array:
    """Shapes that Metal has no fused kernel for stay expanded, as they do there."""
    forced = kwargs.pop("force_fused", False)
    result = real(q, k, v, **kwargs)
    (_, _, rows, dim), keys = q.shape, k.shape[2]
    no_mask_array = not isinstance(kwargs.get("mask"), mx.array)
    if rows > 8:
        fused = dim in (64, 72, 80, 96, 128) or (dim == 256 and (forced or (rows >= 512 and no_mask_array)))
    elif is_vector_attention(q.shape, k.shape):
        fused = dim in (64, 96, 128, 256) and rows <= keys
    else:  # the kernel that splits the keys
        fused = dim == 256 and keys >= 128 and no_mask_array
    if not fused or v.shape[-1] != dim:
        return result
    operands = [a.astype(result.dtype) for a in (q, k, v)]
    return _stand_in("ScaledDotProductAttention", [*operands, *kwargs.values()], result)


def _delta_update(*inputs: mx.array, real: Any = mx.fast.gated_delta_update) -> list[mx.array]:
    """Other builds expand it step by step, which takes seconds for a chunk. So the types come from one step."""
    reads, *rest = real(*(x[:, :1] for x in inputs[:5]), *inputs[5:])
    return _stand_in("GatedDeltaUpdate", inputs, [mx.broadcast_to(reads, inputs[2].shape), *rest])


_FAST = {
    "rms_norm": _norm("RMSNorm", mx.fast.rms_norm),
    "layer_norm": _norm("LayerNorm", mx.fast.layer_norm),
    "rope": _rope,
    "scaled_dot_product_attention": _attention,
    "gated_delta_update": _delta_update,
}
_CORE = {
    "contiguous": _one_node("Contiguous", mx.contiguous),
    "dequantize": _one_node("Dequantize", mx.dequantize),
}
