"""The model's lifetime."""

import gc
import shutil
from contextlib import closing

import mlx.core as mx
import psutil
import pytest

from clover_serve.core import EngineOptions
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.frontend.loading import ModelLoader, load_model
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.python import Model
from clover_serve.kernels.cpu import arrays
from clover_serve.store.names import DEMO
from clover_serve.store.stored import StoredModel
from clover_serve.util.errors import CloverError
from tests.support.paths import CLOVER_MINI, with_built_kernels
from tests.support.scripted_engine import HELLO, server_of
from tests.support.serving import wait_for


def load_mini():
    return load_model("mini", EngineOptions(CLOVER_MINI / "hf", decode="causal", context=256))


def in_use():
    """Less the CPU kernels' arrays of zeros, which are of one size for any model."""
    arrays.template.cache_clear()
    arrays.small_zeros.cache_clear()
    gc.collect()
    mx.clear_cache()
    return mx.get_active_memory()


def test_closing_gives_the_memory_back_and_the_model_opens_again():
    replies, left = [], []
    before = in_use()
    for _ in range(2):
        with Model(ModelManager(load_mini())) as model:
            replies.append(model.generate("Hello", max_tokens=4, temperature=0).token_ids)
            held = mx.get_active_memory() - before
        assert mx.get_cache_memory() == 0
        left.append(in_use() - before)
    assert left[1] <= left[0] < held / 4
    assert replies[0] == replies[1]


def test_sleeping_leaks_no_thread_and_a_conversation_resumes_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", with_built_kernels(tmp_path))
    options = EngineOptions(CLOVER_MINI / "hf", decode="causal", context=2048, disk_cache=10**8)
    loader = ModelLoader(StoredModel("mini", options.model), options, RequestDefaults())
    manager, rounds = ModelManager(idle_seconds=0), []
    manager.open(loader.load("mini"), loader)
    with closing(manager):
        for _ in range(3):
            lease = manager.lease()
            model = Model(ModelManager(lease.model.result(120)))
            reply = model.generate("Tell me of bees. " * 150, max_tokens=2, temperature=0)
            manager.release(lease)
            wait_for(lambda: manager.state == "asleep")
            rounds.append((reply.token_ids, reply.timings["cache_n"], psutil.Process().num_threads()))
    tokens, cached, threads = zip(*rounds, strict=True)
    assert tokens[0] == tokens[1] == tokens[2]
    assert cached[0] == 0 and min(cached[1:]) > 500
    wait_for(lambda: psutil.Process().num_threads() <= threads[0] - 1)  # the manager's own has ended


def test_a_model_is_described_and_tokenized_the_same_whether_or_not_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))  # without other tests' imports
    options = EngineOptions(CLOVER_MINI / "hf", decode="causal", kernels="reference", context=256)
    own = [StoredModel(name, shutil.copytree(DEMO / "model", tmp_path / name)) for name in ("Toy", "cut")]
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"")
    loader = ModelLoader(StoredModel("mini", options.model), options, RequestDefaults(), own)
    manager = ModelManager(switch_models=True)
    manager.open(loader.load("mini"), loader)

    def facts():
        shown = server.http.post("/api/show", json={"model": "toy"}).json()
        counted = server.http.post("/tokenize", json={"model": "toy", "messages": HELLO}).json()
        return shown["capabilities"], shown["details"], counted

    with closing(manager), server_of(manager) as server:
        assert [model.id for model in server.client.models.list()] == ["mini", "Toy", "demo"]
        before, engine = facts(), manager.loaded.engine
        assert server.http.post("/api/generate", json={"model": "cut"}).status_code == 503
        assert manager.loaded.engine is engine and engine.healthy
        assert server.http.post("/api/generate", json={"model": "toy"}).json()["done_reason"] == "load"
        assert (manager.loaded.name, facts()) == ("Toy", before)
        assert before[1]["parameter_size"].endswith("M")


def test_a_swap_uses_only_what_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # so that no other program's models are found
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    shutil.copytree(CLOVER_MINI / "hf", tmp_path / "imports" / "copy")
    shutil.copytree(DEMO / "drafter", tmp_path / "imports" / "drafter")
    options = EngineOptions(CLOVER_MINI / "hf", drafter=tmp_path, mmproj=tmp_path, kv_bits=8)
    loader = ModelLoader(StoredModel("mine", options.model), options, RequestDefaults())
    assert [card.name for card in loader.cards()] == ["mine", "demo", "imports/copy"]
    assert loader.open("imports/copy").engine.options == EngineOptions(
        tmp_path / "imports" / "copy", kv_bits=8
    )
    assert loader.open("demo").engine.options.drafter == DEMO / "drafter"
    with pytest.raises(CloverError, match="removed"):
        loader.load("clover")
