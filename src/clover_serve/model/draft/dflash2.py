"""DFlash2: DFlash with convolutions along the block, and a selector that chains its rows' candidates."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from clover_serve.kernels.operands import Codebooks, Matrix
from clover_serve.model.segment import join_rows, split_rows
from .dflash import DFlash, Residual
from .dflash_config import DFlash2Config


@dataclass(frozen=True)
class Conv:
    """The weights of the convolutions around one sublayer."""

    projection: mx.array  # dense [side * tap * groups, hidden]
    base: mx.array  # [side, tap, hidden]


@dataclass(eq=False)
class DFlash2(DFlash):
    """The DFlash2 network."""

    config: DFlash2Config
    convs: list[Conv]  # per sublayer
    hidden_projection: Matrix
    codebooks: Codebooks

    def sublayer(
        self,
        index: int,
        function: Callable[[mx.array], mx.array],
        streams: list[Residual],
        next_norm: mx.array,
    ) -> list[Residual]:
        """The same, with the input and the output of each block filtered."""
        kernels, conv = self.kernels, self.convs[index]
        inputs, adjusts = zip(
            *(kernels.conv_in(u, conv.projection, conv.base) for _, u in streams), strict=True
        )
        updates = split_rows(function(join_rows(inputs)), [u.shape[0] for u in inputs])
        return [
            kernels.conv_out_norm(x, update, adjust, conv.base, next_norm, self.config.eps)
            for (x, _), update, adjust in zip(streams, updates, adjusts, strict=True)
        ]
