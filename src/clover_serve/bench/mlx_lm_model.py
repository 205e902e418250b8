"""mlx-lm's own Qwen3.5 network, told to leave Clover's preview tensors out. mlx-lm imports it from the view.

Its `sanitize` sees from the convolutions' shape that the norms are zero-centred, and adds their 1.
"""

import mlx.core as mx
from mlx_lm.models import qwen3_5_moe

ModelArgs = qwen3_5_moe.ModelArgs
PREVIEW_TENSORS = ("conv_right_weight", "bd_softmax_")


class Model(qwen3_5_moe.Model):
    """Qwen3.5's MoE, loaded from a Clover checkpoint."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        kept = {k: v for k, v in weights.items() if not k.rpartition(".")[2].startswith(PREVIEW_TENSORS)}
        # Before the 1 is added, so that float32 is spared its rounding.
        if (dtype := self.args.text_config["compute_dtype"]) != "auto":
            floats = {k: v for k, v in kept.items() if mx.issubdtype(v.dtype, mx.floating)}
            kept |= {name: array.astype(getattr(mx, dtype)) for name, array in floats.items()}
        return dict(super().sanitize(kept))  # type: ignore[no-untyped-call]
