"""The training loop. It keeps its state in a file, and a resumed run ends where an unbroken one would."""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import optimizers
from mlx.utils import tree_flatten, tree_map, tree_map_with_path
from tqdm import tqdm

from clover_serve.core import EngineOptions
from clover_serve.decoding.sampling.params import GenerationConfig, Penalties
from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import CloverError
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.files import open_file
from clover_serve.weights.special_tokens import generation_settings
from .batches import Batch, BatchSampler
from .objective import score_drafts
from .samples import Sample
from .student import Student, WeightDeltas, is_matrix, write_arrays

log = logging.getLogger(__name__)

FORMAT = 1
SAVE_SECONDS = 60
VALIDATIONS, VALIDATION_STEPS = 10, 8
"""A run is validated this many times, each on this many steps' worth of batches."""

CACHE_BYTES = 2**30  # passes vary in shape, so MLX's cache of freed buffers would otherwise fill the memory

TrainerState = dict[str, Any]
"""A tree of arrays: the deltas ("changes"), Adam's moments and step, and the best deltas with their score."""


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run."""

    epochs: float  # how often each position of a reply is an anchor, on average
    rank: int | None  # of the adapters. None: every weight is trained
    learning_rate: float | None = None  # None: by the drafter's width
    seed: int = 0


class Trainer:
    """Fits `options.drafter` to samples. One in 16 is kept for validation, which picks the best checkpoint."""

    def __init__(self, options: EngineOptions, samples: Sequence[Sample], recipe: Recipe, work: Path) -> None:
        samples = [sample for sample in samples if sample.anchors]
        if not samples:
            raise CloverError(
                "Every reply is a single token, so there is nothing to draft. Use other prompts."
            )
        mx.set_cache_limit(CACHE_BYTES)
        self.student = student = Student(options, samples)
        self.penalties = read_penalties(options.model)
        validating = min(len(samples) // 16, 64)
        self.sampler = BatchSampler(student, samples[validating:], recipe.seed)
        self.validation = BatchSampler(student, samples[:validating], recipe.seed) if validating else None
        self.steps = math.ceil(recipe.epochs * self.sampler.steps_per_epoch)
        self.rate = recipe.learning_rate or default_rate(student.hidden)
        key = hashlib.sha256(repr((FORMAT, recipe, student.used.tolist())).encode()).hexdigest()[:16]
        self.path = work / f"training-{key}.safetensors"

        self.adam = optimizers.Adam(self.rate, betas=[0.9, 0.99], bias_correction=True)
        deltas = student.initial_deltas(recipe.rank, recipe.seed)
        self.adam.init(deltas)
        # Matrices that change whole take Adam's momentum made orthogonal (Muon), and learn in far fewer steps.
        self.whole_matrices = [
            name for name, array in deltas.items() if recipe.rank is None and is_matrix(name, array)
        ]
        self.muon_gain = 0.3 * math.sqrt(student.hidden)  # so that its steps are the size of Adam's
        self.state: TrainerState = {
            "changes": deltas,
            "adam": self.adam.state,
            "best": deltas,
            "score": mx.array(0.0),
        }
        self.resume()

    @property
    def done(self) -> int:
        return int(self.state["adam"]["step"])

    def train(self, out: Path) -> None:
        """Take the remaining steps, and write the drafter to `out`."""
        saved = time.monotonic()
        try:
            with tqdm(desc="Training", total=self.steps, initial=self.done, unit="step") as progress:
                while self.done < self.steps:
                    loss = self.step()
                    progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    progress.update()
                    if time.monotonic() - saved > SAVE_SECONDS:
                        self.save()
                        saved = time.monotonic()
        finally:
            self.save()
        self.student.save(self.state["best"], out)

    def step(self) -> float:
        """The state is replaced whole at the end, so that an interruption never leaves half a step in it."""
        step, state = self.done, tree_map(lambda array: array, self.state)
        loss, gradients = self.gradients(state["changes"], self.sampler.step(step))
        gradients, norm = optimizers.clip_grad_norm(gradients, 1.0)
        if not math.isfinite(loss + float(norm)):
            raise CloverError(f"Training diverged at step {step + 1}. Use a lower --learning-rate.")
        self.adam.state = state["adam"]
        self.adam.learning_rate = self.rate * schedule(step, self.steps)
        stepped = self.adam.apply_gradients(gradients, state["changes"])
        momenta = {name: state["adam"][name]["m"] for name in self.whole_matrices}
        muon = optimizers.Muon(self.adam.learning_rate * self.muon_gain, momentum=0, weight_decay=0)
        state["changes"] = stepped | muon.apply_gradients(momenta, state["changes"])
        mx.eval(state)
        if (step + 1) * VALIDATIONS // self.steps > step * VALIDATIONS // self.steps:
            score = self.score(state["changes"])
            if score >= state["score"]:
                state["best"], state["score"] = state["changes"], score
        self.state = state
        return loss

    def gradients(self, deltas: WeightDeltas, batches: Sequence[Batch]) -> tuple[float, WeightDeltas]:
        def share(deltas: WeightDeltas, batch: Batch) -> mx.array:
            return score_drafts(self.student, deltas, batch, self.penalties).loss / len(batches)

        total = None
        for batch in batches:
            part = mx.value_and_grad(share)(deltas, batch)
            total = part if total is None else tree_map(mx.add, total, part)
            mx.eval(total)  # so that only one pass's activations are held
        assert total is not None
        return float(total[0]), total[1]

    def score(self, deltas: WeightDeltas) -> mx.array:
        """The drafts accepted in fixed validation blocks. If there are none, the latest deltas win."""
        batches = (
            batch
            for step in range(VALIDATION_STEPS)
            if self.validation
            for batch in self.validation.step(step)
        )
        accepted = (
            np.array(score_drafts(self.student, deltas, batch, self.penalties).accepted) for batch in batches
        )
        return mx.array(float(sum(each.sum() for each in accepted)))

    def save(self) -> None:
        write_arrays(self.path, dict(tree_flatten(self.state)))

    def resume(self) -> None:
        if not self.path.exists():
            return
        try:
            saved = open_file(self.path)
            self.state = tree_map_with_path(lambda name, _: saved[name], self.state)
        except (CloverError, KeyError):
            log.warning("%s is damaged, so training starts again.", self.path)
        mx.eval(self.state)


def default_rate(hidden: int) -> float:
    """A wider layer adds up more changes in each output."""
    return 4 / hidden


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate: up over the first twentieth of the run, then down to nothing."""
    return min((step + 1) / (steps / 20), 1.0) * (1 - step / steps)


def read_penalties(model: Path) -> mx.array:
    config = TargetConfig.read(JsonFields.read(model / "config.json"))
    defaults = GenerationConfig.read(generation_settings(model, config.vocabulary), config)
    return mx.array(list(Penalties.of(defaults.sampling)), mx.float32)
