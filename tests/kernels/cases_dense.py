"""Cases for `embed`, `linear`, `gated_linear` and `add_norm`."""

from functools import partial

import mlx.core as mx
import numpy as np

from tests.kernels.case import DTYPES, Case, matrix, normal

BF16, F16, F32 = mx.bfloat16, mx.float16, mx.float32
HIDDEN = 2048

# (activations, scales, bits, group size): every width and group size, and scales of another type.
FORMATS = {
    "bf16-4bit": (BF16, BF16, 4, 64),
    "f16-4bit-g32": (F16, F16, 4, 32),
    "f32-4bit-g128": (F32, BF16, 4, 128),
    "f32-2bit": (F32, F32, 2, 64),
    "f32-3bit-g32": (F32, F16, 3, 32),
    "bf16-5bit-g128": (BF16, F16, 5, 128),
    "f32-6bit": (F32, BF16, 6, 64),
    "f16-8bit": (F16, F32, 8, 64),
    "bf16-nvfp4": (BF16, mx.uint8, 4, 16),
    "f32-nvfp4": (F32, mx.uint8, 4, 16),
    "f32-mxfp4": (F32, mx.uint8, 4, 32),
    "bf16-dense": (BF16, BF16, 0, 0),
    "f16-dense": (F16, F16, 0, 0),
    "f32-dense": (F32, F32, 0, 0),
    "f32-dense-bf16": (F32, BF16, 0, 0),
}


def formatted(name: str, seed: int, *shape: int):
    _, dtype, bits, group_size = FORMATS[name]
    return matrix(seed, *shape, dtype=dtype, bits=bits, group_size=group_size)


def embed(name: str, rows: int, width: int):
    ids = np.random.default_rng(rows).integers(50, size=rows, dtype=np.int32)
    ids[-1] = 49
    return mx.array(ids), formatted(name, 1, 50, width), FORMATS[name][0]


def product(name: str, rows: int, outputs: int, width: int):
    return normal(rows, rows, width, dtype=FORMATS[name][0]), formatted(name, 2, outputs, width)


def router(rows: int):
    """An imported GGUF's, which stays in float32."""
    return normal(rows, rows, HIDDEN, dtype=BF16), formatted("f32-dense", 2, 264, HIDDEN)


def add_norm(dtype: mx.Dtype, rows: int, width: int, update: bool = True, scale: float = 1.0):
    x, other = (normal(seed, rows, width, dtype=dtype, scale=scale) for seed in (3, 4))
    return x, other if update else None, 1 + normal(5, width, scale=0.3), 1e-6


def linear_in_numpy(x, weights):
    return mx.array(np.array(x) @ np.array(weights.dense(F32)).T)


def gated_linear_in_numpy(x, gate_up):
    gate, up = mx.split(linear_in_numpy(x, gate_up), 2, axis=-1)
    return gate * mx.sigmoid(gate) * up


CASES = [
    *(Case(name, "embed", partial(embed, name, 9, 128)) for name in FORMATS),
    *(
        Case(f"true-{rows}", "embed", partial(embed, "bf16-4bit", rows, HIDDEN))
        for rows in (*range(1, 9), 70)
    ),
    *(
        Case(f"{name}-{rows}", "linear", partial(product, name, rows, 40, 256), served_by=())
        for name in FORMATS
        for rows in (1, 5, 19)
    ),
    *(Case(name, "router_linear", partial(product, name, 5, 40, 256)) for name in FORMATS if "dense" in name),
    *(
        Case(f"router-{rows}", "router_linear", partial(router, rows), oracle=linear_in_numpy)
        for rows in (1, 2, 3, 8, 9)
    ),
    *(
        Case(
            f"true-{rows}",
            "linear",
            partial(product, "bf16-4bit", rows, 264, HIDDEN),
            (),
            oracle=linear_in_numpy,
        )
        for rows in (*range(1, 9), 16, 32, 70)
    ),
    *(Case(f"{name}-3", "gated_linear", partial(product, name, 3, 64, 256)) for name in FORMATS),
    *(
        Case(f"{name}-{rows}", "gated_linear", partial(product, name, rows, 96, 128))
        for name in ("bf16-4bit", "f16-dense", "f32-3bit-g32", "bf16-nvfp4")
        for rows in (2, 9)
    ),
    Case("narrow-5", "gated_linear", partial(product, "bf16-4bit", 5, 96, 192)),
    *(
        Case(
            f"true-{rows}",
            "gated_linear",
            partial(product, "bf16-4bit", rows, 256, HIDDEN),
            oracle=gated_linear_in_numpy,
        )
        for rows in (*range(1, 9), 16)
    ),
    Case(
        "drafter",
        "gated_linear",
        partial(product, "bf16-4bit", 8, 12288, HIDDEN),
        oracle=gated_linear_in_numpy,
    ),
    *(Case(name, "add_norm", partial(add_norm, dtype, 3, 128)) for name, dtype in DTYPES.items()),
    Case("no-update", "add_norm", partial(add_norm, BF16, 3, 128, update=False)),
    Case("near-eps", "add_norm", partial(add_norm, F32, 3, 128, scale=1e-3)),
    Case("uneven-width", "add_norm", partial(add_norm, F32, 2, 2560)),
    *(
        Case(f"true-{rows}", "add_norm", partial(add_norm, BF16, rows, HIDDEN))
        for rows in (*range(1, 9), 32, 70)
    ),
]
