"""Cases for `delta_step`, `delta_batch`, `delta_chunk` and `delta_preview`."""

from functools import partial
from itertools import accumulate

import mlx.core as mx

from clover_serve.kernels.operands import TAPE_ROWS, DeltaWeights, PreviewWeights, Recurrent
from tests.kernels.case import DTYPES, Case, normal

BF16, F32 = mx.bfloat16, mx.float32

# (key heads, key dim, value heads, value dim)
SMALL = (2, 32, 4, 32)
UNEVEN = (2, 64, 6, 96)
TRUE_HEADS = (1, 128, 2, 128)
TRUE = (16, 128, 32, 128)


def causal(heads: tuple[int, int, int, int], dtype: mx.Dtype, rows: int, kept: int, room: int = TAPE_ROWS):
    """The whole tape is filled, so folding a row that was not kept shows."""
    key_heads, key_dim, value_heads, value_dim = heads
    weights = DeltaWeights(
        normal(1, 4, 2 * key_heads * key_dim + value_heads * value_dim, scale=0.5),
        mx.exp(normal(2, value_heads) - 1),
        normal(3, value_heads, scale=2) - 3,
        1 + normal(4, value_dim, scale=0.3),
        *heads,
        eps=1e-6,
    )
    state = Recurrent(
        normal(5, value_heads, value_dim, key_dim, scale=0.1),
        normal(6, weights.history + room, weights.tape_columns, dtype=dtype),
    )
    projected = normal(7, rows, weights.tape_columns + value_heads * value_dim, dtype=dtype)
    return projected, state, mx.array([kept]), weights


def preview(*shape, history_decay: bool = False):
    *args, weights = causal(*shape)
    scale, bias, c = (normal(seed, weights.value_heads) for seed in (8, 9, 10))
    right = normal(11, 3, weights.channels, scale=0.3)
    return *args, weights, PreviewWeights(right, 4 + scale, 2 + bias, c, history_decay)


def batch(heads: tuple[int, int, int, int], dtype: mx.Dtype, rows: tuple[int, ...]):
    """The streams differ in memory, in tape, in the tape's length and in how much of it is kept."""
    projected, state, _, weights = causal(heads, dtype, sum(rows), 0)
    states = tuple(
        Recurrent(
            normal(20 + stream, *state.memory.shape, scale=0.1),
            normal(
                30 + stream, weights.history + (16 if stream == 1 else 8), weights.tape_columns, dtype=dtype
            ),
        )
        for stream in range(len(rows))
    )
    return projected, (0, *accumulate(rows)), states, mx.array([3, 13, 0, 8, 1][: len(rows)]), weights


def shapes(rows: list[int], true_rows: list[int]) -> dict[str, tuple]:
    return {
        **{name: (SMALL, dtype, 5, 3) for name, dtype in DTYPES.items()},
        "nothing-kept": (SMALL, F32, 2, 0),
        "all-kept": (SMALL, F32, 1, TAPE_ROWS),
        "long-tape": (SMALL, F32, 3, 19, 32),
        "uneven-heads": (UNEVEN, F32, 9, 4),
        **{f"true-heads-{count}": (TRUE_HEADS, F32, count, count * 5 % 33, 32) for count in rows},
        **{f"true-{count}": (TRUE, BF16, count, count * 3 % 7) for count in true_rows},
    }


STEP_ROWS = list(range(1, 33))

CASES = [
    *(
        Case(name, "delta_step", partial(causal, *shape))
        for name, shape in shapes(STEP_ROWS, [*range(1, 9), 16, 32]).items()
    ),
    *(
        Case(name, "delta_preview", partial(preview, *shape))
        for name, shape in shapes(STEP_ROWS, [1, 2, 4, 8, 16, 32]).items()
    ),
    Case("two", "delta_batch", partial(batch, SMALL, F32, (1, 16))),
    Case("five", "delta_batch", partial(batch, SMALL, F32, (2, 8, 1, 3, 5))),
    Case("true-three", "delta_batch", partial(batch, TRUE, BF16, (3, 1, 2))),
    Case("history-decay", "delta_preview", partial(preview, SMALL, F32, 8, 2, history_decay=True)),
    *(
        Case(name, "delta_chunk", partial(causal, *shape))
        for name, shape in shapes([1, 33, 200], [41]).items()
    ),
]
