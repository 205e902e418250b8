"""The budget for a pass's intermediates, which MLX frees only when their command buffer has finished."""

import mlx.core as mx

SMALL_BUFFERS = {"MLX_MAX_MB_PER_BUFFER": 40, "MLX_MAX_OPS_PER_BUFFER": 40}
"""About MLX's own limits. The large ones that suit a verify would put seconds of a prompt in one command buffer."""


def score_bytes(heads: int, dtype: mx.Dtype) -> int:
    """What unfused attention holds for one query row and one key: each head's score twice, and the mask."""
    return 2 * heads * dtype.size + 1


class ScratchBudget:
    """A limit on a pass's pending intermediates, in bytes. It evaluates the pass while it is built, to stay within."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pending = 0
        self._results: list[object] = []
        self._started = False

    def charge(self, nbytes: int, results: object) -> None:
        """Count work that was just built. If it does not fit beside the earlier work, that is evaluated first."""
        if self._results and self._pending + nbytes > self.limit:
            self._evaluate()
        self._pending += nbytes
        self._results.append(results)

    def _evaluate(self) -> None:
        if not self._started:
            mx.synchronize()  # a cache that the last pass still reads would be copied, not updated
            self._started = True
        limits = {name: min(most, mx.config.get(name, most)) for name, most in SMALL_BUFFERS.items()}
        with mx.config.scoped_update(**limits):
            mx.eval(self._results)
        self._pending, self._results = 0, []
