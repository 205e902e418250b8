"""Small dense checkpoints in the Hub's layout, with an MTP head and a vision tower, and seeded random weights.

`tests/vectors/dense-mini.json` has their log-probabilities after PROMPT, from transformers 5.27.1 and from llama.cpp
b9222. llama.cpp read what its own converter made of them, in F32.
"""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from tests.support.paths import DRAFTERS_MINI

MOE = DRAFTERS_MINI / "target"
PROMPT = [10 + n * n % 251 for n in range(40)]
CASES = {"1-tied": (1, True), "2-tied": (2, True), "2-untied": (2, False), "3-untied": (3, False)}
"""The value heads to a key head, and whether the output layer is the embedding."""


def write_dense(folder, case, tower=(), **sizes):
    per_key, tied = CASES[case]
    config = json.loads((MOE / "config.json").read_text())
    text = {
        key: value for key, value in config["text_config"].items() if "expert" not in key and "moe" not in key
    }
    text |= {
        "model_type": "qwen3_5_text",
        "intermediate_size": 256,
        "tie_word_embeddings": tied,
        "dtype": "float32",
    }
    text |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4 * per_key, **sizes}
    config |= {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config |= {"tie_word_embeddings": tied, "text_config": text}
    config["vision_config"]["model_type"] = "qwen3_5"
    rng, tensors = np.random.RandomState(0), {}  # its stream never changes
    for name, shape in _shapes(text).items():
        scale = shape[-1] ** -0.5 if len(shape) > 1 else 0.3
        mean = name.endswith("linear_attn.norm.weight") - 2 * name.endswith("dt_bias")
        tensors[name] = rng.normal(mean, scale, shape).astype(np.float32)
    tensors |= {f"model.visual.{name}": np.array(tower[name].tolist(), np.float32) for name in tower}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(MOE / name, folder / name)
    return folder


def _shapes(text):
    hidden, head, inner, heads = (
        text[key] for key in ("hidden_size", "head_dim", "intermediate_size", "linear_num_value_heads")
    )
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    values = heads * text["linear_value_head_dim"]
    channels = values + 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"]
    common = {
        **{f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")},
        **{f"mlp.{name}_proj.weight": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj.weight": (hidden, inner),
    }
    layers = {
        "full_attention": {
            **{
                f"self_attn.{name}_proj.weight": (rows, hidden)
                for name, rows in zip("qkv", (2 * queries, keys, keys), strict=True)
            },
            **{f"self_attn.{name}_norm.weight": (head,) for name in "qk"},
            "self_attn.o_proj.weight": (hidden, queries),
        },
        "linear_attention": {
            **{
                f"linear_attn.in_proj_{name}.weight": (rows, hidden)
                for name, rows in {"qkv": channels, "z": values, "a": heads, "b": heads}.items()
            },
            **{f"linear_attn.{name}": (heads,) for name in ("A_log", "dt_bias")},
            "linear_attn.conv1d.weight": (channels, 1, 4),
            "linear_attn.norm.weight": (text["linear_value_head_dim"],),
            "linear_attn.out_proj.weight": (hidden, values),
        },
    }
    table, trunk = (text["vocab_size"], hidden), "model.language_model"
    shapes = {
        f"{trunk}.embed_tokens.weight": table,
        f"{trunk}.norm.weight": (hidden,),
        "mtp.fc.weight": (hidden, 2 * hidden),
    }
    shapes |= {
        f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    shapes |= {} if text["tie_word_embeddings"] else {"lm_head.weight": table}
    kinds = {f"{trunk}.layers.{index}": kind for index, kind in enumerate(text["layer_types"])}
    for layer, kind in (kinds | {"mtp.layers.0": "full_attention"}).items():
        shapes |= {f"{layer}.{name}": shape for name, shape in (common | layers[kind]).items()}
    return shapes
