"""Buckets: classes of an operation's calls, by rows and context. The autotuner picks a variant for each."""

from typing import Any, NamedTuple

TUNED, STOCK = "tuned", "stock"
"""The two variants that every tuned operation has: the back end's own kernel, and `reference`."""

PIECEWISE = "piecewise"
"""The variant of `attend` that runs between compiled pieces of a pass, where it can be MLX's fused attention."""

FUSED = "fused"
"""The variant of `attend_chunk` that never holds its scores."""

CHUNK_ROWS = 2048
ROW_BUCKETS = (1, 4, 8, 32)
"""Each takes the calls with up to that many rows. Any more fall under CHUNK_ROWS."""

SHORT_CONTEXT = 4096
"""Longer contexts have a bucket for each power of two, as the KV cache has a size."""


class Bucket(NamedTuple):
    """An operation's calls with about this many rows, and for attention, keys."""

    operation: str
    rows: int
    context: int

    @classmethod
    def of(cls, operation: str, rows: int, context: int = 0) -> "Bucket":
        most = next((most for most in ROW_BUCKETS if rows <= most), CHUNK_ROWS)
        return cls(operation, most, context_bucket(context))

    @classmethod
    def of_call(cls, operation: str, args: tuple[Any, ...]) -> "Bucket":
        """A compiled `attend` does not know its length, so the cache's capacity stands for it."""
        if operation == "attend":
            return cls.of(operation, args[0].shape[1], args[2].shape[3])
        if operation == "attend_chunk":
            return cls.of(operation, args[0].shape[1], args[2] + args[0].shape[1])
        return cls.of(operation, args[0].shape[0])

    def __str__(self) -> str:
        return f"{self.operation}, {self.rows} row{'s' * (self.rows > 1)}, {self.context // 1024}K"


def context_bucket(tokens: int) -> int:
    return 1 << (max(tokens, SHORT_CONTEXT).bit_length() - 1)
