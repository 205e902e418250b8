"""The model's lifetime."""

import gc

import mlx.core as mx

from clover_serve.core import EngineOptions
from clover_serve.frontend.loading import load_model
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.python import Model
from tests.support.paths import CLOVER_MINI


def load_mini():
    return load_model("mini", EngineOptions(CLOVER_MINI / "hf", decode="causal", context=256))


def test_closing_gives_the_memory_back_and_the_model_opens_again():
    replies, left = [], []
    gc.collect()
    before = mx.get_active_memory()
    for _ in range(2):
        with Model(ModelManager(load_mini())) as model:
            replies.append(model.generate("Hello", max_tokens=4, temperature=0).token_ids)
            held = mx.get_active_memory() - before
        assert mx.get_cache_memory() == 0
        left.append(mx.get_active_memory() - before)
    assert left[1] <= left[0] < held / 4  # the CPU kernels keep a few arrays of zeros
    assert replies[0] == replies[1]
