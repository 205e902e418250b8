"""mlx-lm's graph for one step at Clover's shape, as a Mac would build it: the baseline for our own counts.

Run `python -m benchmarks.mlx_lm_graph`. No weights are needed, and nothing is evaluated.
"""

import copy
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx import nn

from benchmarks.launch_count import Launches, count_launches, hollow, with_metal_kernels

CONTEXT = 1000
CLOVER = {
    "model_type": "qwen3_5_moe",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}


def mlx_lm_launches(rows: int) -> Launches:
    """From token ids to logits and the next caches, without sampling."""
    step = _step(rows)
    with seeming_metal():
        return count_launches(step)


def mlx_lm_graph_seconds(rows: int, repeats: int = 20) -> float:
    """The median time that Python takes to build that step's graph."""
    step = _step(rows)

    def seconds() -> float:
        start = time.perf_counter()
        graph = step()
        elapsed = time.perf_counter() - start
        del graph
        return elapsed

    # Each of these is one node on Metal and many elsewhere, so one cheap node stands in for it.
    stand_ins = dict.fromkeys(("rms_norm", "rope", "scaled_dot_product_attention"), lambda x, *_, **__: -x)
    with (
        seeming_metal(),
        mock.patch.multiple(mx.fast, **stand_ins),
        mock.patch.object(mx, "dequantize", _embeddings),
    ):
        return with_metal_kernels(lambda: statistics.median(seconds() for _ in range(repeats)))


def gated_delta_on_metal(factory: Callable[..., Any] = mx.fast.metal_kernel) -> ModuleType:
    """A private copy of mlx-lm's DeltaNet module, with the kernels that it makes only on a Mac."""
    importlib.import_module("mlx_lm.models.qwen3_5_moe")  # the public modules load as they always do
    with seeming_metal(), mock.patch.object(mx.fast, "metal_kernel", factory):
        return _private_copy("gated_delta")


def _embeddings(packed: mx.array, scales: mx.array, *_: Any, **__: Any) -> mx.array:
    return mx.zeros((*packed.shape[:-1], CLOVER["hidden_size"]), scales.dtype)


def _step(rows: int) -> Callable[[], Any]:
    model = _model()
    filled = model.make_cache()
    with seeming_metal():
        with_metal_kernels(lambda: model(mx.zeros((1, CONTEXT), mx.int32), cache=filled))
    hollow(filled)
    tokens = hollow(mx.zeros((1, rows), mx.int32))

    def step() -> Any:
        caches = [_fork(layer_cache) for layer_cache in filled]
        return model(tokens, cache=caches), caches

    return step


def _fork(value: Any) -> Any:
    """A cache that shares its contents with `value`, and that a step may update without changing `value`."""
    if isinstance(value, mx.array):
        return value.astype(value.dtype)  # the same node under a new Python object
    if isinstance(value, list):
        return [_fork(item) for item in value]
    if hasattr(value, "__dict__"):
        fork = object.__new__(type(value))
        vars(fork).update({name: _fork(item) for name, item in vars(value).items()})
        return fork
    return value


@cache
def _model() -> nn.Module:
    with mock.patch.dict(sys.modules, {"mlx_lm.models.gated_delta": gated_delta_on_metal()}):
        sys.modules["mlx_lm.models.qwen3_5"] = _private_copy("qwen3_5")
        moe = _private_copy("qwen3_5_moe")
    model = moe.Model(moe.ModelArgs.from_dict(copy.deepcopy(CLOVER)))
    model.set_dtype(mx.bfloat16)
    nn.quantize(
        model,
        class_predicate=lambda path, layer: (
            hasattr(layer, "to_quantized") and model.quant_predicate(path, layer)
        ),
    )
    return hollow(model.eval())


def _private_copy(name: str) -> ModuleType:
    spec = importlib.util.find_spec(f"mlx_lm.models.{name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def seeming_metal() -> Iterator[None]:
    """The two questions by which code chooses its Metal path get a Mac's answers."""
    with (
        mock.patch.object(mx.metal, "is_available", lambda: True),
        mock.patch.object(mx, "default_device", lambda: mx.gpu),
    ):
        yield


if __name__ == "__main__":
    print("rows  launches  ms to build the graph")
    for rows in (1, 4, 8):
        print(f"{rows:4}  {mlx_lm_launches(rows).total():8}  {mlx_lm_graph_seconds(rows) * 1000:.1f}")
