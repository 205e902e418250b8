"""Trains the PyTorch model, with Muon for its matrices and Adam for the rest."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import tasks
from .batches import IGNORED, POOL, RECITED, Batcher, DemoBatch
from .torch_model import TorchModel
from .vocabulary import Vocabulary


class Stage(NamedTuple):
    """One stage of the curriculum."""

    start: int  # a step, and a multiple of STEPS_PER_REPORT
    shares: tuple[float, ...]  # of each task, in the order of `tasks.TAUGHT`
    context: float  # the share of requests that follow other turns
    preview: float  # the weight of the preview's loss
    polished: tuple[str, ...] = ()  # tasks in which that weight is 1


STAGES = (
    Stage(0, (0.4, 2, 1.3, 2, 2, 1.1, 0.6, 1.6, 0), context=0.05, preview=0),
    Stage(800, (0.4, 2, 1.3, 2, 2, 1.1, 0.6, 1.6, 0), context=0.3, preview=0.5),
    Stage(1600, (0.3, 4, 2, 1.6, 3.2, 0.7, 0.4, 1.3, 0), context=0.25, preview=0.5),
    Stage(2600, (0.3, 3, 2, 2.6, 4, 0.6, 0.4, 1.2, 0), context=0.2, preview=0.15),
    Stage(2800, (0.5, 3, 2, 2.6, 4, 0.6, 0.4, 1.2, 0), context=0.2, preview=0.25, polished=RECITED),
    Stage(
        5000, (0.5, 2.5, 0.8, 5, 1.6, 0.8, 0.4, 1, 1), context=0.2, preview=0.3, polished=(*RECITED, "add")
    ),
)
"""Bare requests come first, as the preview and long prompts build on them. The slowest tasks get the most time.
What the preview can never guess adds noise to the causal pathway's gradients, so its weight drops. It stays high
only for what diffusion must know by heart: the recited replies, and last the addition table."""

STEPS = 5800
PACE = {-1: 0, 29: 1, 2000: 1, 5000: 0, 5030: 0.35, 5200: 0.35, STEPS: 0}
"""The share of the learning rates at these steps, with straight lines between."""

BATCH_ROWS, BATCHES_PER_STEP = 480, 2
MUON_RATE, ADAM_RATE, WEIGHT_DECAY = 0.008, 0.005, 0.03
STEPS_PER_REPORT = 200


class Muon:
    """The Muon optimizer: momentum, made nearly orthogonal. PyTorch's works in bfloat16, which is slow on a CPU."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self.groups = [
            [m for m in matrices if m.shape == shape] for shape in sorted({m.shape for m in matrices})
        ]
        self.momenta = [torch.zeros(len(group), *group[0].shape) for group in self.groups]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([matrix.grad for matrix in group])
            momentum.lerp_(gradient, 0.08)
            outputs, inputs = group[0].shape
            for matrix, update in zip(group, orthogonal(gradient.lerp(momentum, 0.92)), strict=True):
                matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(
                    update, alpha=rate * max(1, outputs / inputs) ** 0.5
                )


def orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz steps, which take every singular value towards 1."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonal(x.mT).mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class TrainingStats:
    """How the model did on batches before it learned from them."""

    def __init__(self) -> None:
        self.right: Counter[str] = Counter()
        self.seen: Counter[str] = Counter()

    def add(self, batch: DemoBatch, wanted: Tensor, right: Tensor) -> None:
        wrong = torch.zeros(batch.targets.numel(), dtype=torch.bool).index_put((wanted,), ~right)
        causal, masked = wrong.view_as(batch.targets).tensor_split([batch.rows], 1)
        self.seen.update(batch.tasks)
        self.right.update(
            task for task, bad in zip(batch.tasks, causal.any(1).tolist(), strict=True) if not bad
        )
        masks = int((batch.targets[:, batch.rows :] != IGNORED).sum())
        self.seen["masks"] += masks
        self.right["masks"] += masks - int(masked.sum())

    def __str__(self) -> str:
        return "  ".join(
            f"{name} {self.right[name] / count:.0%}" for name, count in sorted(self.seen.items()) if count
        )


def stream(vocabulary: Vocabulary, seed: int, stage: Stage) -> Iterator[DemoBatch]:
    rng = Random(seed)
    batcher = Batcher(vocabulary, rng, polishing=bool(stage.polished))
    mix = dict(zip(tasks.TAUGHT, stage.shares, strict=True))
    while True:
        exchanges = [tasks.draw(rng, mix, context=stage.context) for _ in range(POOL)]
        yield from batcher.batches(exchanges, BATCH_ROWS, previews=stage.preview > 0)


def accumulate(model: TorchModel, batch: DemoBatch, stage: Stage, stats: TrainingStats) -> None:
    targets = batch.targets.flatten()
    wanted = (targets != IGNORED).nonzero()[:, 0]
    loss, right = model.loss(model(batch, wanted), targets[wanted])
    # A mask is worth less the more masks stand before it: speculation stops at the first miss.
    masks = (batch.targets[:, batch.rows :] != IGNORED).unflatten(1, (batch.starts.shape[1], batch.size))
    worth = [1 if task in stage.polished else stage.preview for task in batch.tasks]
    weights = torch.tensor(worth)[:, None] * 0.85 ** (masks.cumsum(-1) - 1).flatten(1)
    weights = torch.cat([torch.ones(len(weights), batch.rows), weights], 1).flatten()[wanted]
    (loss @ weights / BATCH_ROWS).backward()
    stats.add(batch, wanted, right)


def fit(vocabulary: Vocabulary, seed: int, checkpoint: Path) -> TorchModel:
    """Carries on from the checkpoint, if there is one."""
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    model = TorchModel(vocabulary)
    matrices = [p for p in model.layers.parameters() if p.ndim == 2 and min(p.shape) >= 32]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    muon, adam = Muon(matrices), torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)
    done = 0
    if checkpoint.exists():
        done, weights, muon.momenta, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)

    while done < STEPS:
        *_, stage = (stage for stage in STAGES if stage.start <= done)
        batches, stats = stream(vocabulary, seed * 10**6 + done, stage), TrainingStats()
        for step in range(done, done + STEPS_PER_REPORT):
            model.zero_grad()
            for _ in range(BATCHES_PER_STEP):
                accumulate(model, next(batches), stage, stats)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            pace = float(np.interp(step, list(PACE), list(PACE.values())))
            adam.param_groups[0]["lr"] = ADAM_RATE * pace
            adam.step()
            muon.step(MUON_RATE * pace)
        done, partial = done + STEPS_PER_REPORT, checkpoint.with_suffix(".part")
        torch.save((done, model.state_dict(), muon.momenta, adam.state_dict()), partial)
        partial.replace(checkpoint)
        print(f"step {done}/{STEPS}  {time.process_time():.0f} CPU s  {stats}", flush=True)
    return model
