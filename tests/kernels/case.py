"""What the `cases_*.py` files are made of."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

DTYPES = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}


@dataclass(frozen=True)
class Case:
    id: str
    operation: str
    build: Callable[[], tuple]  # the positional arguments: seeded, and not zeros
    served_by: tuple[str, ...] = ("metal",)  # tuned back ends that may not decline it
    dtype: mx.Dtype | None = None  # sets the tolerance; by default the type of the first float argument
    # Stands in for `reference` where that would take too long. It is given the arguments in float32.
    oracle: Callable[..., object] | None = None
