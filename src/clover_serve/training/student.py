"""The student: a drafter's weights under training, as a frozen base and float32 deltas.

Each delta is in units of its tensor's root mean square, so that one learning rate suits every tensor.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.operands import Matrix
from clover_serve.model.draft.dflash2 import DFlash2
from clover_serve.store.tuned import CONFIG, WEIGHTS
from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.dflash import drafter_tensors
from clover_serve.weights.files import open_tensors
from .samples import Ints, Sample

WeightDeltas = dict[str, mx.array]
"""By the tensor's name. A low-rank adapter is the pair NAME:down and NAME:up."""

LEAST_UNIT = 0.01  # so that a tensor of zeros can change too


class Student:
    """The drafter that is being trained, with the rows that it needs of the target's embedding and head.

    Tokens go by *column*: first those that the replies use, then the rest of the server's trimmed head.

    Only the used ones have embeddings, and only their codebook rows change. That spares most of the 248,320.
    """

    def __init__(self, options: EngineOptions, samples: Sequence[Sample]) -> None:
        assert options.drafter is not None
        checkpoint = Checkpoint.open(options, Kernels())  # never read, but for the embedding and the head
        assert isinstance(checkpoint.dflash, DFlash2)
        self.config = checkpoint.dflash.config
        self.config_json = dict(JsonFields.read(options.drafter / CONFIG).values)
        self.hidden = checkpoint.target.config.hidden
        # MLX's CPU back end has a fast product for float32 only.
        self.dtype = mx.bfloat16 if on_gpu() and options.dtype != "float32" else mx.float32

        self.used = np.unique(np.concatenate([[self.config.mask_id], *(sample.reply for sample in samples)]))
        rest = np.setdiff1d(np.array(checkpoint.dflash.trimmed_head.tokens), self.used)
        self.tokens = mx.array(np.concatenate([self.used, rest]).astype(np.int32))
        self.embedding = self._rows(checkpoint.target.embedding, self.tokens[: self.used.size])
        self.head = self._rows(checkpoint.target.head, self.tokens)
        del checkpoint

        self.base, self.units, self.stored_types = {}, {}, {}
        stored = read_dense(options.drafter)
        for name in sorted(stored):
            mx.eval(array := stored.pop(name))
            self.stored_types[name] = array.dtype
            self.units[name] = max(float(mx.sqrt(mx.square(array.astype(mx.float32)).mean())), LEAST_UNIT)
            self.base[name] = array.astype(self.dtype) if is_matrix(name, array) else array
            mx.eval(self.base[name])

    def _rows(self, table: Matrix, tokens: mx.array) -> mx.array:
        mx.eval(table.arrays)  # apart, so that the GPU never waits for the disk
        mx.eval(rows := table.take(tokens).dense(self.dtype))
        return rows

    def columns(self, used_tokens: Ints) -> Ints:
        return np.searchsorted(self.used, used_tokens).astype(np.int32)

    def initial_deltas(self, rank: int | None, seed: int) -> WeightDeltas:
        """Where training starts. The layers' matrices get adapters of that rank; with None, full deltas."""
        deltas = {}
        keys = mx.random.split(mx.random.key(seed), len(self.base))
        for key, (name, array) in zip(keys, self.base.items(), strict=True):
            if name.endswith("_codebook"):
                deltas[name] = mx.zeros((self.used.size, array.shape[1]))
            elif rank and is_matrix(name, array) and not name.startswith("candidate_selector."):
                deltas[f"{name}:down"] = mx.random.normal((rank, array.shape[1]), key=key) * rank**-0.5
                deltas[f"{name}:up"] = mx.zeros((array.shape[0], rank))
            else:
                deltas[name] = mx.zeros(array.shape)
        return deltas

    def tensor(self, deltas: WeightDeltas, name: str) -> mx.array:
        """The whole tensor as it now stands, in float32."""
        base, unit = self.base[name].astype(mx.float32), self.units[name]
        if name.endswith("_codebook"):
            return base.at[self.tokens[: self.used.size]].add(unit * deltas[name])
        if name in deltas:
            return base + unit * deltas[name]
        return base + unit * deltas[f"{name}:up"] @ deltas[f"{name}:down"]

    def linear(self, deltas: WeightDeltas, module: str, x: mx.array) -> mx.array:
        name = f"{module}.weight"
        if name in deltas:
            return x.astype(mx.float32) @ self.tensor(deltas, name).T
        narrow = x.astype(mx.float32) @ deltas[f"{name}:down"].T
        return x.astype(self.dtype) @ self.base[name].T + (self.units[name] * narrow) @ deltas[f"{name}:up"].T

    def codes(self, deltas: WeightDeltas, side: str, columns: mx.array) -> mx.array:
        name, used = f"candidate_selector.{side}_codebook", self.used.size
        units = mx.where(columns < used, self.units[name], 0.0)[..., None]
        return self.base[name][self.tokens[columns]] + units * deltas[name][mx.minimum(columns, used - 1)]

    def save(self, deltas: WeightDeltas, folder: Path) -> None:
        """As an ordinary DFlash2 folder, with the base's names and types."""
        merged = {}
        for name, dtype in self.stored_types.items():
            merged[name] = self.tensor(deltas, name).astype(dtype)
            mx.eval(merged[name])
        write_drafter(folder, self.config_json, merged)


def is_matrix(name: str, array: mx.array) -> bool:
    return name.endswith(".weight") and array.ndim == 2


def read_dense(drafter: Path) -> dict[str, mx.array]:
    stored = drafter_tensors(drafter, open_tensors(drafter), mx.float32).arrays
    if any(name.endswith(".scales") for name in stored):
        raise CloverError(
            f"{drafter} is quantized, and rounding it again would undo the tuning. Give the bf16 drafter."
        )
    return stored


def write_drafter(folder: Path, config: dict[str, Any], tensors: dict[str, mx.array]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    write_arrays(folder / WEIGHTS, tensors)


def write_arrays(path: Path, arrays: dict[str, mx.array]) -> None:
    """The file is whole or absent. MLX is given an open file so that a full disk raises OSError."""
    with atomic_write(path) as file:
        mx.save_safetensors(file, arrays, {"format": "pt"})
