"""Trains a DFlash2 drafter for the toy, with the product's trainer.

The toy nearly always gives the right reply, so the trainer takes that, and runs the toy only for hidden states.
"""

from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

from clover_serve.chat.conversation import Conversation
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.model.config import TargetConfig
from clover_serve.training.scratch import train_drafter
from clover_serve.training.teacher import Example
from clover_serve.util.json_fields import JsonFields
from . import tasks
from .vocabulary import END

MIX = {"identity": 0.2, "sort": 3, "reverse": 3, "add": 1, "replace": 3, "call": 1, "result": 1, "other": 0.2}
"""Replies that never vary are learned at once."""

LAYERS = 2


def config(target: TargetConfig) -> dict[str, Any]:
    assert target.preview is not None
    return {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": target.vocabulary,
        "hidden_size": target.hidden,
        "intermediate_size": 128,
        "num_hidden_layers": LAYERS,
        "num_target_layers": len(target.full_attention),
        "layer_types": ["sliding_attention"] * LAYERS,
        "sliding_window": 96,
        "is_causal": False,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000},
        "rms_norm_eps": 1e-6,
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": target.preview.mask_id,
            "target_layer_ids": [0, 2, 3],
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 32,
            "selector_top_k": 16,
        },
    }


def fit_drafter(
    model: Path, out: Path, mix: Mapping[str, float], prompts: int, epochs: float, seed: int
) -> None:
    template = ChatTemplate((model / "chat_template.jinja").read_text(), tokenizer := Tokenizer.load(model))
    rng, [end], examples = Random(seed), tokenizer.encode(END), []
    for exchange in (tasks.draw(rng, mix, context=0.15) for _ in range(prompts)):
        prompt = template.encode(exchange.conversation).tokens
        whole = template.encode(Conversation((*exchange.messages, exchange.reply), exchange.tools)).tokens
        examples.append(Example(prompt, whole[len(prompt) : whole.index(end, len(prompt)) + 1]))
    target = TargetConfig.read(JsonFields.read(model / "config.json"))
    train_drafter(model, config(target), examples, out, epochs=epochs, seed=seed)
