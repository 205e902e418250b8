"""DFlash2 drafts as DFlash does, but picks each candidate for how well it follows the one before."""

import mlx.core as mx

from clover_serve.kernels.operands import Codebooks
from clover_serve.model.draft.dflash2 import DFlash2
from .selector import Selector


class EdgeSelector(Selector):
    """DFlash2's selector, which scores each pair of neighbouring candidates."""

    def __init__(self, network: DFlash2) -> None:
        super().__init__(network)
        self.network = network
        self.candidates = network.config.candidates

    def edges(self, hidden: mx.array, drafts: int) -> tuple[mx.array, Codebooks]:
        return self.kernels.linear(hidden, self.network.hidden_projection), self.network.codebooks
