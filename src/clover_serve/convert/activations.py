"""Runs calibration text through the unquantized model, a layer at a time, to learn what each matrix reads.

Only the residual stream and one layer's statistics are held. Products run in numpy, whose BLAS is fast on every
machine, and experts are read one by one. Attention, the recurrence and routing are the engine's own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.choose import choose_backend
from clover_serve.kernels.operands import Matrix
from clover_serve.model.batch import ForwardBatch, SegmentInputs
from clover_serve.model.config import TargetConfig
from clover_serve.model.layers import DeltaNet, Layer, Moe
from clover_serve.model.scratch import ScratchBudget
from clover_serve.model.segment import Kind, Segment
from clover_serve.model.state import int32
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint
from .gptq import Hessian
from .plan import EMBEDDING, HEAD, MODEL, pack_tensors
from .quantize import Floats
from .source import SourceTensor

ROWS = 4096  # tokens in one product

Hessians = Callable[[], Iterable[Hessian]]
"""Those of a module: one, or one for each expert. They are made on demand, as Clover's take 4 GB a layer."""


class Routed(NamedTuple):
    """The tokens that reach an expert, and the weight of its output for each."""

    rows: NDArray[np.intp]
    weights: Floats

    def parts(self) -> Iterator["Routed"]:
        for at in range(0, len(self.rows), ROWS):
            yield Routed(self.rows[at : at + ROWS], self.weights[at : at + ROWS])


class Calibrator:
    """The Hessians of a model's matrices, which must be asked for in the order of the layers.

    They depend on no quantized weight. So a conversion that resumes just runs the finished layers again, and
    nothing of the calibration is stored.
    """

    def __init__(
        self, folder: Path, stored: Mapping[str, SourceTensor], passages: Sequence[Sequence[int]]
    ) -> None:
        # Stock MLX is fast on a GPU, where our kernels would first have to pass their checks.
        kernels = Kernels(choose_backend("reference" if on_gpu() else "cpu"))
        self.target = Checkpoint.open(EngineOptions(folder, dtype="float32"), kernels).target  # still unread
        self.tensors = {tensor.name: tensor.runs for tensor in pack_tensors(stored)}
        if max(map(max, passages)) >= self.target.config.vocabulary:
            raise CloverError(
                f"The tokenizer in {folder} has tokens that the model lacks. Put the model's own there."
            )
        self.passages = [with_open_block(passage, self.target.config) for passage in passages]
        self.starts = list(accumulate(map(len, passages), initial=0))
        firsts = np.unique(np.array(self.starts[:-1]) // ROWS, return_index=True)[1]
        self.batches = list(pairwise([*firsts, len(passages)]))  # runs of passages, of about ROWS tokens
        self._stages = self._run()
        self._current: dict[str, Hessians] = {}

    def hessians(self, module: str) -> Iterable[Hessian]:
        while module not in self._current:
            self._current = {}  # frees the last layer's activations
            with np.errstate(all="ignore"):  # `_layer` checks the results
                self._current = next(self._stages)
        return self._current[module]()

    def _run(self) -> Iterator[dict[str, Hessians]]:
        tokens = np.concatenate([part for passage in self.passages for part in passage.values()])
        x = self.tensors[f"{EMBEDDING}.weight"][0].take(tokens)  # the residual stream
        for index in range(len(self.target.layers)):
            # Taken out of the target, so that what is read of it is freed afterwards.
            yield self._layer(f"{MODEL}.layers.{index}", self.target.layers.pop(0), x)
        yield {HEAD: partial(list, [self._normed(x, self.target.final_norm)[1]])}

    def _layer(self, name: str, layer: Layer, x: Floats) -> dict[str, Hessians]:
        found = self._mixer(name, layer, x) | self._mlp(f"{name}.mlp", layer, x)
        mx.clear_cache()
        if not np.isfinite(x).all():
            raise CloverError(f"The output of {name} is NaN or infinite. Download the checkpoint again.")
        return found

    def _mixer(self, name: str, layer: Layer, x: Floats) -> dict[str, Hessians]:
        in_proj, out_proj = dense(*layer.mixer.in_proj), dense(layer.mixer.out_proj)
        h, inputs = self._normed(x, layer.input_norm)
        outputs = Hessian(out_proj.shape[1])
        label = f"Running layer {name.rpartition('.')[2]}"
        with tqdm(desc=label, total=len(x), unit="token", leave=False, delay=0.5, disable=None) as progress:
            for first, end in self.batches:
                span, cuts = slice(self.starts[first], self.starts[end]), self.starts[first + 1 : end]
                projected = np.split(h[span] @ in_proj.T, [cut - span.start for cut in cuts])
                mixed = np.concatenate(
                    list(map(partial(self._mix, layer), self.passages[first:end], projected))
                )
                outputs.add(mixed)
                x[span] += mixed @ out_proj.T
                progress.update(len(mixed))
        if isinstance(layer.mixer, DeltaNet):
            readers, writer = (
                [f"linear_attn.in_proj_{part}" for part in ("qkv", "b", "a", "z")],
                "linear_attn.out_proj",
            )
        else:
            readers, writer = [f"self_attn.{part}_proj" for part in "qkv"], "self_attn.o_proj"
        return {f"{name}.{part}": lambda: [inputs] for part in readers} | {
            f"{name}.{writer}": lambda: [outputs]
        }

    def _mix(self, layer: Layer, passage: Mapping[Kind, Sequence[int]], projected: Floats) -> Floats:
        """One passage's attention or recurrence, on a state that has only this layer."""
        mixer = replace(layer.mixer, slot=0)
        target = replace(self.target, layers=[replace(layer, mixer=mixer)])
        state, start, mixed = target.new_state(len(projected), len(projected)), 0, []
        for kind, tokens in passage.items():
            segment, end = Segment(target, state, kind, int32(*tokens), start), start + len(tokens)
            inputs = SegmentInputs.of(segment, target.config, ScratchBudget(target.most_pending))
            mixed.append(
                np.array(mixer(target.kernels, mx.array(projected[start:end]), ForwardBatch([inputs])))
            )
            state.recurrent, state.length, start = inputs.recurrent, int32(end), end
        return np.concatenate(mixed)

    def _mlp(self, name: str, layer: Layer, x: Floats) -> dict[str, Hessians]:
        h, whole = self._normed(x, layer.post_norm)
        everyone = np.arange(len(h))
        if not isinstance(moe := layer.mlp, Moe):
            return self._experts(name, [Routed(everyone, np.ones(len(h), np.float32))], h, whole, x)
        scores = mx.array(h @ dense(*moe.router).T)
        ids, weights = map(np.array, moe.route(self.target.kernels, scores, None))
        routes = [Routed(np.nonzero(ids == n)[0], weights[ids == n]) for n in range(moe.experts + 1)]
        found: dict[str, Hessians] = {
            f"{name}.{gate}": lambda: [whole] for gate in ("gate", "shared_expert_gate")
        }
        found |= self._experts(f"{name}.switch_mlp", routes[:-1], h, whole, x)
        if moe.shared:
            found |= self._experts(f"{name}.shared_expert", routes[-1:], h, whole, x)
        return found

    def _experts(
        self, name: str, routes: Sequence[Routed], h: Floats, whole: Hessian, x: Floats
    ) -> dict[str, Hessians]:
        """Add each expert's output to `x`. A token counts in its Hessians as much as that output counts."""
        banks = [self.tensors[f"{name}.{part}_proj.weight"] for part in ("gate", "up", "down")]
        inner = [Hessian(run.shape[1]) for run in banks[2]]
        for routed, hessian, *runs in zip(routes, inner, *banks, strict=True):
            gate, up, down = (run.matrix() for run in runs)
            for rows, weights in routed.parts():
                gates = h[rows] @ gate.T
                hidden = gates / (1 + np.exp(-gates)) * (h[rows] @ up.T)
                hessian.add(hidden, weights)
                x[rows] += (hidden * weights[:, None]) @ down.T

        def outer() -> Iterator[Hessian]:
            for routed in routes:
                hessian = Hessian(h.shape[1], prior=whole)
                for rows, weights in routed.parts():
                    hessian.add(h[rows], weights)
                yield hessian

        return {f"{name}.gate_proj": outer, f"{name}.up_proj": outer, f"{name}.down_proj": lambda: inner}

    def _normed(self, x: Floats, norm: mx.array) -> tuple[Floats, Hessian]:
        h = x * np.array(norm)
        h /= np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1] + self.target.config.eps)[:, None]
        hessian = Hessian(h.shape[1])
        hessian.add(h)
        return h, hessian


def with_open_block(passage: Sequence[int], config: TargetConfig) -> dict[Kind, Sequence[int]]:
    """A passage's segments. For Clover, its end is a block that is partly masked, as the preview sees one."""
    if not config.preview or len(passage) <= 2 * config.preview.block_size:
        return {"prefill": passage}
    size, random = config.preview.block_size, np.random.default_rng(len(passage))
    masked = random.random(size) < random.uniform(0.3, 1)
    return {
        "prefill": passage[:-size],
        "block": np.where(masked, config.preview.mask_id, passage[-size:]).tolist(),
    }


def dense(*matrices: Matrix) -> Floats:
    """Their rows, end to end."""
    mx.eval([matrix.arrays for matrix in matrices])  # apart, so that the GPU never waits for the disk
    return np.concatenate([np.array(matrix.dense(mx.float32)) for matrix in matrices])
