"""Trains a whole DFlash2 drafter from random weights. It suits small targets, such as the demo model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from clover_serve.core import EngineOptions
from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import DFlash2Config
from clover_serve.util.json_fields import JsonFields
from .fit import Recipe, Trainer
from .student import write_drafter
from .teacher import Example, Teacher, collect


def train_drafter(
    model: Path,
    config: dict[str, Any],
    examples: Sequence[Example],
    out: Path,
    *,
    epochs: float = 2,
    learning_rate: float = 0.04,
    max_tokens: int = 256,
    seed: int = 0,
) -> None:
    """Write a drafter for `model` to the folder `out`. `config` becomes its config.json.

    The target answers those examples that have no reply, in up to `max_tokens`. A step takes 64 of the replies'
    tokens as anchors, or up to 512 if samples are long, so `epochs` sets the time.
    """
    target = TargetConfig.read(JsonFields.read(model / "config.json"))
    shape = DFlash2Config.read(JsonFields(config, "the drafter's config"), target)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_drafter(work / "random", config, random_weights(shape, target.hidden, target.vocabulary, seed))
        options = EngineOptions(model, work / "random")
        with Teacher(options, max_tokens) as teacher:
            samples = collect(teacher, examples, work)
        Trainer(options, samples, Recipe(epochs, None, learning_rate, seed), work).train(out)


def random_weights(config: DFlash2Config, hidden: int, vocabulary: int, seed: int) -> dict[str, mx.array]:
    """In bfloat16. The convolutions start close to the identity, and the selector close to indifference.

    Attention starts by looking for rows like its own and repeating them, since much of drafting is copying.
    """
    keys = iter(mx.random.split(mx.random.key(seed), 4 + 9 * config.layers))

    def normal(rows: int, columns: int, gain: float = 1) -> mx.array:
        return mx.random.normal((rows, columns), scale=gain * columns**-0.5, key=next(keys))

    def for_each_query(matrix: mx.array) -> mx.array:
        return mx.repeat(matrix.reshape(-1, dim, hidden), width // kv_width, axis=0).flatten(0, 1)

    dim = config.attention.head_dim
    width, kv_width = config.attention.heads * dim, config.attention.kv_heads * dim
    aux_width = len(config.aux_layers) * hidden
    tensors = {
        "fc.weight": mx.eye(hidden, aux_width) + normal(hidden, aux_width, 0.3),
        "hidden_norm.weight": mx.ones(hidden),
        "norm.weight": mx.ones(hidden),
        "candidate_selector.hidden_projection.weight": normal(config.rank, hidden),
        "candidate_selector.predecessor_codebook": normal(vocabulary, config.rank, 2),
        "candidate_selector.successor_codebook": normal(vocabulary, config.rank, 2),
    }
    for index in range(config.layers):
        k, v = normal(kv_width, hidden), normal(kv_width, hidden)
        layer = {
            "input_layernorm.weight": mx.ones(hidden),
            "post_attention_layernorm.weight": mx.ones(hidden),
            "self_attn.q_norm.weight": mx.ones(dim),
            "self_attn.k_norm.weight": mx.ones(dim),
            "self_attn.q_proj.weight": 0.5 * for_each_query(k) + normal(width, hidden, 0.8),
            "self_attn.k_proj.weight": k,
            "self_attn.v_proj.weight": v,
            "self_attn.o_proj.weight": 0.3 * for_each_query(v).T,
            "mlp.gate_proj.weight": normal(config.mlp_width, hidden),
            "mlp.up_proj.weight": normal(config.mlp_width, hidden),
            "mlp.down_proj.weight": normal(hidden, config.mlp_width, 0.3),
        }
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = mx.broadcast_to(mx.array([[1.0], [0.0]]), (2, 2, hidden))
            layer[f"{conv}.kernel_projection.weight"] = normal(4 * hidden // config.conv_group, hidden, 0.2)
        tensors |= {f"layers.{index}.{name}": array for name, array in layer.items()}
    return {name: array.astype(mx.bfloat16) for name, array in tensors.items()}
