"""What a server's engines hand on to each other, across unloads and switches of model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from clover_serve.core import EngineOptions, Mode
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.kernels import Kernels
from clover_serve.util.home import clover_home
from .cache.files import SpillFile


class WarmModel(NamedTuple):
    """What a model's first warm-up found. It holds no weights."""

    model: bytes  # the identity of its files
    on_demand: bool  # whether its experts were on disk
    kernels: Kernels  # checked, with their variants chosen
    costs: dict[Mode, Costs]
    seconds: float  # how long it took


@dataclass
class Carryover:
    """The spilled conversations of all models, and the warm-up of each."""

    spill: SpillFile = field(default_factory=lambda: SpillFile(clover_home()))
    warm: dict[EngineOptions, WarmModel] = field(default_factory=dict)
