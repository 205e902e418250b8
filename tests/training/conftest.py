"""A target whose replies can be learnt in a few steps, and a drafter that is cheap to train."""

import json
import shutil

import mlx.core as mx
import pytest

from clover_serve.model.config import TargetConfig
from clover_serve.model.draft.dflash_config import DFlash2Config
from clover_serve.training.scratch import random_weights
from clover_serve.training.student import write_drafter
from clover_serve.util.home import clover_home
from clover_serve.util.json_fields import JsonFields
from tests.support.stack import DFLASH2, QWEN

RING = [40, 41, 42, 43, 44]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its layers add nothing, and its head sends each token of RING to the next, and any other into RING."""
    folder = shutil.copytree(QWEN, tmp_path_factory.mktemp("ring") / "model")
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= mx.load(str(QWEN / path.name))
        path.unlink()
    (folder / "model.safetensors.index.json").unlink()
    for name, array in tensors.items():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            tensors[name] = mx.zeros_like(array)
    rows = tensors["model.language_model.embed_tokens.weight"][mx.array(RING)]
    tensors["lm_head.weight"] *= 0.2
    tensors["lm_head.weight"][mx.array(RING[1:] + RING[:1])] = rows / mx.linalg.norm(
        rows, axis=1, keepdims=True
    )
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 495, "presence_penalty": 0.1}))
    return folder


@pytest.fixture(scope="session")
def drafter_config():
    config = json.loads((DFLASH2 / "config.json").read_text())
    config["dflash_config"] |= {
        "block_size": 4,
        "target_layer_ids": [1],
        "selector_rank": 8,
        "selector_top_k": 4,
    }
    small = {
        "num_hidden_layers": 1,
        "intermediate_size": 32,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    return config | small | {"layer_types": ["sliding_attention"]}


@pytest.fixture(scope="session")
def drafter(tmp_path_factory, model, drafter_config):
    target = TargetConfig.read(JsonFields.read(model / "config.json"))
    config = DFlash2Config.read(JsonFields(drafter_config, "test"), target)
    folder = tmp_path_factory.mktemp("drafter")
    write_drafter(folder, drafter_config, random_weights(config, target.hidden, target.vocabulary, seed=0))
    return folder


@pytest.fixture
def home():
    """The session's, as a new one would compile the cpu kernels again. It is left with nothing of tuning."""
    yield clover_home()
    forget_tuning()


def forget_tuning():
    for name in ("tuned", "tuning"):
        shutil.rmtree(clover_home() / name, ignore_errors=True)
