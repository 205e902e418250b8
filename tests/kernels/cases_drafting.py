"""Cases for DFlash2's convolutions and selector."""

import mlx.core as mx
import numpy as np

from clover_serve.kernels.operands import Codebooks
from tests.kernels.case import DTYPES, Case, normal
from tests.kernels.cases_sampling import sampling

GROUP_SIZE = 16


def conv_in(rows: int, features: int, dtype: str) -> Case:
    def build() -> tuple:
        projection = normal(1, 4 * features // GROUP_SIZE, features) * features**-0.5
        u = normal(2, rows, features)
        return u.astype(DTYPES[dtype]), projection.astype(DTYPES[dtype]), normal(3, 2, 2, features)

    return Case(f"{rows}x{features}-{dtype}", "conv_in", build)


def conv_out_norm(rows: int, features: int, dtype: str) -> Case:
    def build() -> tuple:
        x, update = (normal(seed, rows, features).astype(DTYPES[dtype]) for seed in (1, 2))
        adjust = normal(3, rows, 2, features // GROUP_SIZE)
        return x, update, adjust, normal(4, 2, 2, features), 1 + 0.3 * normal(5, features), 1e-6

    return Case(f"{rows}x{features}-{dtype}", "conv_out_norm", build)


def select_chain(
    drafts: int,
    candidates: int,
    rank: int,
    dtype: str,
    temperature: float,
    pool: int = 24,
    edges: float = 1.0,
) -> Case:
    """Shortlists come from a small pool, so that a draft is often a candidate again and is penalized."""

    def build() -> tuple:
        random, tokens = np.random.default_rng([drafts, rank]), 1000
        columns = np.stack([random.permutation(pool)[:candidates] for _ in range(drafts)])
        vocabulary = random.permutation(tokens)[: tokens // 2]
        counts = random.poisson(0.5, tokens) if edges else np.zeros(tokens)
        books = (normal(seed, tokens, rank).astype(DTYPES[dtype]) for seed in (1, 2))
        return (
            mx.array([int(vocabulary[3])]),
            mx.array(columns, dtype=mx.int32),
            normal(3, drafts, candidates) if edges else mx.ones((drafts, candidates)),
            mx.array(vocabulary, dtype=mx.int32),
            (normal(4, drafts, rank) * edges * rank**-0.5).astype(DTYPES[dtype]),
            Codebooks(*books),
            mx.array(counts, dtype=mx.int32),
            mx.array([77]),
            sampling((temperature, 0, 1, 0)),
        )

    name = f"{drafts}x{candidates}-rank-{rank}-{dtype}-at-{temperature}{'' if edges else '-tied'}"
    return Case(name, "select_chain", build, dtype=mx.float32)


CASES = [
    *(conv(8, 128, dtype) for conv in (conv_in, conv_out_norm) for dtype in DTYPES),
    *(conv(3, 336, "f32") for conv in (conv_in, conv_out_norm)),
    *(conv(rows, 2048, "bf16") for conv in (conv_in, conv_out_norm) for rows in (*range(1, 9), 16)),
    *(select_chain(7, 16, 64, dtype, temperature) for dtype in DTYPES for temperature in (0, 0.6)),
    *(select_chain(drafts, 16, 256, "bf16", 0.6) for drafts in (*range(1, 8), 16)),
    select_chain(15, 3, 64, "f32", 1.0, pool=4),
    select_chain(7, 16, 64, "f32", 0, pool=16, edges=0),
]
