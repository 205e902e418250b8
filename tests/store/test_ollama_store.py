"""Ollama's store in each of its layouts, and the names of what is imported from it."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlx.core as mx
import pytest

from clover_serve.cli import main
from clover_serve.store.inventory import entries
from clover_serve.store.removal import remove
from clover_serve.store.resolve import resolve
from clover_serve.store.stored import find_stored, stored_models
from clover_serve.weights.files import open_tensors
from tests.support.dense_models import PROMPT, write_dense
from tests.support.gguf_files import target_file, write_gguf
from tests.support.stack import QWEN, assert_close, open_checkpoint, run

pytestmark = pytest.mark.usefixtures("machine")
OLD, NEW = (
    "manifests/registry.ollama.ai/library/qwen3.5/small",
    "manifests-v2/ollama.com/library/qwen3.5/small",
)
NAME = "qwen3.5:small"


def blob(data, kind=None, **fields):
    digest = hashlib.sha256(data).hexdigest()
    (folder := Path.home() / "ollama" / "blobs").mkdir(parents=True, exist_ok=True)
    (folder / f"sha256-{digest}").write_bytes(data)
    return {
        "mediaType": f"application/vnd.ollama.image.{kind}",
        "digest": f"sha256:{digest}",
        "size": len(data),
        **fields,
    }


def write_manifest(place, values):
    (path := Path.home() / "ollama" / place).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def tensor_layers(folder, mode):
    """As `ollama create` writes them, and a checkpoint of the values that they hold."""
    layers, values, scratch = [], {}, Path.home() / "blob.safetensors"
    for name, array in open_tensors(folder).items():
        held = {name: (array := array.astype(mx.float32))}
        if "_proj" in name or "lm_head" in name:
            parts = mx.quantize(array, mode=mode)
            held = dict(zip((name, f"{name}.scale", f"{name}.bias"), parts, strict=False))
            array = mx.dequantize(*parts, mode=mode, dtype=mx.float32)
            if mode == "nvfp4" and array.ndim == 2:
                held[f"{name}.global_scale"], array = mx.array(0.5), array * 0.5
        mx.save_safetensors(str(scratch), held)
        layers.append(blob(scratch.read_bytes(), "tensor", name=name))
        values[name] = array
    (same := Path.home() / "same").mkdir()
    mx.save_safetensors(str(same / "model.safetensors"), values)
    shutil.copy(folder / "config.json", same)
    return layers + [blob(path.read_bytes(), "json", name=path.name) for path in folder.glob("*.json")], same


def gguf_layers():
    dense = write_dense(Path.home() / "dense", "1-tied")
    return [blob(write_gguf(Path.home() / "m.gguf", *target_file(dense)).read_bytes(), "model")]


def rows():
    return {
        entry.name: entry.state for entry in entries() if entry.state not in ("not downloaded", "built in")
    }


def logits(folder):
    checkpoint = open_checkpoint(folder)
    assert checkpoint.mtp
    return run(checkpoint.target, checkpoint.target.new_state(256), "prefill", PROMPT, 0).logits


@pytest.mark.parametrize(("dense", "mode"), [(True, "nvfp4"), (False, "affine")])
def test_tensor_layers_are_imported_without_loss(tmp_path, dense, mode):
    layers, same = tensor_layers(write_dense(tmp_path / "dense", "2-untied") if dense else QWEN, mode)
    write_manifest(OLD, {"layers": layers})
    assert rows() == {NAME: "in Ollama"}
    pack = resolve(str(find_stored(NAME).path), None).model  # as a server that switches to it does
    assert_close(logits(pack), logits(same))
    assert rows() == {NAME: "in Ollama, imported"}
    assert resolve(NAME, None).model == pack


def test_a_list_of_manifests_leads_to_the_runner_that_was_pulled():
    lacking = [blob(b"whole", "tensor", name="b"), blob(b"cut", "tensor", name="a") | {"size": 9}]
    children = [blob(json.dumps({"layers": layers}).encode()) for layers in (lacking, gguf_layers())]
    write_manifest(NEW, {"manifests": [{"digest": "sha256:" + "0" * 64}, *children]})
    write_manifest(OLD, {"layers": []})
    assert rows() == {NAME: "in Ollama"}
    assert open_checkpoint(resolve(NAME, None).model).target.config.moe is None


def test_the_apps_own_folder_is_found_and_its_settings_are_only_read(tmp_path):
    write_manifest(NEW, {"layers": gguf_layers()})
    chosen = (tmp_path / "ollama").rename(tmp_path / "big disk #1")
    (settings := tmp_path / "Library/Application Support/Ollama").mkdir(parents=True)
    with closing(sqlite3.connect(settings / "db.sqlite")) as db, db:
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE settings (models TEXT)")
        db.execute("INSERT INTO settings VALUES (?)", [str(chosen)])
        db.commit()
        assert rows() == {NAME: "in Ollama"}  # while the app runs
    assert rows() == {NAME: "in Ollama"}
    assert [path.name for path in settings.iterdir()] == ["db.sqlite"]


def test_an_import_is_listed_once_and_keeps_its_name_when_the_source_goes(tmp_path):
    write_manifest(OLD, {"layers": gguf_layers()})
    assert main(["import", NAME]) == main(["import", str(tmp_path / "m.gguf")]) == 0
    assert rows() == {NAME: "in Ollama, imported", "m": "ready"}
    before = stored_models()
    shutil.rmtree(tmp_path / "ollama")
    (tmp_path / "m.gguf").unlink()
    assert {model.name: model.path for model in stored_models()} == {
        model.name: model.path for model in before
    }
    for name in (NAME, "m"):
        found = resolve(name, None)
        assert (found.name, found.model) == (name, find_stored(name).path)
        remove(name, print)
    assert not rows()
