"""Which of the named models fit a machine, by the engine's own memory plan. No weights are needed."""

import sys
from dataclasses import dataclass

from clover_serve.engine import device
from clover_serve.engine.memory import AGENT_CONTEXT, GB, mac_working_set, plan_memory
from clover_serve.kernels import Kernels
from clover_serve.kernels.backend import on_gpu
from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import CATALOGUE
from clover_serve.weights.synthetic import build, true_shapes

NAMES = [name for name, row in CATALOGUE.items() if row.pack.shape]


@dataclass(frozen=True)
class Budget:
    """The memory that a machine can give a model, in bytes."""

    limit: int
    threshold: int = sys.maxsize  # what it can give without slowing down
    on_gpu: bool = True

    @classmethod
    def here(cls, limit: int | None = None) -> "Budget":
        return cls(limit or device.memory_limit(), device.memory_threshold(), on_gpu())

    @classmethod
    def of_mac(cls, gib: int) -> "Budget":
        return cls(mac_working_set(gib), int(device.CACHE_THRESHOLD * mac_working_set(gib)))


@dataclass(frozen=True)
class ModelFit:
    """How a named model would be served."""

    name: str
    context: int
    experts_on_disk: bool


def fit_of(name: str, budget: Budget, drafting: bool = True) -> ModelFit | None:
    """None if the model would be refused."""
    shape, drafter = true_shapes(name)
    checkpoint = build(Kernels(), shape, drafter if drafting else None)
    # What a pack holds beyond the text model is its vision tower.
    tower = max(int(CATALOGUE[name].pack.gigabytes * GB) - build(Kernels(), shape, None).nbytes, 0)
    try:
        plan = plan_memory(
            checkpoint, budget.limit, None, budget.on_gpu, tower=tower, threshold=budget.threshold
        )
    except CloverError:
        return None
    return ModelFit(name, plan.context, plan.experts is not None)


def fits(budget: Budget) -> list[ModelFit]:
    """The models that fit with their drafters, the most capable first."""
    return [fit for name in NAMES if (fit := fit_of(name, budget))]


def best(choices: list[ModelFit]) -> ModelFit | None:
    """The most capable that is wholly in memory, with room for an agent's context if any has that."""
    return min(choices, key=lambda fit: (fit.experts_on_disk, fit.context < AGENT_CONTEXT), default=None)


def recommendation(choices: list[ModelFit]) -> str:
    if not (fit := best(choices)):
        return "None of the named models fits. `clover-serve demo` serves a toy."
    return f"The best choice for this machine: clover-serve {fit.name}"


def table(choices: list[ModelFit]) -> list[str]:
    """A line for each named model, then the command for the best."""
    lines, by_name = [f"{'MODEL':17}{'DOWNLOAD':>9}  CONTEXT"], {fit.name: fit for fit in choices}
    for name in NAMES:
        context = "does not fit"
        if fit := by_name.get(name):
            context = (
                f"{fit.context // 1024}K{', slowly: its experts are read from disk' * fit.experts_on_disk}"
            )
        lines.append(f"{name:17}{CATALOGUE[name].gigabytes:6.1f} GB  {context}")
    return [*lines, "", recommendation(choices)]
