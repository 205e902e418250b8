"""Small pictures, and the small Qwen with a random vision tower and a template that shows images."""

import base64
import io
import json
import shutil
from functools import cache

import mlx.core as mx
import numpy as np
import PIL.Image
import tokenizers

from clover_serve.core import Image, ImageRules
from clover_serve.util.home import clover_home
from tests.support.stack import QWEN

RULES = ImageRules(token_side=32, min_tokens=1, max_tokens=64)
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
START, END, PAD = 500, 501, 502
TEMPLATE = """
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{% for item in message.content %}
    {{- item.text if item.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}
  {%- endfor %}{% endif %}{{ '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n<think>\n' }}"""


def noise(height, width, seed=0):
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    )


def picture(rows, columns, seed=0):
    return Image.of(rows, columns, noise(32 * rows, 32 * columns, seed).tobytes())


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(raw):
    return base64.b64encode(raw).decode()


def data_url(raw):
    return f"data:image/png;base64,{in_base64(raw)}"


def tower_weights(hidden=64, width=64, out=128):
    """Under the Hub's names, for the `vision_config` of the small Qwen."""
    rng = np.random.default_rng(0)
    shapes = {
        "patch_embed.proj": (hidden, 3, 2, 16, 16),
        "blocks.0.norm1": (hidden,),
        "blocks.0.attn.qkv": (3 * hidden, hidden),
        "blocks.0.attn.proj": (hidden, hidden),
        "blocks.0.norm2": (hidden,),
        "blocks.0.mlp.linear_fc1": (width, hidden),
        "blocks.0.mlp.linear_fc2": (hidden, width),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (4 * hidden, 4 * hidden),
        "merger.linear_fc2": (out, 4 * hidden),
    }
    weights = {"pos_embed.weight": rng.normal(size=(16, hidden))}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        weights[f"{name}.bias"] = 0.1 * rng.normal(size=shape[0])
    return {name: mx.array(array.astype(np.float32)).astype(mx.bfloat16) for name, array in weights.items()}


def write_model(folder, weights, prefix="model.visual."):
    folder.mkdir(parents=True)
    for path in [*QWEN.glob("*.safetensors"), QWEN / "config.json", QWEN / "generation_config.json"]:
        shutil.copyfile(path, folder / path.name)
    mx.save_safetensors(str(folder / "vision.safetensors"), {prefix + k: v for k, v in weights.items()})
    tokenizer = tokenizers.Tokenizer.from_file(str(QWEN / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    assert [tokenizer.token_to_id(marker) for marker in MARKERS] == [START, END, PAD]
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    size = {"shortest_edge": 1024, "longest_edge": 65536}
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return folder


@cache
def seeing_model():
    return write_model(clover_home() / "seeing", tower_weights())


def encoded(tower, picture):
    work = tower.encode(picture)
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
