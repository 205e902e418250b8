"""Models and drafters at their true widths, with random weights: for checks that need no download."""

import math
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from clover_serve.kernels import Kernels
from clover_serve.kernels.operands import Matrix
from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import read_drafter_config
from clover_serve.util.json_fields import JsonFields
from .catalogue import CATALOGUE
from .checkpoint import Checkpoint
from .dflash import build_dflash
from .shapes import DFLASH2, Shape
from .target import build_target
from .tensors import Tensors

CONTROLS = {"eos_token_id": [248046, 248044], "dllm_think_end_token_id": 248069}

SHALLOW_DFLASH2 = DFLASH2 | {"num_hidden_layers": 1, "target_layer_ids": [0, 1] * 4}

POOL = 1_000_003
"""Tensors repeat this many random values. It is a prime, so no two rows are alike."""


def synthetic_checkpoint(kernels: Kernels, shallow: bool, name: str = "clover") -> Checkpoint:
    """A named model in its pack's formats. As with any checkpoint, nothing takes memory until it is read."""
    return build(kernels, *(shallow_shapes(name) if shallow else true_shapes(name)))


def true_shapes(name: str) -> tuple[Shape, Shape | None]:
    """Those of a named model and of its drafter."""
    row = CATALOGUE[name]
    assert row.pack.shape
    return row.pack.shape, row.drafter.shape if row.drafter else None


def shallow_shapes(name: str) -> tuple[Shape, Shape | None]:
    """One layer of each kind: every kernel at its true shape, in about 2 GB."""
    shape, drafter = true_shapes(name)
    if drafter:
        kinds = list(dict.fromkeys(drafter.get("layer_types", ["sliding_attention"])))
        aux_layers = [index % 2 for index in range(len(drafter["target_layer_ids"]))]
        drafter = drafter | {
            "num_hidden_layers": len(kinds),
            "layer_types": kinds,
            "target_layer_ids": aux_layers,
        }
    return shape | {"num_hidden_layers": 2, "full_attention_interval": 2}, drafter


def tied_checkpoint(kernels: Kernels, name: str = "clover") -> Checkpoint:
    """A model's whole depth in a few GB. Its layers share one MLP or expert bank, and a pass costs about the same."""
    depth = ("num_hidden_layers", "full_attention_interval", "layer_types", "target_layer_ids")
    shape, drafter = (
        shallow and true and shallow | {key: true.get(key) for key in depth}
        for shallow, true in zip(shallow_shapes(name), true_shapes(name), strict=True)
    )
    assert shape
    checkpoint = build(kernels, shape, drafter)
    layers = checkpoint.target.layers
    layers[:] = [replace(layer, mlp=layers[0].mlp) for layer in layers]
    checkpoint.unread["model"] = tensors = RandomTensors()  # the first would make every layer's own bank
    for part in (*layers, checkpoint.target):
        tensors.stage(part)
    return checkpoint


def build(kernels: Kernels, shape: Shape, drafter_shape: Shape | None) -> Checkpoint:
    config = TargetConfig.read(JsonFields(shape, "the model's shape"))
    unread: dict[str, Tensors] = {"model": RandomTensors()}
    target, drafter = build_target(config, unread["model"], kernels, history_decay=False), None
    if drafter_shape:
        unread["drafter"] = RandomTensors()
        drafter_config = read_drafter_config(JsonFields(drafter_shape, "the drafter's shape"), config)
        drafter = build_dflash(drafter_config, unread["drafter"], target)
    return Checkpoint(target, drafter, JsonFields(CONTROLS, "Clover"), unread)


class RandomTensors(Tensors):
    """A checkpoint that makes up a random tensor for any name."""

    def __init__(self) -> None:
        super().__init__(Path(), {}, mx.bfloat16)
        self._codes = mx.random.randint(0, 256, (POOL, 4), mx.uint8, key=mx.random.key(0))
        self._floats = mx.random.normal((POOL,), key=mx.random.key(1)).astype(self.dtype)

    def take(self, name: str, *shapes: tuple[int, ...]) -> mx.array:
        return tiled(0.3 * self._floats, shapes[0])

    def matrix(self, module: str, *shape: int) -> Matrix:
        *outer, width = shape
        if module.endswith("_projection"):
            return Matrix(tiled(self._floats * width**-0.5, shape))
        bits = 8 if module.endswith(("mlp.gate", "shared_expert_gate")) else 4
        step = math.sqrt(12 / width) / 2**bits  # uniform codes then keep an input's scale
        scales = tiled(step * (1 + 0.1 * self._floats), (*outer, width // 64))
        weight = tiled(self._codes.view(mx.uint32).flatten(), (*outer, width * bits // 32))
        return Matrix(weight, scales, scales * ((1 - 2**bits) / 2), bits, 64)


def tiled(pool: mx.array, shape: tuple[int, ...]) -> mx.array:
    size = math.prod(shape)
    if size <= pool.size:
        return mx.contiguous(pool[:size].reshape(shape))
    return mx.concatenate([pool] * (size // pool.size) + [pool[: size % pool.size]]).reshape(shape)
