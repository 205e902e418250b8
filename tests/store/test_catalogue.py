"""Each name brings its drafter and its advised sampling, and so does any other copy of the same model."""

import json
import logging
import shutil

import pytest

from benchmarks.random_pack import folders, plan
from clover_serve.cli.parsing import parse
from clover_serve.core import EngineOptions
from clover_serve.kernels import Kernels
from clover_serve.store.resolve import resolve
from clover_serve.weights.catalogue import CATALOGUE, NamedModel, Published, identify
from clover_serve.weights.checkpoint import Checkpoint
from tests.support.dense_models import write_dense
from tests.support.gguf_files import text_config
from tests.support.stack import DFLASH2, generate, load_decoders

pytestmark = pytest.mark.usefixtures("machine")
DENSE = ["qwen3.8-27b", "qwen3.6-27b", "qwen3.5-9b", "qwen3.5-4b", "qwen3.5-2b", "qwen3.5-0.8b"]


def outline(folder, name, template="chat"):
    """A model's files, without its weights."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(plan.model_config(name=name)))
    for file, text in {
        "chat_template.jinja": template,
        "tokenizer.json": "{}",
        "model.safetensors": "x",
    }.items():
        (folder / file).write_text(text)
    return folder


@pytest.mark.parametrize("name", DENSE)
def test_a_name_brings_its_pack_and_its_drafter(tmp_path, caplog, name):
    row, root = CATALOGUE[name], tmp_path / ".lmstudio" / "models"
    pack = outline(root / row.pack.source.partition("@")[0], name)
    drafter = row.drafter and shutil.copytree(DFLASH2, root / row.drafter.source.partition("@")[0])
    with caplog.at_level(logging.INFO, "clover_serve"):
        found = resolve(parse([name]).model.upper(), None)
    assert (found.name, found.model, found.drafter) == (name, pack, drafter)
    assert resolve(str(pack), None).drafter == drafter
    assert ("No drafter is known" in caplog.text) == (name in ("qwen3.5-2b", "qwen3.5-0.8b"))
    assert identify(pack).advice == row.advice is not None


@pytest.mark.parametrize(
    ("folder", "template", "name"),
    [
        ("Qwen3.6-27B-UD", "reasoning_effort", "qwen3.6-27b"),
        ("models--a--qwen3_8-27b/snapshots/abc", "", "qwen3.8-27b"),
        ("mine", "preserve_thinking reasoning_effort", "qwen3.8-27b"),
        ("mine", "preserve_thinking", "qwen3.6-27b"),
        ("mine", "", None),
        ("Qwen3.5-27B", "preserve_thinking", None),
    ],
)
def test_the_27bs_are_told_apart_by_name_or_else_by_template(tmp_path, folder, template, name):
    assert identify(outline(tmp_path / folder, "qwen3.8-27b", template)) is CATALOGUE.get(name)


def test_a_copy_that_lacks_its_drafter_says_how_to_get_it(tmp_path, caplog):
    assert resolve(str(outline(tmp_path / "mine", "qwen3.5-9b")), None).drafter is None
    assert f"clover-serve pull {CATALOGUE['qwen3.5-9b'].drafter.source}" in caplog.text


def test_a_checkpoint_carries_its_rows_advice(tmp_path, monkeypatch):
    folder, advice = write_dense(tmp_path / "dense", "1-tied"), CATALOGUE["qwen3.5-2b"].advice
    shape = text_config(folder) | {"model_type": "qwen3_5"}
    monkeypatch.setitem(CATALOGUE, "mini", NamedModel(Published("a/mini", shape=shape), advice=advice))
    assert Checkpoint.open(EngineOptions(folder), Kernels()).advice == advice


@pytest.mark.parametrize("name", [name for name, row in CATALOGUE.items() if row.pack.shape])
def test_a_rows_shapes_account_for_its_published_sizes(name):
    """The Qwen packs also hold a vision tower, of 0.2 to 0.9 GB."""
    row, config = CATALOGUE[name], plan.model_config(name=name)
    tower = row.pack.gigabytes - folders.stored_bytes(plan.model_parameters(config)) / 1e9
    assert tower == pytest.approx(0, abs=0.05) if name == "clover" else 0.2 < tower < 0.95
    if row.drafter:
        size = folders.stored_bytes(plan.drafter_parameters(plan.drafter_config(config, name)))
        assert size / 1e9 == pytest.approx(row.drafter.gigabytes, abs=0.05)


@pytest.mark.parametrize("name", ["qwen3.8-27b", "qwen3.5-4b"])
def test_a_random_pack_of_a_rows_layout_drafts_16_rows(tmp_path, name):
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = (
        plan.model_config(4, name)
        | narrow
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "vocab_size": 512, "eos_token_id": 0}
    )
    drafter = plan.drafter_config(config, name) | narrow
    drafter["dflash_config"]["mask_token_id"] = 1
    folders.write_model(tmp_path / "model", config, seed=0)
    folders.write_drafter(tmp_path / "drafter", drafter, seed=0)
    decoders = load_decoders(tmp_path / "model", drafter=tmp_path / "drafter")
    causal, drafted = (
        generate(decoders, [5, 6, 7], decode=mode, draft_width=16, max_tokens=18, seed=1, ignore_eos=True)
        for mode in ("causal", "dflash")
    )
    assert drafted.tokens == causal.tokens and drafted.drafted >= 15
